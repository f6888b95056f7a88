//! Modules. One takes device memory for its code and its variables for as long as it is loaded.

use super::function::Function;
use super::image::Image;
use crate::memory::Kind;
use crate::prelude::*;

pub struct Module {
    pub context: ContextId,
    pub library: Option<LibraryId>,
    image: Arc<Image>,
    /// The address of each of the image's variables, then of its code.
    blocks: Vec<CUdeviceptr>,
    functions: BTreeMap<String, FunctionId>,
}

impl Driver {
    pub(super) fn load_module(
        &mut self,
        context: ContextId,
        image: Arc<Image>,
        library: Option<LibraryId>,
    ) -> Result<ModuleId> {
        let mut blocks = Vec::new();
        for bytes in image.globals.iter().map(|(_, bytes)| *bytes).chain([image.code_bytes]) {
            match self.allocate(context, Kind::Code, bytes.max(1)) {
                Ok(address) => blocks.push(address),
                Err(error) => {
                    blocks.into_iter().for_each(|address| self.release(address));
                    return Err(error);
                }
            }
        }
        let functions = BTreeMap::new();
        Ok(self.code.modules.insert(Module { context, library, image, blocks, functions }))
    }

    pub(super) fn unload_module(&mut self, id: ModuleId) -> Result {
        let module = self.code.modules.remove(id)?;
        module.blocks.into_iter().for_each(|address| self.release(address));
        module.functions.into_values().try_for_each(|id| self.code.functions.remove(id).map(drop))
    }

    pub(super) fn module_function(&mut self, id: ModuleId, name: &str) -> Result<FunctionId> {
        let module = self.code.modules.get_mut(id)?;
        if let Some(&function) = module.functions.get(name) {
            return Ok(function);
        }
        let function = Function::new(module.context, id, module.image.entry(name)?);
        self.code.functions.rewind();
        let function = self.code.functions.insert(function);
        module.functions.insert(name.to_owned(), function);
        Ok(function)
    }

    pub(super) fn get_global(
        &self,
        id: ModuleId,
        name: &str,
        address: Ptr<CUdeviceptr>,
        size: Ptr<usize>,
    ) -> Result {
        let module = self.code.modules.get(id)?;
        require(!address.is_null() || !size.is_null(), INVALID_VALUE)?;
        let mut globals = module.image.globals.iter().zip(&module.blocks);
        let ((_, bytes), block) = globals.find(|((known, _), _)| known == name).ok_or(NOT_FOUND)?;
        address.offer(*block);
        size.offer(usize::try_from(*bytes)?);
        Ok(())
    }
}

fn load(out: Ptr<CUmodule>, image: Result<Image>) -> Result {
    let mut driver = lock()?;
    let context = driver.current()?;
    Ok(out.required()?.write(driver.load_module(context, Arc::new(image?), None)?.raw())?)
}

fn unload(id: ModuleId) -> Result {
    let mut driver = lock()?;
    require(driver.code.modules.get(id)?.library.is_none(), NOT_PERMITTED)?;
    driver.unload_module(id)
}

fn functions(id: ModuleId) -> Result<Vec<CUfunction>> {
    let mut driver = lock()?;
    let names = driver.code.modules.get(id)?.image.entry_names();
    names.iter().map(|name| Ok(driver.module_function(id, name)?.raw())).collect()
}

exports! {
    cuModuleLoad(out, path) => load(out, Image::read_file(path));
    cuModuleLoadData | cuModuleLoadFatBinary(out, image) => load(out, Image::read(image));
    cuModuleLoadDataEx(out, image, _count, _options, _values) => load(out, Image::read(image));
    cuModuleUnload(module) => unload(module);
    cuModuleGetFunction(out, module, name) =>
        out.write(lock()?.module_function(module, &name.text()?)?.raw());
    cuModuleGetFunctionCount(out, module) => out.write(functions(module)?.len().try_into()?);
    cuModuleEnumerateFunctions(out, room, module) =>
        out.write_all(functions(module)?.into_iter().take(room as usize));
    cuModuleGetGlobal_v2(address, size, module, name) =>
        lock()?.get_global(module, &name.text()?, address, size);
    cuModuleGetLoadingMode(out) => match lock()?.code.eager {
        true => out.write(CU_MODULE_EAGER_LOADING),
        false => out.write(CU_MODULE_LAZY_LOADING),
    };
}
