//! A simulated `libnvidia-ml.so.1`: NVML's queries, MIG and power limits, on a [`gpufrac_sim::Machine`].
//!
//! A process that uses it takes no place on the machine.

mod compute_instances;
mod device;
mod gpu_instances;
mod mig;
mod power;
mod system;
mod usage;

use gpufrac_driver::nvml::{NVML_SUCCESS, functions, nvmlReturn_t};

/// What every module needs.
mod prelude {
    pub use gpufrac_driver::nvml::*;
    pub use gpufrac_sim::card::Card;
    pub use gpufrac_sim::ffi::{Null, Ptr};
    pub use gpufrac_sim::{card, exports};
    pub use std::ffi::c_char;

    #[derive(Clone, Copy)]
    pub struct Error(pub nvmlReturn_t);

    pub type Result<T = ()> = std::result::Result<T, Error>;

    pub const INVALID_ARGUMENT: Error = Error(NVML_ERROR_INVALID_ARGUMENT);
    pub const NOT_SUPPORTED: Error = Error(NVML_ERROR_NOT_SUPPORTED);
    pub const NOT_FOUND: Error = Error(NVML_ERROR_NOT_FOUND);
    pub const INSUFFICIENT_SIZE: Error = Error(NVML_ERROR_INSUFFICIENT_SIZE);
    pub const NO_PERMISSION: Error = Error(NVML_ERROR_NO_PERMISSION);
    pub const VERSION_MISMATCH: Error = Error(NVML_ERROR_ARGUMENT_VERSION_MISMATCH);

    impl From<gpufrac_sim::mig::Refused> for Error {
        fn from(refused: gpufrac_sim::mig::Refused) -> Self {
            Self(refused as nvmlReturn_t)
        }
    }

    impl From<Null> for Error {
        fn from(_: Null) -> Self {
            INVALID_ARGUMENT
        }
    }

    impl From<std::num::TryFromIntError> for Error {
        fn from(_: std::num::TryFromIntError) -> Self {
            INVALID_ARGUMENT
        }
    }

    pub fn require(condition: bool, error: Error) -> Result {
        if condition { Ok(()) } else { Err(error) }
    }

    pub fn require_privileges() -> Result {
        require(crate::system::machine()?.is_privileged(), NO_PERMISSION)
    }

    /// A handle for the thing with this number, among those that start at `first`.
    pub fn numbered<T>(first: usize, number: u64) -> *mut T {
        (first as u64 + number * 0x100) as *mut T
    }

    /// For lists whose buffer the caller has to know the size of.
    pub fn write_counted<T>(out: Ptr<T>, count: Ptr<u32>, entries: Vec<T>) -> Result {
        count.write(entries.len().try_into()?)?;
        Ok(out.write_all(entries)?)
    }

    /// NVML refuses a buffer that is too short, where CUDA would cut the text.
    pub fn write_text(out: Ptr<c_char>, capacity: u32, text: &str) -> Result {
        out.required()?;
        require(text.len() < capacity as usize, INSUFFICIENT_SIZE)?;
        Ok(out.write_text(text, capacity as usize)?)
    }

    /// A versioned struct starts with its own size and its version number.
    pub fn check_version<T>(of: Ptr<T>, version: usize, mismatch: Error) -> Result {
        require(of.cast::<u32>().read()? as usize == size_of::<T>() | version << 24, mismatch)
    }
}

/// Runs the body of an export once the process is unlocked, unless a test has asked for the call to fail.
fn enter(export: &'static str, body: impl FnOnce() -> prelude::Result) -> nvmlReturn_t {
    let machine = system::open().inspect(|machine| machine.block_nvml_call());
    let injected = machine.and_then(|machine| machine.injected_failure(export));
    injected.unwrap_or_else(|| body().map_or_else(|error| error.0, |()| NVML_SUCCESS))
}
