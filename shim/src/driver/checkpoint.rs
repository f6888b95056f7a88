//! The driver's checkpoint API, applied to this process. Its own PID is right in any PID namespace.

use crate::Status;
use gpufrac_driver::cuda::*;
use std::ptr::null_mut;
use std::time::Duration;

/// The CUDA version of driver 570, which brought the API.
const FIRST_VERSION: i32 = 12080;

fn pid() -> i32 {
    std::process::id().cast_signed()
}

/// The driver's CUDA version, if it has the API.
pub fn driver_version() -> Option<u32> {
    let mut version = 0;
    // SAFETY: it writes one integer.
    unsafe { retry!(cuDriverGetVersion(&raw mut version)) }.ok()?;
    (version >= FIRST_VERSION).then(|| version.cast_unsigned())
}

/// Waits for submitted work, and gives `CUDA_ERROR_NOT_READY` if it takes longer than `timeout`.
pub fn lock(timeout: Duration) -> Status {
    // 0 would mean for ever.
    let timeout_ms = timeout.as_millis().try_into().unwrap_or(u32::MAX).max(1);
    let mut arguments = CUcheckpointLockArgs { timeoutMs: timeout_ms, ..Default::default() };
    // SAFETY: it reads one structure.
    unsafe { real!(cuda::cuCheckpointProcessLock(pid(), &raw mut arguments)) }
}

pub fn checkpoint() -> Status {
    // SAFETY: its arguments are optional.
    unsafe { real!(cuda::cuCheckpointProcessCheckpoint(pid(), null_mut())) }
}

/// Fatal to the process if the card has no room.
pub fn restore() -> Status {
    // SAFETY: its arguments are optional.
    unsafe { real!(cuda::cuCheckpointProcessRestore(pid(), null_mut())) }
}

pub fn unlock() -> Status {
    // SAFETY: its arguments are optional.
    unsafe { retry!(cuCheckpointProcessUnlock(pid(), null_mut())) }
}

pub fn state() -> Status<CUprocessState> {
    let mut state = CU_PROCESS_STATE_FAILED;
    // SAFETY: it writes one state.
    unsafe { retry!(cuCheckpointProcessGetState(pid(), &raw mut state)) }.map(|()| state)
}
