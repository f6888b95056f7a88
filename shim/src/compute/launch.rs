//! Passing a launch on, now or when the scheduler says, and between events if it says so.

use super::clock::{now, time_until};
use super::gpu::{ComputeState, GpuCompute, StreamEntry};
use super::handles::PendingEvent;
use crate::{Pass, Status};
use gpufrac_scheduler::{Decision, Kernel, Launch, Plan, Submission};
use std::sync::MutexGuard;
use std::sync::atomic::Ordering::Relaxed;

/// Most launches are only counted. The rest are sampled, and only those can wait.
#[inline]
pub fn schedule(entry: &StreamEntry, kernel: Kernel, pass: Pass) -> Status {
    if !entry.try_count(kernel) && entry.gpu.is_metered.load(Relaxed) {
        return sampled_launch(entry, kernel, pass);
    }
    pass()
}

/// As [`schedule`], for a launch that may be the first since the helper thread fell asleep. A grant
/// may have turned metering on since then.
#[cold]
pub fn schedule_afresh(entry: &StreamEntry, kernel: Kernel, pass: Pass) -> Status {
    entry.gpu.refresh_slot(&mut entry.gpu.lock());
    schedule(entry, kernel, pass)
}

#[cold]
fn sampled_launch(entry: &StreamEntry, kernel: Kernel, pass: Pass) -> Status {
    let (gpu, id) = (entry.gpu, entry.id());
    let mut launch = Launch::new(id, kernel);
    let (mut state, plan) = admit(gpu, &mut launch);
    gpu.set_alarm(&mut state);
    if plan == Plan::Untimed {
        drop(state);
        return pass();
    }
    let start = (plan == Plan::StartAndEnd).then(|| state.handles.event_for(id)).flatten();
    let end = state.handles.event_for(id);
    drop(state);
    let start = start.and_then(PendingEvent::record);
    let called_at = start.map_or_else(now, |start| start.returned_at);
    let status = pass();
    let call = (called_at, now());
    let end = end.and_then(PendingEvent::record);
    let submission = Submission { plan, start, end, call, is_accepted: status.is_ok() };
    gpu.lock().scheduler.submitted(&launch, submission);
    status
}

/// Returns once the launch may go.
fn admit<'a>(gpu: &'a GpuCompute, launch: &mut Launch) -> (MutexGuard<'a, ComputeState>, Plan) {
    let (mut state, mut precise_sleep) = (gpu.lock(), None);
    loop {
        gpu.refresh_slot(&mut state);
        let futex = state.slot.futex();
        match gpu.step(&mut state, |it, slot, driver, now| it.admit(slot, driver, now, launch)) {
            Decision::Go(plan) => return (state, plan),
            Decision::Wait { until } => {
                state.waiting_threads += 1;
                drop(state);
                precise_sleep.get_or_insert_with(PreciseSleep::new);
                futex.wait(time_until(until));
                state = gpu.lock();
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
