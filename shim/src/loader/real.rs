//! The driver's own functions, looked up on first use in the copy that the program loaded.

use super::dlsym::real_dlsym;
use crate::Status;
use gpufrac_driver as driver;
use std::ffi::{CStr, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

pub struct Library {
    soname: &'static CStr,
    handle: AtomicPtr<c_void>,
    /// The status of a call to a function that it lacks.
    absent: u32,
}

/// Named as the `driver` crate's modules are, so that macros can take one name for both.
#[allow(non_upper_case_globals)]
pub mod libraries {
    use super::*;

    pub static cuda: Library =
        Library::new(driver::cuda::LIBRARY, driver::cuda::CUDA_ERROR_NOT_FOUND);
    pub static nvml: Library =
        Library::new(driver::nvml::LIBRARY, driver::nvml::NVML_ERROR_FUNCTION_NOT_FOUND);
}

impl Library {
    const fn new(soname: &'static CStr, absent: u32) -> Self {
        Self { soname, handle: AtomicPtr::new(null_mut()), absent }
    }

    /// Loads the library if the program hasn't. Returns whether it is there.
    pub fn load(&self) -> bool {
        self.open(0).is_some()
    }

    /// The handle is never closed, so addresses stay good whatever the program unloads.
    fn open(&self, flags: i32) -> Option<NonNull<c_void>> {
        NonNull::new(self.handle.load(Acquire)).or_else(|| {
            // SAFETY: the name is a C string.
            let handle = unsafe { libc::dlopen(self.soname.as_ptr(), libc::RTLD_LAZY | flags) };
            let handle = found(handle)?;
            self.handle.store(handle.as_ptr(), Release);
            Some(handle)
        })
    }
}

/// Takes our own failure out of `dlerror`, where the program would mistake it for one of its own.
fn found(answer: *mut c_void) -> Option<NonNull<c_void>> {
    if answer.is_null() {
        // SAFETY: `dlerror` takes nothing, and its result is dropped.
        unsafe { libc::dlerror() };
    }
    NonNull::new(answer)
}

/// One export of a real library.
pub struct Real {
    library: &'static Library,
    pub name: &'static CStr,
    address: AtomicPtr<c_void>,
}

/// Cached in place of an address when the library is loaded and lacks the export.
const MISSING: *mut c_void = std::ptr::without_provenance_mut(1);

impl Real {
    /// `name` ends in a NUL.
    pub const fn new(library: &'static Library, name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!("no NUL") };
        Self { library, name, address: AtomicPtr::new(null_mut()) }
    }

    #[inline]
    pub fn address(&self) -> Status<*mut c_void> {
        match self.address.load(Acquire) {
            known if known > MISSING => Ok(known),
            MISSING => Err(self.library.absent),
            _ => self.look_up(),
        }
    }

    #[cold]
    fn look_up(&self) -> Status<*mut c_void> {
        let handle = self.library.open(libc::RTLD_NOLOAD).ok_or(self.library.absent)?;
        // SAFETY: the handle is open and the name is a C string.
        let address = found(unsafe { real_dlsym()(handle.as_ptr(), self.name.as_ptr()) });
        self.address.store(address.map_or(MISSING, NonNull::as_ptr), Release);
        address.map(NonNull::as_ptr).ok_or(self.library.absent)
    }
}

#[inline]
pub fn status(code: u32) -> Status {
    if code == 0 { Ok(()) } else { Err(code) }
}

/// Calls the driver itself, past our hooks: `real!(cuda::cuCtxGetDevice(&raw mut device))`.
///
/// Gives a [`Status`], an error if the driver lacks the function. Needs an `unsafe` block.
macro_rules! real {
    ($library:ident::$name:ident($($argument:expr),* $(,)?)) => {{
        use $crate::loader::real::{Real, libraries, status};
        static REAL: Real = Real::new(&libraries::$library, concat!(stringify!($name), "\0"));
        match REAL.address() {
            Ok(address) => status(std::mem::transmute::<
                *mut std::ffi::c_void,
                gpufrac_driver::$library::functions::$name,
            >(address)($($argument),*)),
            Err(absent) => Err(absent),
        }
    }};
}
