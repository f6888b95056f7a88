//! The CUDA driver API: every version of every function in `cuda.h`.

mod entry_points;
#[allow(nonstandard_style, clippy::all)]
pub mod functions;
mod resolve;
#[allow(nonstandard_style, clippy::all, clippy::pedantic, clippy::restriction)]
#[allow(unsafe_op_in_unsafe_fn, unnecessary_transmutes)]
mod types;

pub use entry_points::ENTRY_POINTS;
pub use resolve::{EntryPoint, Unresolved, resolve, resolve_among};
pub use types::*;

/// The driver's soname.
pub const LIBRARY: &core::ffi::CStr = c"libcuda.so.1";

/// The legacy default stream. A macro in `cuda.h`, so bindgen leaves it out.
pub const CU_STREAM_LEGACY: CUstream = 1 as CUstream;
/// The calling thread's default stream.
pub const CU_STREAM_PER_THREAD: CUstream = 2 as CUstream;
