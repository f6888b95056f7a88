//! Finding the copy of a driver library that the program loaded.
//!
//! That is the one with the usual soname. Until there is one, a library of another name that
//! defines the driver's functions stands in. It may be a stub that loads the driver on first use,
//! so it holds the place for good only once it has started without doing so.

use super::objects::{self, Object};
use crate::Status;
use std::ffi::{CStr, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64};

/// Its handles are never closed, so addresses stay good whatever the program unloads.
pub struct Library {
    soname: &'static CStr,
    /// An export that every version has.
    sure_export: &'static CStr,
    /// The status of a call to a function that it lacks.
    pub(super) absent: u32,
    handle: AtomicPtr<c_void>,
    stand_in: AtomicPtr<c_void>,
    /// [`objects::loads`] when it was last found not to be loaded. Asking searches the disk.
    missed_at_loads: AtomicU64,
}

/// Named as the `driver` crate's modules are, so that macros can take one name for both.
#[allow(non_upper_case_globals)]
pub mod libraries {
    use crate::driver::library::Library;
    use gpufrac_driver::{
        self as driver, cuda::CUDA_ERROR_NOT_FOUND, nvml::NVML_ERROR_FUNCTION_NOT_FOUND,
    };

    pub static cuda: Library = Library::new(driver::cuda::LIBRARY, c"cuInit", CUDA_ERROR_NOT_FOUND);
    pub static nvml: Library =
        Library::new(driver::nvml::LIBRARY, c"nvmlInit_v2", NVML_ERROR_FUNCTION_NOT_FOUND);
}

impl Library {
    const fn new(soname: &'static CStr, sure_export: &'static CStr, absent: u32) -> Self {
        Self {
            soname,
            sure_export,
            absent,
            handle: AtomicPtr::new(null_mut()),
            stand_in: AtomicPtr::new(null_mut()),
            missed_at_loads: AtomicU64::new(0),
        }
    }

    /// Loads the library if the program hasn't. Returns whether it is there.
    pub fn load(&self) -> bool {
        self.handle().or(self.stand_in()).or_else(|| self.keep(Object::load(self.soname))).is_some()
    }

    pub(super) fn handle(&self) -> Option<NonNull<c_void>> {
        NonNull::new(self.handle.load(Acquire)).or_else(|| {
            let loads = objects::loads();
            if self.missed_at_loads.load(Relaxed) == loads {
                return None;
            }
            self.keep(Object::loaded(self.soname)).or_else(|| {
                self.missed_at_loads.store(loads, Relaxed);
                None
            })
        })
    }

    fn keep(&self, object: Option<Object>) -> Option<NonNull<c_void>> {
        object.map(Object::leak).inspect(|handle| self.handle.store(handle.as_ptr(), Release))
    }

    pub(super) fn stand_in(&self) -> Option<NonNull<c_void>> {
        NonNull::new(self.stand_in.load(Acquire))
    }

    /// The address of one of its exports, looked up afresh.
    pub fn symbol(&self, name: &CStr) -> Status<*mut c_void> {
        let handle = self.handle().or(self.stand_in()).ok_or(self.absent)?;
        // SAFETY: its handles are never closed.
        unsafe { objects::symbol(handle, name) }.map(NonNull::as_ptr).ok_or(self.absent)
    }

    pub fn is_found(&self) -> bool {
        self.handle().or(self.stand_in()).is_some()
    }

    /// Lets `object` stand in, if it looks like the driver and nothing else does yet.
    pub fn adopt(&self, object: Object) {
        let is_driver = |sure_export: NonNull<c_void>| !objects::is_ours(sure_export.as_ptr());
        if !self.is_found() && object.symbol(self.sure_export).is_some_and(is_driver) {
            let handle = object.leak().as_ptr();
            let _ = self.stand_in.compare_exchange(null_mut(), handle, AcqRel, Acquire);
        }
    }

    /// The library has started. A copy that is loaded later, as NVML loads one, is not the program's.
    pub fn pin(&self) {
        if self.handle().is_none() {
            self.handle.store(self.stand_in.load(Acquire), Release);
        }
    }

    /// For a program that has reached our export without giving us a handle. Wrappers are loaded
    /// before what they wrap, so the last definition is the driver's.
    #[cold]
    pub fn search(&self) {
        if !self.is_found() {
            let paths = objects::paths_after(objects::own_address());
            let mut definitions =
                paths.iter().filter_map(|path| objects::definition(path, self.sure_export));
            if let Some((object, _)) = definitions.next_back() {
                self.adopt(object);
            }
        }
    }
}
