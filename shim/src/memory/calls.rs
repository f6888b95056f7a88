//! Questions that the quota asks the driver on its own account.

use gpufrac_driver::cuda::*;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

/// How long undoing a stream-ordered request waits for the stream, which may be busy for ever.
const STREAM_PATIENCE: Duration = Duration::from_millis(5);

/// Makes `action`'s calls harmless to a stream capture in any thread.
#[inline]
pub fn relaxed<T>(action: impl FnOnce() -> T) -> T {
    let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: it reads and writes one mode.
    let mut exchange = || unsafe { real!(cuda::cuThreadExchangeStreamCaptureMode(&raw mut mode)) };
    let is_exchanged = exchange().is_ok();
    let result = action();
    if is_exchanged {
        _ = exchange();
    }
    result
}

#[inline]
pub fn current_context() -> Option<CUcontext> {
    let mut context = null_mut();
    // SAFETY: it writes one handle.
    unsafe { real!(cuda::cuCtxGetCurrent(&raw mut context)) }.ok()?;
    Some(context).filter(|context| !context.is_null())
}

#[inline]
pub fn current_device() -> Option<CUdevice> {
    let mut device = 0;
    // SAFETY: it writes one `CUdevice`.
    unsafe { real!(cuda::cuCtxGetDevice(&raw mut device)) }.ok().map(|()| device)
}

/// Runs `action` with `context`, which is alive, current.
pub fn in_context<T>(context: CUcontext, action: impl FnOnce() -> Option<T>) -> Option<T> {
    if current_context() == Some(context) {
        return action();
    }
    // SAFETY: the driver checks the handle.
    unsafe { real!(cuda::cuCtxPushCurrent_v2(context)) }.ok()?;
    let (result, mut popped) = (action(), null_mut());
    // SAFETY: it writes one handle.
    _ = unsafe { real!(cuda::cuCtxPopCurrent_v2(&raw mut popped)) };
    result
}

/// What the current context's card has lost, to anybody.
pub fn card_used_bytes() -> Option<u64> {
    let (mut free, mut total) = (0, 0);
    // SAFETY: it writes two sizes.
    relaxed(|| unsafe { real!(cuda::cuMemGetInfo_v2(&raw mut free, &raw mut total)) }).ok()?;
    Some(total.saturating_sub(free) as u64)
}

/// A limit of the current context.
pub fn limit(which: CUlimit) -> Option<usize> {
    let mut value = 0;
    // SAFETY: it writes one size.
    relaxed(|| unsafe { real!(cuda::cuCtxGetLimit(&raw mut value, which)) }).ok().map(|()| value)
}

/// How many threads `device` can hold at once. The driver keeps a stack for each.
pub fn resident_threads(device: CUdevice) -> u64 {
    let attribute = |which| {
        let mut value = 0;
        // SAFETY: it writes one integer.
        _ = unsafe { real!(cuda::cuDeviceGetAttribute(&raw mut value, which, device)) };
        u64::try_from(value).unwrap_or_default()
    };
    attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
        * attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)
}

/// The GPU that `location` names, if it names one.
pub fn device_at(location: &CUmemLocation) -> Option<CUdevice> {
    // SAFETY: the type says which member of the union is in use.
    unsafe {
        match location.type_ {
            CU_MEM_LOCATION_TYPE_DEVICE => Some(location.__bindgen_anon_1.id),
            CU_MEM_LOCATION_TYPE_DEVICE_LOCALITY_DOMAIN => {
                Some(location.__bindgen_anon_1.localized.deviceId.into())
            }
            _ => None,
        }
    }
}

/// # Safety
/// The program has just passed `stream` to the driver.
#[inline]
pub unsafe fn is_capturing(stream: CUstream) -> bool {
    let mut capture = CU_STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: the caller's promise; it writes one status.
    _ = unsafe { real!(cuda::cuStreamIsCapturing(stream, &raw mut capture)) };
    capture != CU_STREAM_CAPTURE_STATUS_NONE
}

/// # Safety
/// The program has just passed `stream` to the driver.
#[inline]
pub unsafe fn stream_device(stream: CUstream) -> Option<CUdevice> {
    let mut context = null_mut();
    // SAFETY: the caller's promise; it writes one handle.
    match unsafe { real!(cuda::cuStreamGetCtx(stream, &raw mut context)) } {
        Ok(()) => in_context(context, current_device),
        Err(_) => current_device(),
    }
}

/// Gives `stream` a moment to finish, so that what was freed in it can be trimmed.
///
/// # Safety
/// The program has just passed `stream` to the driver, and it is not capturing.
pub unsafe fn let_drain(stream: CUstream) {
    let since = Instant::now();
    // SAFETY: the caller's promise.
    while relaxed(|| unsafe { real!(cuda::cuStreamQuery(stream)) }) == Err(CUDA_ERROR_NOT_READY)
        && since.elapsed() < STREAM_PATIENCE
    {
        std::thread::sleep(Duration::from_micros(50));
    }
}
