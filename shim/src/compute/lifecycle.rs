//! Keeping the meter's own calls away from whatever is being destroyed.
//!
//! The meter queries only under its lock, so taking the lock once waits out any call in progress.

use super::device::{Context, Stream};
use super::now;
use super::streams::StreamKey;
use super::waiting::UNKNOWN_NS;
use crate::Status;
use crate::session::Session;
use gpufrac_driver::cuda::CUcontext;

pub fn destroy_stream(stream: Stream, pass: impl Fn() -> Status) -> Status {
    let Some(Session { compute, .. }) = Session::running().filter(|_| !stream.is_default()) else {
        return pass();
    };
    let key = StreamKey::of(stream);
    for meter in compute.meters.iter() {
        let mut state = meter.lock();
        let Some(id) = state.entries.get(&key).map(|entry| entry.id()) else { continue };
        // Its last launches can then be timed without it.
        if !compute.captures.include(stream)
            && state.scheduler.wants_mark_before(id, UNKNOWN_NS, now())
        {
            state = meter.mark(state, id);
        }
        state.scheduler.close_stream(id, now());
        state.forget_stream(key);
        meter.set_alarm(&mut state);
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
        let context = Context(context);
        session.compute.meters.iter().for_each(|meter| meter.lock().handles.closing.push(context));
        Self { session, context }
    }

    /// The context is gone, or was reset, and its streams and events with it.
    pub fn destroyed(self) {
        self.session.compute.captures.forget(|_, context| context == self.context);
        for meter in self.session.compute.meters.iter() {
            let mut state = meter.lock();
            state.scheduler.close_context(self.context.id(), now());
            let entries = state.entries.iter();
            let gone =
                entries.filter(|(_, it)| state.handles.context_of(it.id()) == Some(self.context));
            for key in Vec::from_iter(gone.map(|(&key, _)| key)) {
                state.forget_stream(key);
            }
            state.handles.close_context(self.context);
            meter.set_alarm(&mut state);
        }
    }
}

impl Drop for Closing {
    fn drop(&mut self) {
        for meter in self.session.compute.meters.iter() {
            let closing = &mut meter.lock().handles.closing;
            if let Some(index) = closing.iter().position(|&context| context == self.context) {
                closing.swap_remove(index);
            }
        }
    }
}
