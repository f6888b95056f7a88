//! Sleeping on a word of the mapping, across processes.

use crate::atomic::AtomicU32;
use std::time::Duration;

pub(crate) fn wake(futex: &AtomicU32) {
    // SAFETY: the futex is a mapped, aligned 32-bit word, and a wake takes no other pointer.
    unsafe { libc::syscall(libc::SYS_futex, futex.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
}

/// Returns at once unless the word still holds `seen`.
pub(crate) fn wait(futex: &AtomicU32, seen: u32, timeout: Duration) {
    let timeout = libc::timespec {
        tv_sec: timeout.as_secs().try_into().unwrap_or(libc::time_t::MAX),
        tv_nsec: timeout.subsec_nanos().into(),
    };
    // SAFETY: the futex is a mapped, aligned 32-bit word, and the time-out outlives the call.
    unsafe {
        libc::syscall(libc::SYS_futex, futex.as_ptr(), libc::FUTEX_WAIT, seen, &raw const timeout)
    };
}
