//! Starting threads and processes that the program's signals never reach.

use std::thread::{Builder, Thread};

/// It takes a box, because each kind of closure would add kilobytes to the library.
pub fn spawn(name: &str, run: Box<dyn FnOnce() + Send>) -> std::io::Result<Thread> {
    with_signals_blocked(|| Builder::new().name(name.into()).spawn(run))
        .map(|it| it.thread().clone())
}

/// A new thread inherits the mask, so none of the program's signals is ever delivered to it.
/// The table unblocks SIGBUS in any thread that touches a file that others could truncate.
pub fn with_signals_blocked<T>(spawn: impl FnOnce() -> T) -> T {
    // SAFETY: all zeros is a valid `sigset_t`, and each call gets pointers to those two sets.
    unsafe {
        let (mut all, mut before) = std::mem::zeroed();
        libc::sigfillset(&raw mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const all, &raw mut before);
        let spawned = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const before, std::ptr::null_mut());
        spawned
    }
}
