//! The helper thread. It does what can't wait for the program's next call: noticing that work has
//! finished, measuring implicit memory, and keeping this process's place in the table.
//!
//! It sleeps while the program is idle. Calls are too frequent to report themselves, so now and then
//! the helper has only the next one do so. If none has by its next look, it falls asleep.

use crate::gpu::HelperThread;
use crate::threads;
use gpufrac_table::{SLEEP_PERIOD, UPKEEP_PERIOD};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

/// Longer than the period of NVML's samples, so that one comes after the program's last call.
const IDLE_TIME: Duration = Duration::from_secs(3);
/// How long an exiting program waits for the helper to come out of the driver.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

/// What the helper does for a session.
pub trait Duties: Sync {
    fn upkeep(&self);
    /// Follows every upkeep and every wake-up. Returns when to call it next.
    fn tick(&self, is_asleep: bool) -> Option<Instant>;
    /// Has the program's next launch, allocation or memory query call `Gpu::note_call`.
    fn expect_call(&self);
    /// False if something needs the helper, though the program makes no call.
    fn prepare_to_sleep(&self) -> bool;
}

#[derive(Default)]
pub struct Helper {
    pub thread: HelperThread,
    is_working: AtomicBool,
    is_exiting: AtomicBool,
}

impl Helper {
    /// Starts the thread, once. `at_exit` has to call [`Self::stop`].
    pub fn start(&'static self, duties: &'static dyn Duties, at_exit: extern "C" fn()) {
        self.thread.handle.get_or_init(|| {
            // Handlers run newest first, so this one runs before the driver tears itself down.
            // SAFETY: this library is never unloaded.
            unsafe { libc::atexit(at_exit) };
            threads::spawn("gpufrac", Box::new(|| self.run(duties)))
                .inspect_err(|error| {
                    log!(Warn, "cannot start a thread, so shares will be less exact: {error}")
                })
                .ok()
        });
    }

    fn run(&self, duties: &dyn Duties) {
        // The default slack of 50 µs would be GPU time lost at every hand-over.
        // SAFETY: this option takes one integer and affects this thread alone.
        unsafe { libc::prctl(libc::PR_SET_TIMERSLACK, 1000 as libc::c_ulong) };
        let (mut kept_at, mut looked_at) = (Instant::now(), Instant::now());
        let period = || if self.thread.is_asleep() { SLEEP_PERIOD } else { UPKEEP_PERIOD };
        loop {
            // Announced before the check, as `stop` does, so one always sees the other.
            self.is_working.store(true, SeqCst);
            if self.is_exiting.load(SeqCst) {
                return self.is_working.store(false, SeqCst);
            }
            let wanted = catch_unwind(AssertUnwindSafe(|| {
                let now = Instant::now();
                if now >= kept_at + period() {
                    kept_at = now;
                    duties.upkeep();
                    if now >= looked_at + IDLE_TIME {
                        looked_at = now;
                        self.look_for_calls(duties);
                    }
                }
                duties.tick(self.thread.is_asleep())
            }));
            self.is_working.store(false, SeqCst);
            let next_upkeep = kept_at + period();
            let next = wanted.ok().flatten().map_or(next_upkeep, |wanted| wanted.min(next_upkeep));
            thread::park_timeout(next.saturating_duration_since(Instant::now()));
        }
    }

    fn look_for_calls(&self, duties: &dyn Duties) {
        if self.thread.take_news() {
            duties.expect_call();
        } else if duties.prepare_to_sleep() {
            self.thread.fall_asleep();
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
