//! The machine's clock: `CLOCK_MONOTONIC` as it reads outside any time namespace.

use crate::sync::Futex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};

const NS_PER_SECOND: i64 = 1_000_000_000;

/// How far this process's time namespace is ahead.
static OFFSET_NS: AtomicI64 = AtomicI64::new(0);
/// How late sleeps have been ending, on average.
static OVERSLEEP_NS: AtomicU64 = AtomicU64::new(30_000);
/// A later wake-up means busy cores, which more spinning would only make worse.
const MAX_OVERSLEEP_NS: u64 = 80_000;

pub(crate) fn read_namespace_offset() {
    let offsets = std::fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
    let mut fields = offsets.split_whitespace().skip(1).map(|field| field.parse().unwrap_or(0_i64));
    let (seconds, ns) = (fields.next().unwrap_or(0), fields.next().unwrap_or(0));
    OFFSET_NS.store(seconds * NS_PER_SECOND + ns, Relaxed);
}

pub fn now_ns() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is a valid place for the result.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    (time.tv_sec * NS_PER_SECOND + time.tv_nsec - OFFSET_NS.load(Relaxed)).unsigned_abs()
}

/// Keeps the calling thread busy, as a driver call of that length would.
pub fn spend(cpu_ns: u64) {
    if cpu_ns > 0 {
        let end_ns = now_ns() + cpu_ns;
        while now_ns() < end_ns {
            std::hint::spin_loop();
        }
    }
}

/// Sleeps until about `due_ns`, or a wake-up after `wakeups`.
pub(crate) fn sleep_until(due_ns: u64, futex: &Futex, wakeups: u32) {
    let local_ns = due_ns.cast_signed() + OFFSET_NS.load(Relaxed);
    let deadline =
        libc::timespec { tv_sec: local_ns / NS_PER_SECOND, tv_nsec: local_ns % NS_PER_SECOND };
    futex.sleep(wakeups, &deadline);
}

/// Returns at `due_ns` to within microseconds, by sleeping most of the way and spinning the rest.
pub(crate) fn wait_until(due_ns: u64, futex: &Futex, wakeups: u32) {
    let oversleep_ns = OVERSLEEP_NS.load(Relaxed);
    let wake_ns = due_ns.saturating_sub(oversleep_ns * 3 / 2 + 10_000);
    if wake_ns > now_ns() + 10_000 {
        without_timer_slack(|| sleep_until(wake_ns, futex, wakeups));
        let Some(late_ns) = now_ns().checked_sub(wake_ns) else { return };
        OVERSLEEP_NS.store((oversleep_ns * 7 + late_ns.min(MAX_OVERSLEEP_NS)) / 8, Relaxed);
    }
    while now_ns() < due_ns && futex.wakeups() == wakeups {
        std::hint::spin_loop();
    }
}

/// The thread gets its slack back, so that its other sleeps are as late as with a real driver.
fn without_timer_slack(sleep: impl FnOnce()) {
    // SAFETY: these options take and return plain numbers.
    let prctl = |option, value: libc::c_long| unsafe { libc::prctl(option, value, 0, 0, 0) };
    let slack_ns = prctl(libc::PR_GET_TIMERSLACK, 0);
    prctl(libc::PR_SET_TIMERSLACK, 1);
    sleep();
    prctl(libc::PR_SET_TIMERSLACK, slack_ns.max(0).into());
}
