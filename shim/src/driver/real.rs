//! The driver's own functions, looked up on first use in the copy that the program loaded.

use super::library::Library;
use super::objects;
use crate::Status;
use std::ffi::{CStr, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

/// One export of a real library.
pub struct Real {
    pub library: &'static Library,
    pub name: &'static CStr,
    address: AtomicPtr<c_void>,
    /// Kept apart, so that the real library takes over as soon as it is loaded.
    address_in_stand_in: AtomicPtr<c_void>,
}

/// Cached in place of an address when the library is loaded and lacks the export.
const MISSING: *mut c_void = std::ptr::without_provenance_mut(1);

impl Real {
    pub const ADDRESS_OFFSET: usize = std::mem::offset_of!(Self, address);

    /// `name` ends in a NUL.
    pub const fn new(library: &'static Library, name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!("no NUL") };
        Self {
            library,
            name,
            address: AtomicPtr::new(null_mut()),
            address_in_stand_in: AtomicPtr::new(null_mut()),
        }
    }

    /// The address, if it has been looked up for good.
    #[inline(always)]
    pub fn known(&self) -> Option<*mut c_void> {
        Some(self.address.load(Acquire)).filter(|&address| address > MISSING)
    }

    #[inline(always)]
    pub fn address(&self) -> Status<*mut c_void> {
        self.known().map_or_else(|| self.look_up(), Ok)
    }

    #[cold]
    fn look_up(&self) -> Status<*mut c_void> {
        #[cfg(test)]
        if let Some(address) = super::fake::export(self.name) {
            return Ok(address);
        }
        let library = self.library;
        let (handle, cache) = match library.handle() {
            Some(handle) => (handle, &self.address),
            None => (library.stand_in().ok_or(library.absent)?, &self.address_in_stand_in),
        };
        let mut address = cache.load(Acquire);
        if address.is_null() {
            // SAFETY: a library's handles are never closed.
            address =
                unsafe { objects::symbol(handle, self.name) }.map_or(MISSING, NonNull::as_ptr);
            cache.store(address, Release);
        }
        if address == MISSING { Err(library.absent) } else { Ok(address) }
    }
}

#[inline(always)]
pub fn status(code: u32) -> Status {
    if code == 0 { Ok(()) } else { Err(code) }
}

/// Calls the driver itself, past our hooks: `real!(cuda::cuCtxGetDevice(&raw mut device))`.
///
/// Gives a [`Status`], an error if the driver lacks the function. Needs an `unsafe` block.
macro_rules! real {
    ($library:ident::$name:ident($($argument:expr),* $(,)?)) => {{
        use $crate::driver::{library::libraries, real::Real, real::status};
        static REAL: Real = Real::new(&libraries::$library, concat!(stringify!($name), "\0"));
        match REAL.address() {
            Ok(address) => status(std::mem::transmute::<
                *mut std::ffi::c_void,
                gpufrac_driver::$library::functions::$name,
            >(real!(@route $library, REAL, address))($($argument),*)),
            Err(absent) => Err(absent),
        }
    }};
    (@route cuda, $real:ident, $address:ident) => { $address };
    (@route nvml, $real:ident, $address:ident) => {
        $crate::driver::nvml::detour::route($real.name, $address)
    };
}
