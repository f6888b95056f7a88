//! The calls in which a program waits or copies rather than computes. None of them is ever delayed.

use super::Compute;
use super::clock::now;
use super::gpu::{GpuCompute, StreamEntry};
use crate::{Pass, Status};
use gpufrac_scheduler::{Ns, TUNING};
use std::sync::atomic::Ordering::Relaxed;

/// What a wait for an event counts as. It is mostly for the program's own kernels on another
/// stream, which keep the GPU busy meanwhile.
pub const EVENT_WAIT_NS: Ns = 0;
/// What any other wait counts as, and a copy whose size isn't at hand: long enough to be set apart.
pub const UNKNOWN_NS: Ns = TUNING.preemption_ns;

/// Where a copy goes.
#[derive(Clone, Copy)]
pub enum CopyKind {
    Host,
    Device,
}

impl CopyKind {
    /// A copy's time at about the fastest that it goes: PCIe 5's rate, or half of an H100's memory's.
    pub fn copy_ns(self, bytes: usize) -> Ns {
        let bytes_per_ns = match self {
            Self::Host => 50,
            Self::Device => 1500,
        };
        Ns::try_from(bytes / bytes_per_ns).unwrap_or(Ns::MAX).max(TUNING.event_ns / 2)
    }
}

/// A call that returns when earlier work has finished.
pub fn synchronise(compute: &Compute, pass: Pass) -> Status {
    block(&mut compute.gpus().filter(|gpu| gpu.is_enforcing.load(Relaxed)), pass)
}

/// Tells each of `gpus` that the thread is blocked for the length of the call.
fn block(gpus: &mut dyn Iterator<Item = &'static GpuCompute>, pass: Pass) -> Status {
    let Some(gpu) = gpus.next() else { return pass() };
    let mut state = gpu.lock();
    let since = now();
    state.scheduler.block(since);
    drop(state);

    let status = block(gpus, pass);

    let mut state = gpu.lock();
    gpu.step(&mut state, |scheduler, slot, driver, now| {
        scheduler.unblock(slot, driver, since, now)
    });
    gpu.set_alarm(&mut state);
    status
}

/// The stream is about to be held up for at least `ns` by something other than a kernel.
#[inline]
pub fn note_transfer(entry: &StreamEntry, ns: Ns) {
    if entry.counters.try_transfer(ns) || !entry.gpu.is_metered.load(Relaxed) {
        return;
    }
    let (gpu, id) = (entry.gpu, entry.id());
    let mut state = gpu.lock();
    if state.scheduler.wants_event_before(id, ns, now()) {
        state = gpu.record_event(state, id);
    }
    state.scheduler.transfer(id, ns, now());
    gpu.set_alarm(&mut state);
}
