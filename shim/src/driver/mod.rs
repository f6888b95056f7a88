//! The shim's own way to CUDA and NVML: finding the real libraries, and calling them past the hooks.

#[macro_use]
pub mod real;
#[macro_use]
pub mod cuda;
#[macro_use]
pub mod nvml;

mod any_device;
pub mod checkpoint;
#[cfg(test)]
pub mod fake;
pub mod library;
pub mod objects;

pub use any_device::AnyDevice;
pub use cuda::*;
