//! A simulated `libcuda.so.1`: the public CUDA driver API, on a [`gpufrac_sim::Machine`].
//!
//! Time and the cards' memory belong to the machine. What only one process knows, such as its
//! handles, captures and heaps, is kept here in one [`driver::Driver`]. Each module ends with the
//! list of its exports.

mod capture;
mod checkpoint;
mod code;
mod context;
mod device;
mod driver;
mod error;
mod event;
mod graph;
mod green;
mod handles;
mod host;
mod launch;
mod loader;
mod memory;
mod missing;
mod stream;
mod thread;
mod work;

use gpufrac_driver::cuda::{
    CUDA_ERROR_NOT_INITIALIZED, CUDA_ERROR_NOT_PERMITTED, CUDA_SUCCESS, CUresult, functions,
};

/// What nearly every module needs.
mod prelude {
    pub use crate::driver::{Driver, Locked, client, lock, spec};
    pub use crate::error::*;
    pub use crate::handles::*;
    pub use gpufrac_driver::cuda::*;
    pub use gpufrac_sim::client::{Command, Fence};
    pub use gpufrac_sim::exports;
    pub use gpufrac_sim::ffi::Ptr;
    pub use std::collections::BTreeMap;
    pub use std::ffi::{c_char, c_void};
    pub use std::sync::Arc;
}

/// Runs the body of an export, unless a test has asked for the call to fail.
#[inline]
fn enter(export: &'static str, body: impl FnOnce() -> error::Result) -> CUresult {
    if let Some(code) = driver::opened_machine().and_then(|open| open.injected_failure(export)) {
        return code;
    }
    let needs_init = !matches!(
        export,
        "cuInit"
            | "cuDriverGetVersion"
            | "cuGetErrorName"
            | "cuGetErrorString"
            | "cuGetExportTable"
            | "cuGetProcAddress"
            | "cuGetProcAddress_v2"
    );
    let may_block = needs_init && !export.starts_with("cuCheckpoint");
    let blocks = may_block && !checkpoint::is_local_query(export);
    let is_per_thread = export.ends_with("_ptsz") || export.ends_with("_ptds");
    thread::set_call(thread::Call { is_per_thread, blocks });
    if may_block && checkpoint::is_blocking() && (blocks || driver::spec().lock_blocks_every_call) {
        checkpoint::block();
    }
    if needs_init && driver::initialised().is_err() {
        return CUDA_ERROR_NOT_INITIALIZED;
    }
    if thread::is_in_callback() {
        return CUDA_ERROR_NOT_PERMITTED;
    }
    body()
        .inspect(|()| checkpoint::note_success(export))
        .map_or_else(|error| error.0, |()| CUDA_SUCCESS)
}
