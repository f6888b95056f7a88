//! The shim's one thread. It does what can't wait for the program's next call: noticing that work
//! has finished, measuring hidden memory, and keeping this process's place in the table.

use crate::session::Session;
use crate::{compute, memory};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

const UPKEEP_PERIOD: Duration = Duration::from_secs(1);
/// How long an exiting program waits for the helper to come out of the driver.
const EXIT_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Helper {
    thread: OnceLock<Option<Thread>>,
    is_working: AtomicBool,
    is_exiting: AtomicBool,
}

impl Helper {
    /// Makes the helper run its ticks now, and so learn when they next want to run.
    pub fn wake(&self) {
        if let Some(Some(thread)) = self.thread.get() {
            thread.unpark();
        }
    }
}

impl Session {
    pub fn start_helper(&'static self) {
        self.helper.thread.get_or_init(|| {
            // Handlers run newest first, so this one runs before the driver tears itself down.
            // SAFETY: this library is never unloaded.
            unsafe { libc::atexit(leave_driver) };
            let builder = thread::Builder::new().name("gpufrac".into());
            let spawned = with_signals_blocked(|| builder.spawn(|| self.help()));
            spawned
                .inspect_err(|error| {
                    log!(Warn, "cannot start a thread, so shares will be less exact: {error}")
                })
                .ok()
                .map(|handle| handle.thread().clone())
        });
    }

    fn help(&'static self) {
        // The default slack of 50 µs would be GPU time lost at every hand-over.
        // SAFETY: this option takes one integer and affects this thread alone.
        unsafe { libc::prctl(libc::PR_SET_TIMERSLACK, 1000 as libc::c_ulong) };
        let mut next_upkeep = Instant::now() + UPKEEP_PERIOD;
        loop {
            // Announced before the check, as `leave_driver` does, so one always sees the other.
            self.helper.is_working.store(true, SeqCst);
            if self.helper.is_exiting.load(SeqCst) {
                return self.helper.is_working.store(false, SeqCst);
            }
            let wanted = catch_unwind(AssertUnwindSafe(|| {
                if Instant::now() >= next_upkeep {
                    next_upkeep = Instant::now() + UPKEEP_PERIOD;
                    self.keep_up();
                }
                memory::tick(self).into_iter().chain(compute::tick(self)).min()
            }));
            self.helper.is_working.store(false, SeqCst);
            let next = wanted.ok().flatten().map_or(next_upkeep, |wanted| wanted.min(next_upkeep));
            thread::park_timeout(next.saturating_duration_since(Instant::now()));
        }
    }

    fn keep_up(&self) {
        for gpu in self.gpus.iter() {
            if let Err(error) = gpu.member.upkeep() {
                log_once!(
                    Warn,
                    "limits still hold, but this process can't rejoin the table: {error}"
                );
            }
        }
    }
}

extern "C" fn leave_driver() {
    let Some(Session { helper, .. }) = Session::running() else { return };
    helper.is_exiting.store(true, SeqCst);
    let since = Instant::now();
    while helper.is_working.load(SeqCst) && since.elapsed() < EXIT_PATIENCE {
        thread::sleep(Duration::from_micros(50));
    }
}

/// A new thread inherits the mask, so none of the program's signals is ever delivered to it.
/// The table unblocks SIGBUS in any thread that touches a file that others could truncate.
fn with_signals_blocked<T>(spawn: impl FnOnce() -> T) -> T {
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
