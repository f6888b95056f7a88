//! The few driver calls that metering makes.
//!
//! Handles here are the program's own or ours, and the meter forgets them before they are destroyed.

use crate::Status;
use gpufrac_driver::cuda::*;
use std::ptr::null_mut;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Context(pub CUcontext);
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stream(pub CUstream);
#[derive(Clone, Copy)]
pub struct Event(CUevent);

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Send for Event {}

fn is_finished(status: Status) -> Status<bool> {
    match status {
        Err(CUDA_ERROR_NOT_READY) => Ok(false),
        status => status.map(|()| true),
    }
}

impl Context {
    /// Null if the thread has none.
    #[inline(always)]
    pub fn current() -> Self {
        let mut context = null_mut();
        // SAFETY: it writes one handle.
        let _ = unsafe { real!(cuda::cuCtxGetCurrent(&raw mut context)) };
        Self(context)
    }

    /// Runs `action` with this context current, and leaves the thread's own as it was.
    pub fn enter<T>(self, action: impl FnOnce() -> Status<T>) -> Status<T> {
        if self == Self::current() {
            return action();
        }
        // SAFETY: the context is alive.
        unsafe { real!(cuda::cuCtxPushCurrent_v2(self.0)) }?;
        let (result, mut popped) = (action(), null_mut());
        // SAFETY: it writes one handle.
        unsafe { real!(cuda::cuCtxPopCurrent_v2(&raw mut popped)) }.and(result)
    }
}

impl Stream {
    /// Whether the handle means another stream in each context.
    #[inline(always)]
    pub fn is_default(self) -> bool {
        self.0 <= CU_STREAM_PER_THREAD
    }

    /// Null if there is none.
    pub fn context(self) -> Context {
        let mut context = null_mut();
        if !self.is_default() {
            // SAFETY: the program is launching on this stream, and the call writes one handle.
            let _ = unsafe { real!(cuda::cuStreamGetCtx(self.0, &raw mut context)) };
        }
        if context.is_null() { Context::current() } else { Context(context) }
    }

    /// Also true of the legacy stream while a capture forbids using it.
    pub fn is_capturing(self) -> bool {
        let mut capture = CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the program is using this stream, and the call writes one status.
        let asked = unsafe { real!(cuda::cuStreamIsCapturing(self.0, &raw mut capture)) };
        asked == Err(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) || capture != CU_STREAM_CAPTURE_STATUS_NONE
    }

    pub fn is_idle(self, context: Context) -> Status<bool> {
        // SAFETY: the stream is alive.
        context.enter(|| is_finished(unsafe { real!(cuda::cuStreamQuery(self.0)) }))
    }
}

impl Event {
    pub fn new(context: Context) -> Status<Self> {
        let mut event = null_mut();
        // SAFETY: it writes one handle.
        let create = || unsafe { real!(cuda::cuEventCreate(&raw mut event, CU_EVENT_DEFAULT)) };
        context.enter(create)?;
        Ok(Self(event))
    }

    /// One of the program's own, to be queried only.
    pub fn borrowed(event: CUevent) -> Self {
        Self(event)
    }

    pub fn record(self, stream: Stream) -> Status {
        // SAFETY: both handles are alive.
        unsafe { real!(cuda::cuEventRecord(self.0, stream.0)) }
    }

    pub fn has_happened(self) -> Status<bool> {
        // SAFETY: the event is alive.
        is_finished(unsafe { real!(cuda::cuEventQuery(self.0)) })
    }

    pub fn nanos_since(self, earlier: Self) -> Status<u64> {
        let mut millis = 0.0;
        // SAFETY: both events are alive, and the call writes one float.
        unsafe {
            real!(cuda::cuEventElapsedTime(&raw mut millis, earlier.0, self.0)).or_else(|_| {
                real!(cuda::cuEventElapsedTime_v2(&raw mut millis, earlier.0, self.0))
            })?;
        }
        #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it saturates")]
        Ok((f64::from(millis) * 1e6) as u64)
    }

    pub fn destroy(self) {
        // SAFETY: the event is ours and alive, and is not used again.
        let _ = unsafe { real!(cuda::cuEventDestroy_v2(self.0)) };
    }
}

/// While this lives, the thread's queries can't spoil a capture that some thread has open.
pub struct RelaxedCapture(CUstreamCaptureMode);

impl RelaxedCapture {
    pub fn new() -> Self {
        let mut guard = Self(CU_STREAM_CAPTURE_MODE_RELAXED);
        guard.exchange();
        guard
    }

    fn exchange(&mut self) {
        // SAFETY: it swaps one mode with the thread's.
        let _ = unsafe { real!(cuda::cuThreadExchangeStreamCaptureMode(&raw mut self.0)) };
    }
}

impl Drop for RelaxedCapture {
    fn drop(&mut self) {
        self.exchange();
    }
}
