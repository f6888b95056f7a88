//! The shim's one thread. It does what can't wait for the program's next call: noticing that work
//! has finished, measuring implicit memory, and keeping this process's place in the table.

use crate::gpu::HelperThread;
use crate::threads::with_signals_blocked;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

const UPKEEP_PERIOD: Duration = Duration::from_secs(1);
/// How long an exiting program waits for the helper to come out of the driver.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Helper {
    pub thread: HelperThread,
    is_working: AtomicBool,
    is_exiting: AtomicBool,
}

impl Helper {
    /// Starts the thread, once. It calls `upkeep` every second, and `tick` then, when it is woken,
    /// and at the time that `tick` last returned. `at_exit` has to call [`Self::stop`].
    pub fn start(
        &'static self,
        upkeep: impl Fn() + Send + 'static,
        tick: impl Fn() -> Option<Instant> + Send + 'static,
        at_exit: extern "C" fn(),
    ) {
        self.thread.get_or_init(|| {
            // Handlers run newest first, so this one runs before the driver tears itself down.
            // SAFETY: this library is never unloaded.
            unsafe { libc::atexit(at_exit) };
            let builder = thread::Builder::new().name("gpufrac".into());
            let spawned = with_signals_blocked(|| builder.spawn(|| self.run(upkeep, tick)));
            spawned
                .inspect_err(|error| {
                    log!(Warn, "cannot start a thread, so shares will be less exact: {error}")
                })
                .ok()
                .map(|handle| handle.thread().clone())
        });
    }

    fn run(&self, upkeep: impl Fn(), tick: impl Fn() -> Option<Instant>) {
        // The default slack of 50 µs would be GPU time lost at every hand-over.
        // SAFETY: this option takes one integer and affects this thread alone.
        unsafe { libc::prctl(libc::PR_SET_TIMERSLACK, 1000 as libc::c_ulong) };
        let mut next_upkeep = Instant::now() + UPKEEP_PERIOD;
        loop {
            // Announced before the check, as `stop` does, so one always sees the other.
            self.is_working.store(true, SeqCst);
            if self.is_exiting.load(SeqCst) {
                return self.is_working.store(false, SeqCst);
            }
            let wanted = catch_unwind(AssertUnwindSafe(|| {
                if Instant::now() >= next_upkeep {
                    next_upkeep = Instant::now() + UPKEEP_PERIOD;
                    upkeep();
                }
                tick()
            }));
            self.is_working.store(false, SeqCst);
            let next = wanted.ok().flatten().map_or(next_upkeep, |wanted| wanted.min(next_upkeep));
            thread::park_timeout(next.saturating_duration_since(Instant::now()));
        }
    }

    pub fn stop(&self) {
        self.is_exiting.store(true, SeqCst);
        let since = Instant::now();
        while self.is_working.load(SeqCst) && since.elapsed() < EXIT_TIMEOUT {
            thread::sleep(Duration::from_micros(50));
        }
    }
}
