//! The calls in which a program waits or copies rather than computes. None of them is ever delayed.

use super::device::Stream;
use super::meter::Meter;
use super::{now, streams};
use crate::Status;
use crate::session::Session;
use gpufrac_scheduler::{Ns, TUNING};
use std::sync::atomic::Ordering::Relaxed;

/// What a wait for an event counts as. It is mostly for the program's own kernels on another
/// stream, which keep the GPU busy meanwhile.
pub const EVENT_WAIT_NS: Ns = 0;
/// What any other wait counts as, and a copy whose size isn't at hand: long enough to be set apart.
pub const UNKNOWN_NS: Ns = TUNING.preemption_ns;

/// Where a copy goes.
#[derive(Clone, Copy)]
pub enum Route {
    Host,
    Device,
}

impl Route {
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
pub fn synchronise(pass: &dyn Fn() -> Status) -> Status {
    let meters = Session::running().into_iter().flat_map(|session| session.compute.meters.iter());
    block(&mut meters.filter(|meter| meter.is_enforcing.load(Relaxed)), pass)
}

/// Tells each of `meters` that the thread is blocked for the length of the call.
fn block(meters: &mut dyn Iterator<Item = &'static Meter>, pass: &dyn Fn() -> Status) -> Status {
    let Some(meter) = meters.next() else { return pass() };
    let mut state = meter.lock();
    let since = now();
    state.scheduler.block(since);
    drop(state);

    let status = block(meters, pass);

    let mut state = meter.lock();
    meter.step(&mut state, |scheduler, slot, driver, now| {
        scheduler.unblock(slot, driver, since, now)
    });
    meter.set_alarm(&mut state);
    status
}

/// `stream` is about to be held up for at least `ns` by something other than a kernel.
pub fn note_transfer(stream: Stream, ns: Ns) {
    let Some(session) = Session::running().filter(|it| !it.compute.captures.include(stream)) else {
        return;
    };
    let Some(entry) = streams::find(session, stream) else { return };
    if entry.tally.try_transfer(ns) || !entry.meter.is_metered.load(Relaxed) {
        return;
    }
    let (meter, id) = (entry.meter, entry.id());
    let mut state = meter.lock();
    if state.scheduler.wants_mark_before(id, ns, now()) {
        state = meter.mark(state, id);
    }
    state.scheduler.transfer(id, ns, now());
    meter.set_alarm(&mut state);
}
