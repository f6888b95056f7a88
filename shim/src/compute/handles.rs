//! The driver's handles behind the scheduler's names for them, and its queries about them.

use super::clock::now;
use super::cuda::{Context, Event, Stream, this_thread};
use crate::driver::RelaxedCapture;
use gpufrac_driver::cuda::*;
use gpufrac_scheduler::{self as scheduler, ContextId, Driver, Ns, Recorded, StreamId};
use std::collections::BTreeMap;

#[derive(Clone, Copy)]
struct StreamHandle {
    stream: Stream,
    context: Context,
    /// A per-thread stream can only be named by its own thread.
    thread: Option<u64>,
}

/// What we have made in one context. The driver destroys it along with the context.
#[derive(Default)]
struct ContextResources {
    spare_events: Vec<Event>,
    probe_stream: Option<Stream>,
}

#[derive(Default)]
pub struct Handles {
    /// By [`StreamId`].
    streams: Vec<Option<StreamHandle>>,
    resources: BTreeMap<ContextId, ContextResources>,
    /// Contexts that may be being destroyed, in which no stream or event may be touched.
    pub closing: Vec<Context>,
}

impl Handles {
    pub fn open_stream(&mut self, id: StreamId, stream: Stream, context: Context) {
        let thread = (stream.0 == CU_STREAM_PER_THREAD).then(this_thread);
        self.streams.resize(self.streams.len().max(id.0 + 1), None);
        self.streams[id.0] = Some(StreamHandle { stream, context, thread });
    }

    pub fn close_stream(&mut self, id: StreamId) {
        self.streams[id.0] = None;
    }

    pub fn close_context(&mut self, context: Context) {
        self.resources.remove(&context.id());
    }

    pub fn context_of(&self, id: StreamId) -> Option<Context> {
        self.streams[id.0].map(|known| known.context)
    }

    /// An event that is yet to be recorded in one of the program's streams, if one may be.
    pub fn event_for(&mut self, id: StreamId) -> Option<PendingEvent> {
        let StreamHandle { stream, context, .. } = self.streams[id.0]?;
        (!self.closing.contains(&context)).then(|| self.event_in(stream, context))
    }

    fn event_in(&mut self, stream: Stream, context: Context) -> PendingEvent {
        let spare = self.resources.entry(context.id()).or_default().spare_events.pop();
        PendingEvent { spare, stream, context }
    }

    /// While a capture is open, any stream may have joined it, and so can't be queried.
    pub fn queries(&mut self, are_captures_open: bool) -> Queries<'_> {
        Queries { handles: self, are_captures_open, relaxed: None }
    }
}

pub struct PendingEvent {
    spare: Option<Event>,
    stream: Stream,
    context: Context,
}

impl PendingEvent {
    /// In the program's streams this is called outside the GPU's lock, since a full queue blocks it.
    pub fn record(self) -> Option<Recorded> {
        let event = self.spare.map_or_else(|| Event::new(self.context), Ok).ok()?;
        let called_at = now();
        event.record(self.stream).inspect_err(|_| event.destroy()).ok()?;
        Some(Recorded { event: event.id(), called_at, returned_at: now() })
    }
}

pub struct Queries<'a> {
    handles: &'a mut Handles,
    are_captures_open: bool,
    relaxed: Option<RelaxedCapture>,
}

impl Queries<'_> {
    /// Whether `context` may be asked about. If so, asking now spoils nobody's capture.
    fn may_query(&mut self, context: Context) -> bool {
        self.relaxed.get_or_insert_with(RelaxedCapture::new);
        !self.handles.closing.contains(&context)
    }
}

impl Driver for Queries<'_> {
    fn has_happened(&mut self, context: ContextId, event: scheduler::TimingEvent) -> Option<bool> {
        match self.may_query(Context::of(context)) {
            true => Event::of(event).has_happened().ok(),
            false => Some(false),
        }
    }

    fn elapsed_ns(
        &mut self,
        from: scheduler::TimingEvent,
        to: scheduler::TimingEvent,
    ) -> Option<Ns> {
        Event::of(to).nanos_since(Event::of(from)).ok()
    }

    fn is_idle(&mut self, id: StreamId) -> Option<bool> {
        let StreamHandle { stream, context, thread } = self.handles.streams[id.0]?;
        let is_ours = thread.is_none_or(|thread| thread == this_thread());
        let may_query = is_ours && !self.are_captures_open && self.may_query(context);
        may_query.then(|| stream.is_idle(context).ok())?
    }

    fn probe(&mut self, id: ContextId) -> Option<Recorded> {
        let context = Some(Context::of(id)).filter(|&context| self.may_query(context))?;
        let stream = &mut self.handles.resources.entry(id).or_default().probe_stream;
        *stream = stream.or_else(|| Stream::new(context).ok());
        let stream = (*stream)?;
        self.handles.event_in(stream, context).record()
    }

    fn release(&mut self, context: ContextId, event: scheduler::TimingEvent) {
        self.handles.resources.entry(context).or_default().spare_events.push(Event::of(event));
    }
}
