//! The shim's own calls to CUDA: what their errors mean, and how they leave the thread as it was.
//!
//! Any call may fail for reasons that have nothing to do with its arguments. The program's call
//! must then neither escape the quota nor be blamed for a question that it didn't ask.

use crate::Status;
use gpufrac_driver::cuda::*;
use gpufrac_policy::{Bytes, GpuUuid};
use gpufrac_scheduler::scatter;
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
fn is_transient(error: CUresult) -> bool {
    matches!(
        error,
        CUDA_ERROR_UNKNOWN
            | CUDA_ERROR_OUT_OF_MEMORY
            | CUDA_ERROR_OPERATING_SYSTEM
            | CUDA_ERROR_ECC_UNCORRECTABLE
            | CUDA_ERROR_NVLINK_UNCORRECTABLE
    )
}

/// For a call that does no harm if it is repeated: a transient error gets one more try.
#[inline(always)]
pub fn retry_once(mut call: impl FnMut() -> Status) -> Status {
    call().or_else(|error| if is_transient(error) { call() } else { Err(error) })
}

/// [`real!`] for CUDA, with [`retry_once`]: `retry!(cuCtxGetDevice(&raw mut device))`.
macro_rules! retry {
    ($name:ident $arguments:tt) => {
        $crate::driver::cuda::retry_once(|| real!(cuda::$name $arguments))
    };
}

/// The answer to a question about the program's call. `None` if the driver objects to the question,
/// as it does with no context, a bad handle or after a fault: it then has its own answer for the
/// program too. A transient error stays one, since passing the call on could leave it uncharged.
#[inline(always)]
pub fn unless_rejected<T>(answer: Status<T>) -> Status<Option<T>> {
    match answer {
        Err(error) if is_transient(error) => Err(error),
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
    unsafe { retry!(cuCtxGetCurrent(&raw mut context)) }.map_or(null_mut(), |()| context)
}

/// The GPU of the thread's context.
#[inline]
pub fn current_device() -> Status<CUdevice> {
    let mut device = 0;
    // SAFETY: it writes one `CUdevice`.
    unsafe { retry!(cuCtxGetDevice(&raw mut device)) }.map(|()| device)
}

/// # Safety
/// The program has just passed `stream` to the driver.
pub unsafe fn stream_context(stream: CUstream) -> Status<CUcontext> {
    let mut context = null_mut();
    // SAFETY: the caller's promise; it writes one handle.
    match unsafe { retry!(cuStreamGetCtx(stream, &raw mut context)) } {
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
    unsafe { retry!(cuStreamIsCapturing(stream, &raw mut capture)) }?;
    Ok(capture != CU_STREAM_CAPTURE_STATUS_NONE)
}

/// While this lives, a context is current. The thread then has its own back.
pub struct ContextGuard(Option<CUcontext>);

impl ContextGuard {
    /// `context` is alive.
    pub fn new(context: CUcontext) -> Status<Self> {
        if current_context() == context {
            return Ok(Self(None));
        }
        // SAFETY: it takes a handle of the driver's own.
        unsafe { retry!(cuCtxPushCurrent_v2(context)) }.map(|()| Self(Some(context)))
    }
}

impl Drop for ContextGuard {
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
        unsafe { retry!(cuThreadExchangeStreamCaptureMode(&raw mut mode)) }.ok().map(|()| mode)
    }
}

impl Drop for RelaxedCapture {
    fn drop(&mut self) {
        self.0.and_then(Self::exchange);
    }
}

/// A MIG instance's own UUID, where the driver can tell it from its parent's.
pub fn uuid_of(device: CUdevice) -> Status<GpuUuid> {
    let mut uuid = CUuuid::default();
    // SAFETY: both write one `CUuuid`.
    unsafe {
        or_if_absent(retry!(cuDeviceGetUuid_v2(&raw mut uuid, device)), || {
            retry!(cuDeviceGetUuid(&raw mut uuid, device))
        })?;
    }
    Ok(GpuUuid(uuid.bytes.map(|byte| byte.to_ne_bytes()[0])))
}

/// The GPU's memory, as the driver reports it.
pub fn card_bytes(device: CUdevice) -> Status<Bytes> {
    let mut bytes = 0;
    // SAFETY: it writes one `usize`.
    unsafe { retry!(cuDeviceTotalMem_v2(&raw mut bytes, device)) }?;
    Ok(Bytes(bytes as u64))
}

pub fn attribute(device: CUdevice, which: CUdevice_attribute) -> Status<u64> {
    let mut value = 0;
    // SAFETY: it writes one integer.
    unsafe { retry!(cuDeviceGetAttribute(&raw mut value, which, device)) }?;
    Ok(u64::try_from(value).unwrap_or_default())
}

pub fn is_under_mps(device: CUdevice) -> bool {
    attribute(device, CU_DEVICE_ATTRIBUTE_MPS_ENABLED).is_ok_and(|is_enabled| is_enabled != 0)
}

pub fn device_count() -> CUdevice {
    let mut count = 0;
    // SAFETY: it writes one integer.
    let _ = unsafe { retry!(cuDeviceGetCount(&raw mut count)) };
    count
}

/// A context in 32 bits, which is all the room that a stream's cache line has for it.
#[derive(Clone, Copy)]
pub struct ContextTag(pub u32);

impl ContextTag {
    pub fn of(context: CUcontext) -> Self {
        // No handle has the top bit, so no handle that is combined with a tag gives zero.
        Self((scatter(context.addr() as u64) >> u32::BITS) as u32 | 1 << (u32::BITS - 1))
    }
}
