//! The shim's own use of NVML, which may be missing or unable to answer.

#[macro_use]
pub mod reentry;

pub mod buffers;
pub mod detour;
mod device;
mod init;

pub use device::{Device, ProcessInfo};
pub use init::{InitGuard, is_held, load};
