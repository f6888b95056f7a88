//! Driver calls that the quota makes on its own account.

use crate::Status;
use crate::driver::{self, ContextGuard, RelaxedCapture, unless_rejected};
use gpufrac_driver::cuda::*;
use std::time::{Duration, Instant};

/// How long undoing a stream-ordered request waits for the stream, which may be busy for ever.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(5);

/// Makes `action`'s calls harmless to a stream capture in any thread.
#[inline]
pub fn relaxed<T>(action: impl FnOnce() -> T) -> T {
    let _relaxed = RelaxedCapture::new();
    action()
}

/// Runs `action` with `context`, which is alive, current.
pub fn in_context<T>(context: CUcontext, action: impl FnOnce() -> Option<T>) -> Option<T> {
    let _entered = ContextGuard::new(context).ok()?;
    action()
}

fn card_use() -> Status<u64> {
    let (mut free, mut total) = (0, 0);
    // SAFETY: it writes two sizes.
    relaxed(|| unsafe { retry!(cuMemGetInfo_v2(&raw mut free, &raw mut total)) })?;
    Ok(total.saturating_sub(free) as u64)
}

/// What the current context's card has lost, to anybody.
pub fn card_used_bytes() -> Option<u64> {
    card_use().ok()
}

/// The error that the driver gives every call since earlier work failed, if any has.
pub fn check_health() -> Status {
    card_use().err().filter(|&error| driver::is_sticky(error)).map_or(Ok(()), Err)
}

/// A limit of the current context.
pub fn limit(which: CUlimit) -> Option<usize> {
    let mut value = 0;
    // SAFETY: it writes one size.
    relaxed(|| unsafe { retry!(cuCtxGetLimit(&raw mut value, which)) }).ok().map(|()| value)
}

/// How many threads `device` can hold at once. The driver keeps a stack for each.
pub fn resident_threads(device: CUdevice) -> u64 {
    let attribute = |which| driver::attribute(device, which).unwrap_or(0);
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

/// Whether work given to `stream` will run. It won't if it is captured, or if the driver rejects it.
///
/// # Safety
/// The program has just passed `stream` to the driver.
#[inline]
pub unsafe fn will_run(stream: CUstream) -> Status<bool> {
    // SAFETY: the caller's promise.
    Ok(unless_rejected(unsafe { driver::is_capturing(stream) })? == Some(false))
}

/// # Safety
/// The program has just passed `stream` to the driver.
#[inline]
pub unsafe fn stream_device(stream: CUstream) -> Status<CUdevice> {
    if stream <= CU_STREAM_PER_THREAD {
        return driver::current_device();
    }
    let mut device = 0;
    // SAFETY: the caller's promise; it writes one `CUdevice`.
    match unsafe { retry!(cuStreamGetDevice(stream, &raw mut device)) } {
        // It came with CUDA 12.8.
        Err(CUDA_ERROR_NOT_FOUND | CUDA_ERROR_NOT_SUPPORTED) => {
            // SAFETY: the caller's promise.
            let _entered = ContextGuard::new(unsafe { driver::stream_context(stream) }?)?;
            driver::current_device()
        }
        status => status.map(|()| device),
    }
}

/// Gives `stream` a moment to finish, so that what was freed in it can be trimmed.
///
/// # Safety
/// The program has just passed `stream` to the driver, and it is not capturing.
pub unsafe fn let_drain(stream: CUstream) {
    let since = Instant::now();
    // SAFETY: the caller's promise.
    while relaxed(|| unsafe { retry!(cuStreamQuery(stream)) }) == Err(CUDA_ERROR_NOT_READY)
        && since.elapsed() < DRAIN_TIMEOUT
    {
        std::thread::sleep(Duration::from_micros(50));
    }
}
