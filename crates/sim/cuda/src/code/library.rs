//! Libraries. One becomes a module of a context, and takes memory, when first needed there.

use super::image::{Entry, Image};
use crate::prelude::*;

pub struct Library {
    image: Arc<Image>,
    kernels: BTreeMap<String, KernelId>,
}

pub struct Kernel {
    library: LibraryId,
    pub entry: Arc<Entry>,
    pub attributes: BTreeMap<CUfunction_attribute, i32>,
    /// The kernel's function in each context where it has been needed.
    functions: Vec<FunctionId>,
}

impl Driver {
    fn library_module(&mut self, id: LibraryId, context: ContextId) -> Result<ModuleId> {
        let image = self.code.libraries.get(id)?.image.clone();
        let loaded = self
            .code
            .modules
            .ids_where(|module| module.library == Some(id) && module.context == context);
        loaded
            .first()
            .map_or_else(|| self.load_module(context, image, Some(id)), |&module| Ok(module))
    }

    pub fn load_eager_libraries(&mut self, context: ContextId) -> Result {
        let libraries = self.code.libraries.ids_where(|_| self.code.eager);
        libraries.into_iter().try_for_each(|id| self.library_module(id, context).map(drop))
    }

    /// The function to run in a context. A kernel's handle may be passed as a function's.
    pub fn function_in(&mut self, context: ContextId, id: FunctionId) -> Result<FunctionId> {
        let functions = &self.code.functions;
        if let Some(function) = functions.find(id) {
            return require(function.context == context, INVALID_HANDLE).map(|()| id);
        }
        let kernel = self.code.kernels.get(id.cast())?;
        let is_here =
            |id: &&FunctionId| functions.find(**id).is_some_and(|known| known.context == context);
        if let Some(&function) = kernel.functions.iter().find(is_here) {
            return Ok(function);
        }
        let name = kernel.entry.name.to_string_lossy().into_owned();
        let module = self.library_module(kernel.library, context)?;
        let function = self.module_function(module, &name)?;
        self.code.kernels.get_mut(id.cast())?.functions.push(function);
        Ok(function)
    }

    fn library_kernel(&mut self, id: LibraryId, name: &str) -> Result<KernelId> {
        let library = self.code.libraries.get_mut(id)?;
        let entry = library.image.entry(name)?;
        let kernel =
            Kernel { library: id, entry, attributes: BTreeMap::new(), functions: Vec::new() };
        Ok(*library
            .kernels
            .entry(name.to_owned())
            .or_insert_with(|| self.code.kernels.insert(kernel)))
    }

    fn unload_library(&mut self, id: LibraryId) -> Result {
        self.code.libraries.remove(id)?;
        self.code.kernels.retain(|kernel| kernel.library != id);
        let modules = self.code.modules.ids_where(|module| module.library == Some(id));
        modules.into_iter().try_for_each(|module| self.unload_module(module))
    }
}

fn load(out: Ptr<CUlibrary>, image: Result<Image>) -> Result {
    let mut driver = lock()?;
    out.required()?;
    let id =
        driver.code.libraries.insert(Library { image: Arc::new(image?), kernels: BTreeMap::new() });
    for context in driver.contexts.ids_where(|_| driver.code.eager) {
        if let Err(error) = driver.library_module(id, context) {
            return driver.unload_library(id).and(Err(error));
        }
    }
    Ok(out.write(id.raw())?)
}

fn current_module(id: LibraryId) -> Result<ModuleId> {
    let mut driver = lock()?;
    let context = driver.current()?;
    driver.library_module(id, context)
}

fn current_function(kernel: KernelId) -> Result<FunctionId> {
    let mut driver = lock()?;
    let context = driver.current()?;
    driver.function_in(context, kernel.cast())
}

fn kernels(id: LibraryId) -> Result<Vec<CUkernel>> {
    let mut driver = lock()?;
    let names = driver.code.libraries.get(id)?.image.entry_names();
    names.iter().map(|name| Ok(driver.library_kernel(id, name)?.raw())).collect()
}

exports! {
    cuLibraryLoadData(out, image, _jit, _jit_values, _jit_count, _options, _values, _count) =>
        load(out, Image::read(image));
    cuLibraryLoadFromFile(out, path, _jit, _jit_values, _jit_count, _options, _values, _count) =>
        load(out, Image::read_file(path));
    cuLibraryUnload(library) => lock()?.unload_library(library);
    cuLibraryGetKernel(out, library, name) =>
        out.write(lock()?.library_kernel(library, &name.text()?)?.raw());
    cuLibraryGetKernelCount(out, library) => out.write(kernels(library)?.len().try_into()?);
    cuLibraryEnumerateKernels(out, room, library) =>
        out.write_all(kernels(library)?.into_iter().take(room as usize));
    cuLibraryGetModule(out, library) => out.write(current_module(library)?.raw());
    cuLibraryGetGlobal(address, size, library, name) => {
        let module = current_module(library)?;
        lock()?.get_global(module, &name.text()?, address, size)
    };
    cuKernelGetFunction(out, kernel) => out.write(current_function(kernel)?.raw());
    cuKernelGetLibrary(out, kernel) => out.write(lock()?.code.kernels.get(kernel)?.library.raw());
}
