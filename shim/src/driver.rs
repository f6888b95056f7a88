//! The shim's own calls to CUDA: what their errors mean, and how they leave the thread as it was.
//!
//! Any call may fail for reasons that have nothing to do with its arguments. The program's call
//! must then neither escape the quota nor be blamed for a question that it didn't ask.

use crate::Status;
use gpufrac_driver::cuda::*;
use std::ptr::null_mut;

/// Whether earlier work has failed in a way that every later call reports.
pub fn is_sticky(error: CUresult) -> bool {
    matches!(
        error,
        CUDA_ERROR_CONTAINED
            | CUDA_ERROR_ILLEGAL_ADDRESS
            | CUDA_ERROR_LAUNCH_TIMEOUT
            | CUDA_ERROR_ASSERT
            | CUDA_ERROR_HARDWARE_STACK_ERROR
            ..=CUDA_ERROR_LAUNCH_FAILED
                | CUDA_ERROR_TENSOR_MEMORY_LEAK
                | CUDA_ERROR_MPS_CLIENT_TERMINATED
                | CUDA_ERROR_EXTERNAL_DEVICE
    )
}

/// Whether the driver failed in itself, and may do better next time.
#[cold]
fn is_mishap(error: CUresult) -> bool {
    matches!(
        error,
        CUDA_ERROR_UNKNOWN
            | CUDA_ERROR_OUT_OF_MEMORY
            | CUDA_ERROR_OPERATING_SYSTEM
            | CUDA_ERROR_ECC_UNCORRECTABLE
            | CUDA_ERROR_NVLINK_UNCORRECTABLE
    )
}

/// For a call that does no harm if it is repeated: a mishap gets one more try.
#[inline(always)]
pub fn patiently(mut call: impl FnMut() -> Status) -> Status {
    call().or_else(|error| if is_mishap(error) { call() } else { Err(error) })
}

/// [`real!`], called [`patiently`]: `ask!(cuCtxGetDevice(&raw mut device))`.
macro_rules! ask {
    ($name:ident $arguments:tt) => {
        $crate::driver::patiently(|| real!(cuda::$name $arguments))
    };
}

/// The answer to a question about the program's call. `None` if the driver objects to the question,
/// as it does with no context, a bad handle or after a fault: it then has its own answer for the
/// program too. An error after a mishap, since passing the call on could leave it uncharged.
#[inline(always)]
pub fn answered<T>(answer: Status<T>) -> Status<Option<T>> {
    match answer {
        Err(error) if is_mishap(error) => Err(error),
        answer => Ok(answer.ok()),
    }
}

/// Runs `other` only if the driver lacks the function that gave `status`. After any other error
/// the first call may have taken effect, and another version may mean something else.
#[inline(always)]
pub fn or_if_absent(status: Status, other: impl FnOnce() -> Status) -> Status {
    if status == Err(CUDA_ERROR_NOT_FOUND) { other() } else { status }
}

/// Null if the thread has none.
#[inline(always)]
pub fn current_context() -> CUcontext {
    let mut context = null_mut();
    // SAFETY: it writes one handle.
    unsafe { ask!(cuCtxGetCurrent(&raw mut context)) }.map_or(null_mut(), |()| context)
}

/// The GPU of the thread's context.
#[inline]
pub fn current_device() -> Status<CUdevice> {
    let mut device = 0;
    // SAFETY: it writes one `CUdevice`.
    unsafe { ask!(cuCtxGetDevice(&raw mut device)) }.map(|()| device)
}

/// # Safety
/// The program has just passed `stream` to the driver.
pub unsafe fn stream_context(stream: CUstream) -> Status<CUcontext> {
    let mut context = null_mut();
    // SAFETY: the caller's promise; it writes one handle.
    match unsafe { ask!(cuStreamGetCtx(stream, &raw mut context)) } {
        // Some drivers don't say which green context a stream is in.
        Err(CUDA_ERROR_NOT_SUPPORTED | CUDA_ERROR_NOT_FOUND) => Ok(current_context()),
        status => status.map(|()| context),
    }
}

/// The legacy stream gives an error while a capture forbids using it.
///
/// # Safety
/// The program has just passed `stream` to the driver.
#[inline]
pub unsafe fn is_capturing(stream: CUstream) -> Status<bool> {
    let mut capture = CU_STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: the caller's promise; it writes one status.
    unsafe { ask!(cuStreamIsCapturing(stream, &raw mut capture)) }?;
    Ok(capture != CU_STREAM_CAPTURE_STATUS_NONE)
}

/// While this lives, a context is current. The thread then has its own back.
pub struct Entered(Option<CUcontext>);

impl Entered {
    /// `context` is alive.
    pub fn new(context: CUcontext) -> Status<Self> {
        if current_context() == context {
            return Ok(Self(None));
        }
        // SAFETY: it takes a handle of the driver's own.
        unsafe { ask!(cuCtxPushCurrent_v2(context)) }.map(|()| Self(Some(context)))
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        let (Some(context), mut popped) = (self.0, null_mut()) else { return };
        // SAFETY: it writes one handle.
        let mut pop = || unsafe { real!(cuda::cuCtxPopCurrent_v2(&raw mut popped)) };
        if pop().is_err() && current_context() == context {
            _ = pop();
        }
    }
}

/// While this lives, the thread's calls can't spoil a capture that some thread has open.
pub struct RelaxedCapture(Option<CUstreamCaptureMode>);

impl RelaxedCapture {
    pub fn new() -> Self {
        Self(Self::exchange(CU_STREAM_CAPTURE_MODE_RELAXED))
    }

    fn exchange(mut mode: CUstreamCaptureMode) -> Option<CUstreamCaptureMode> {
        // SAFETY: it swaps one mode with the thread's.
        unsafe { ask!(cuThreadExchangeStreamCaptureMode(&raw mut mode)) }.ok().map(|()| mode)
    }
}

impl Drop for RelaxedCapture {
    fn drop(&mut self) {
        self.0.and_then(Self::exchange);
    }
}
