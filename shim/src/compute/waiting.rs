//! The calls in which a program waits rather than computes. None of them is ever delayed.

use super::device::{Event, RelaxedCapture, Stream};
use super::meter::Meter;
use super::tally::StreamKey;
use crate::Status;
use crate::session::Session;
use gpufrac_driver::cuda::CUDA_ERROR_NOT_READY;
use gpufrac_policy::compute::{MICROSECOND, MILLISECOND};
use gpufrac_table::now_ns;
use std::sync::atomic::Ordering::Relaxed;

/// A shorter copy takes a few microseconds, which is less than keeping it out of the bill would.
const LONG_COPY_BYTES: usize = 256 * 1024;
/// A synchronise that sleeps can return this long after the work has ended.
const WAKE_UP_NS: u64 = 100 * MICROSECOND;
/// Fruitless queries this far apart, with no launch between them, are a way of synchronising.
const POLLING_NS: std::ops::Range<u64> = 50 * MICROSECOND..2 * MILLISECOND;

#[inline]
fn watchful_meters() -> impl Iterator<Item = &'static Meter> {
    let meters = Session::running().into_iter().flat_map(|session| session.compute.meters.iter());
    meters.filter(|meter| meter.is_watchful.load(Relaxed))
}

/// A call that returns when earlier work has finished.
#[inline]
pub fn synchronise(pass: impl Fn() -> Status) -> Status {
    if watchful_meters().next().is_none() {
        pass()
    } else {
        block(&mut watchful_meters(), true, &pass)
    }
}

/// Marks each of `meters` as blocked for the length of the call.
fn block(
    meters: &mut dyn Iterator<Item = &'static Meter>,
    is_first: bool,
    pass: &dyn Fn() -> Status,
) -> Status {
    let Some(meter) = meters.next() else { return pass() };
    let mut state = meter.lock();
    let now = now_ns();
    state.blocked_threads += 1;
    state.scheduler.note_blocking(now);
    meter.review(&mut state, now);
    // If one stream has all the work, and nothing else is in flight, the wait is that stream's.
    let mut busy = state.lanes.iter().filter(|lane| lane.progress.is_running);
    let is_simple = is_first && !meter.session.compute.is_copying.swap(false, Relaxed);
    let only = busy.next().filter(|_| is_simple && busy.next().is_none()).map(|lane| lane.tally);
    drop(state);

    let status = block(meters, false, pass);

    let mut state = meter.lock();
    let now = now_ns();
    state.blocked_threads -= 1;
    if let Some(lane) = only
        .filter(|_| meter.session.compute.meters.iter().count() == 1)
        .and_then(|tally| state.lane_of(tally))
    {
        lane.note_busy_until(now - WAKE_UP_NS);
    }
    state.scheduler.note_unblocked(now);
    meter.review(&mut state, now);
    status
}

/// A wait for an event. One that has already happened is no reason to take the turn.
#[inline]
pub fn synchronise_event(event: Event, pass: impl Fn() -> Status) -> Status {
    let has_happened = || {
        let _relaxed = RelaxedCapture::new();
        event.has_happened() != Ok(false)
    };
    if watchful_meters().next().is_none() || has_happened() { pass() } else { synchronise(pass) }
}

/// A call that asks whether work has finished.
#[inline]
pub fn query(pass: impl Fn() -> Status) -> Status {
    let status = pass();
    if status == Err(CUDA_ERROR_NOT_READY) {
        watchful_meters().for_each(note_poll);
    }
    status
}

fn note_poll(meter: &Meter) {
    let now = now_ns();
    let interval_ns = now.saturating_sub(meter.polled_at.load(Relaxed));
    if interval_ns < POLLING_NS.start {
        return;
    }
    meter.polled_at.store(now, Relaxed);
    let mut state = meter.lock();
    let launches = state.lanes.iter().map(|lane| lane.launches_ever()).sum();
    if std::mem::replace(&mut state.launches_at_poll, launches) == launches
        && POLLING_NS.contains(&interval_ns)
    {
        state.blocked_threads += 1;
        meter.review(&mut state, now);
        state.blocked_threads -= 1;
    }
}

/// A call that holds `stream` up without computing: a wait, a host function or a long copy.
#[inline]
pub fn interrupt(stream: Stream, pass: impl Fn() -> Status) -> Status {
    let Some(Session { compute, .. }) = Session::running() else { return pass() };
    compute.is_copying.store(true, Relaxed);
    if let Some(tally) = compute.tallies.get(StreamKey::of(stream))
        && !compute.captures.include(stream)
    {
        if tally.meter.is_watchful.load(Relaxed) {
            drop(tally.meter.end_run(tally.meter.lock(), tally, stream));
            tally.close();
        }
        tally.is_interrupted.store(true, Relaxed);
    }
    pass()
}

/// A copy in `stream`. Pass `usize::MAX` if its size isn't at hand.
#[inline]
pub fn copy(stream: Stream, bytes: usize, pass: impl Fn() -> Status) -> Status {
    if bytes < LONG_COPY_BYTES { pass() } else { interrupt(stream, pass) }
}

/// A copy that may not return until the work before it has finished.
#[inline]
pub fn blocking_copy(stream: Stream, bytes: usize, pass: impl Fn() -> Status) -> Status {
    copy(stream, bytes, || synchronise(&pass))
}
