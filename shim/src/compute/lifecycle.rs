//! Keeping the meter's own calls away from whatever is being destroyed.
//!
//! The meter queries only under its lock, so taking the lock once waits out any call in progress.

use super::device::{Context, Stream};
use super::tally::StreamKey;
use crate::Status;
use crate::session::Session;
use gpufrac_driver::cuda::CUcontext;
use gpufrac_table::now_ns;
use std::sync::atomic::Ordering::SeqCst;

pub fn destroy_stream(stream: Stream, pass: impl Fn() -> Status) -> Status {
    let Some(Session { compute, .. }) = Session::running().filter(|_| !stream.is_default()) else {
        return pass();
    };
    let key = StreamKey::of(stream);
    for meter in compute.meters.iter() {
        let mut state = meter.lock();
        let Some(tally) =
            state.lanes.iter().map(|lane| lane.tally).find(|tally| tally.key() == key)
        else {
            continue;
        };
        if !compute.captures.include(stream) {
            state = meter.end_run(state, tally, stream);
        }
        if let Some(lane) = state.lane_of(tally) {
            lane.lose_stream();
        }
    }
    pass().map(|()| compute.captures.forget(|origin, _| origin == key))
}

/// While this lives, the meter makes no call on `context`, which may be about to be destroyed.
pub struct Closing {
    session: &'static Session,
    context: Context,
}

impl Closing {
    pub fn new(session: &'static Session, context: CUcontext) -> Self {
        session.compute.closing_contexts.fetch_add(1, SeqCst);
        session.compute.meters.iter().for_each(|meter| drop(meter.lock()));
        Self { session, context: Context(context) }
    }

    /// The context is gone, or was reset, and its streams and events with it.
    pub fn destroyed(self) {
        self.session.compute.captures.forget(|_, context| context == self.context);
        for meter in self.session.compute.meters.iter() {
            meter.lock().drop_lanes(now_ns(), false, |lane| lane.context == self.context);
        }
    }
}

impl Drop for Closing {
    fn drop(&mut self) {
        self.session.compute.closing_contexts.fetch_sub(1, SeqCst);
    }
}
