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

/// Whether a robust futex that holds `word` is some living thread's.
pub(crate) fn has_owner(word: u32) -> bool {
    word & libc::FUTEX_TID_MASK != 0
}

/// The calling thread's robust list: an empty ring, an offset, and the one futex that it is taking.
/// It replaces the C library's, and is never freed.
pub(crate) struct RobustThread(*mut [usize; 3]);

impl RobustThread {
    pub(crate) fn new() -> Self {
        Self(Box::into_raw(Box::default()))
    }

    /// Returns what to store in `futex` to own it. If this thread dies as its owner, the kernel
    /// takes the owner out and wakes one waiter.
    pub(crate) fn adopt(&mut self, futex: &'static AtomicU32) -> u32 {
        // SAFETY: the list is ours alone, and both it and the futex outlive the thread.
        let id = unsafe {
            self.0.write([self.0.expose_provenance(), 0, futex.as_ptr().expose_provenance()]);
            libc::syscall(libc::SYS_set_robust_list, self.0, size_of::<[usize; 3]>());
            libc::syscall(libc::SYS_gettid)
        };
        u32::try_from(id).unwrap_or(libc::FUTEX_TID_MASK) | libc::FUTEX_WAITERS
    }
}
