//! Calls into libraries that are opened at run time, so that the program starts without them.

use gpufrac_driver::{cuda, nvml};
use libloading::Library;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;

pub type Opened = LazyLock<Result<Library, libloading::Error>>;

pub static CUDA: Opened = LazyLock::new(|| open(cuda::LIBRARY));
pub static NVML: Opened = LazyLock::new(|| open(nvml::LIBRARY));

fn open(soname: &CStr) -> Result<Library, libloading::Error> {
    // SAFETY: NVIDIA's libraries are made to be opened like this, and these are never closed.
    unsafe { Library::new(OsStr::from_bytes(soname.to_bytes())) }
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    NoLibrary(&'static libloading::Error),
    #[error("the driver has no {0}")]
    NoFunction(&'static str),
    #[error("{function} returned {code}")]
    Returned { function: &'static str, code: u32 },
}

impl Failure {
    pub fn is(self, wanted: u32) -> bool {
        matches!(self, Self::Returned { code, .. } if code == wanted)
    }
}

/// # Safety
/// `F` must be the type of the function called `name`.
pub unsafe fn find<F: Copy>(library: &'static Opened, name: &'static str) -> Result<F, Failure> {
    let library = library.as_ref().map_err(Failure::NoLibrary)?;
    // SAFETY: the caller vouches for the type, and the library stays open.
    let found = unsafe { library.get::<F>(name.as_bytes()) };
    found.map(|function| *function).map_err(|_| Failure::NoFunction(name))
}

/// Looks a function up on first use and calls it. Needs an `unsafe` block.
macro_rules! call {
    ($library:ident, $api:ident, $name:ident($($argument:expr),*)) => {{
        use $crate::load::driver::{Failure, find, $library};
        type Function = gpufrac_driver::$api::functions::$name;
        static FOUND: std::sync::OnceLock<Result<Function, Failure>> = std::sync::OnceLock::new();
        match FOUND.get_or_init(|| find(&$library, stringify!($name))) {
            Ok(function) => match function($($argument),*) {
                0 => Ok(()),
                code => Err(Failure::Returned { function: stringify!($name), code }),
            },
            Err(failure) => Err(*failure),
        }
    }};
}

macro_rules! cuda {
    ($name:ident($($argument:expr),* $(,)?)) => { call!(CUDA, cuda, $name($($argument),*)) };
    ($name:ident or $twin:ident if $per_thread:expr, $arguments:tt) => {
        if $per_thread { cuda!($twin $arguments) } else { cuda!($name $arguments) }
    };
}

macro_rules! nvml {
    ($name:ident($($argument:expr),* $(,)?)) => { call!(NVML, nvml, $name($($argument),*)) };
}
