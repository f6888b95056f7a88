//! Passing a launch on, now or when the scheduler says, and between events if it says so.

use super::device::Stream;
use super::meter::{Meter, State};
use super::streams::{self, Entry, StreamKey};
use super::{now, time_until};
use crate::Status;
use crate::memory::{self, Code};
use crate::session::Session;
use gpufrac_scheduler::{Kernel, Launch, Plan, Submission, Verdict};
use std::sync::MutexGuard;
use std::sync::atomic::Ordering::Relaxed;

/// A function with its grid, or a graph.
#[derive(Clone, Copy)]
pub struct Work {
    pub code: Code,
    pub blocks: u32,
}

impl Work {
    #[inline]
    fn kernel(self) -> Kernel {
        Kernel::new(self.code.handle(), self.blocks)
    }
}

/// Counts a launch if that is all that it needs, as it is for most. A call would cost half as much again.
#[inline(always)]
pub fn try_count(stream: Stream, work: Work) -> bool {
    let Some(session @ Session { compute, .. }) = Session::running() else { return false };
    // Telling default streams apart takes a call, which would slow the others too.
    !stream.is_default()
        && !compute.captures.are_open()
        && compute.streams.get(StreamKey::of(stream)).is_some_and(|entry| {
            memory::is_checked(session, entry.context(), work.code)
                && entry.try_count(work.kernel())
        })
}

#[inline]
pub fn launch(stream: Stream, work: Work, pass: &dyn Fn() -> Status) -> Status {
    let Some(session) = Session::get()? else { return pass() };
    // A captured launch runs nothing. The graph is charged when it is launched.
    if session.compute.captures.include(stream) {
        return pass();
    }
    match streams::find(session, stream) {
        Some(entry) if memory::is_checked(session, entry.context(), work.code) => {
            schedule(entry, work.kernel(), pass)
        }
        Some(entry) => check_memory(entry, stream, work, pass),
        None => pass(),
    }
}

#[inline]
fn schedule(entry: &Entry, kernel: Kernel, pass: &dyn Fn() -> Status) -> Status {
    if !entry.try_count(kernel) && entry.meter.is_metered.load(Relaxed) {
        return checkpoint(entry, kernel, pass);
    }
    pass()
}

/// Comes before the scheduler, so that a refused launch waits for no turn and the check isn't timed.
#[cold]
#[inline(never)]
fn check_memory(entry: &Entry, stream: Stream, work: Work, pass: &dyn Fn() -> Status) -> Status {
    let Meter { session, gpu, .. } = *entry.meter;
    let pass = || schedule(entry, work.kernel(), pass);
    memory::check_launch(session, gpu, stream.context().0, work.code, &pass)
}

#[cold]
fn checkpoint(entry: &Entry, kernel: Kernel, pass: &dyn Fn() -> Status) -> Status {
    let (meter, id) = (entry.meter, entry.id());
    let mut launch = Launch::new(id, kernel);
    let (mut state, plan) = admit(meter, &mut launch);
    meter.set_alarm(&mut state);
    if plan == Plan::Untimed {
        drop(state);
        pass()
    } else {
        let start = (plan == Plan::StartAndEnd).then(|| state.handles.marker(id)).flatten();
        let end = state.handles.marker(id);
        drop(state);
        let start = start.and_then(|marker| marker.record());
        let called_at = start.map_or_else(now, |start| start.returned_at);
        let status = pass();
        let call = (called_at, now());
        let end = end.and_then(|marker| marker.record());
        let submission = Submission { plan, start, end, call, is_accepted: status.is_ok() };
        meter.lock().scheduler.submitted(&launch, submission);
        status
    }
}

/// Returns once the launch may go.
fn admit(meter: &'static Meter, launch: &mut Launch) -> (MutexGuard<'static, State>, Plan) {
    let (mut state, mut precise_sleep) = (meter.lock(), None);
    loop {
        meter.refresh_slot(&mut state);
        let futex = state.slot.futex();
        match meter.step(&mut state, |it, slot, driver, now| it.admit(slot, driver, now, launch)) {
            Verdict::Go(plan) => return (state, plan),
            Verdict::Wait { until } => {
                state.waiting_threads += 1;
                drop(state);
                precise_sleep.get_or_insert_with(PreciseSleep::new);
                futex.wait(time_until(until));
                state = meter.lock();
                state.waiting_threads -= 1;
            }
        }
    }
}

/// Drops the thread's timer slack while it lives. The default 50 µs would be idle GPU time.
struct PreciseSleep(libc::c_int);

impl PreciseSleep {
    fn new() -> Self {
        // SAFETY: these options take at most one integer and affect this thread alone.
        unsafe {
            let before = libc::prctl(libc::PR_GET_TIMERSLACK);
            libc::prctl(libc::PR_SET_TIMERSLACK, 1000 as libc::c_ulong);
            Self(before)
        }
    }
}

impl Drop for PreciseSleep {
    fn drop(&mut self) {
        // SAFETY: as in `new`.
        unsafe { libc::prctl(libc::PR_SET_TIMERSLACK, libc::c_long::from(self.0)) };
    }
}
