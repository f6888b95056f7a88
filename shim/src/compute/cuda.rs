//! Streams and contexts, as compute names them.

use crate::Status;
use crate::driver::{self, ContextGuard, current_context};
use gpufrac_driver::cuda::*;
use gpufrac_scheduler::{ContextId, scatter};
use std::ptr::null_mut;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stream(pub CUstream);

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Stream {}

/// The scheduler knows a context by its handle, as it does an event.
pub fn context_id(context: CUcontext) -> ContextId {
    ContextId(context as usize)
}

/// Runs `action` with `context` current, and leaves the thread's own as it was.
pub fn enter<T>(context: ContextId, action: impl FnOnce() -> Status<T>) -> Status<T> {
    let _entered = ContextGuard::new(context.0 as CUcontext)?;
    action()
}

/// Reads the status of `cuStreamQuery` or `cuEventQuery`.
pub fn is_finished(status: Status) -> Status<bool> {
    match status {
        Err(CUDA_ERROR_NOT_READY) => Ok(false),
        status => status.map(|()| true),
    }
}

impl Stream {
    /// Whether the handle means another stream in each context.
    #[inline]
    pub fn is_default(self) -> bool {
        self.0 <= CU_STREAM_PER_THREAD
    }

    /// Null if there is none, or if the driver doesn't know the stream.
    pub fn context(self) -> CUcontext {
        if self.is_default() {
            return current_context();
        }
        // SAFETY: the program is launching on this stream.
        unsafe { driver::stream_context(self.0) }.unwrap_or(null_mut())
    }

    /// Also true of the legacy stream while a capture forbids using it, and wherever the driver
    /// won't say: an event of ours in a capture would spoil it.
    pub fn is_capturing(self) -> bool {
        // SAFETY: the program is using this stream.
        unsafe { driver::is_capturing(self.0) }.unwrap_or(true)
    }
}

/// Tells one stream from every other in the process.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct StreamKey {
    pub handle: u64,
    /// For a default stream, its context and perhaps its thread.
    pub scope: u64,
}

impl StreamKey {
    /// No stream has this key, since hooks never pass on a null handle.
    pub const NONE: Self = Self { handle: 0, scope: 0 };

    #[inline]
    pub fn of(stream: Stream) -> Self {
        let context = if stream.is_default() { current_context().addr() as u64 } else { 0 };
        let thread = if stream.0 == CU_STREAM_PER_THREAD { scatter(this_thread()) } else { 0 };
        Self { handle: stream.0.addr() as u64, scope: context ^ thread }
    }
}

#[inline]
pub fn this_thread() -> u64 {
    // SAFETY: `pthread_self` takes nothing and can't fail.
    unsafe { libc::pthread_self() }
}
