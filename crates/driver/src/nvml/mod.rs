//! NVML: every version of every function in `nvml.h`.

#[allow(nonstandard_style, clippy::all)]
pub mod functions;
#[allow(nonstandard_style, clippy::all, clippy::pedantic, clippy::restriction)]
#[allow(unsafe_op_in_unsafe_fn, unnecessary_transmutes)]
mod types;

pub use types::*;

/// NVML's soname.
pub const LIBRARY: &core::ffi::CStr = c"libnvidia-ml.so.1";
