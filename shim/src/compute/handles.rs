//! The driver's handles behind the scheduler's names for them, and its questions about them.

use super::device::{Context, Event, RelaxedCapture, Stream};
use super::now;
use super::streams::this_thread;
use gpufrac_driver::cuda::CU_STREAM_PER_THREAD;
use gpufrac_scheduler::{self as scheduler, ContextId, Driver, Ns, Recorded, StreamId};
use std::collections::BTreeMap;

#[derive(Clone, Copy)]
struct Known {
    stream: Stream,
    context: Context,
    /// A per-thread stream can only be named by its own thread.
    thread: Option<u64>,
}

/// What we have made in one context. The driver destroys it along with the context.
#[derive(Default)]
struct Belongings {
    spare_events: Vec<Event>,
    probe_stream: Option<Stream>,
}

#[derive(Default)]
pub struct Handles {
    /// By [`StreamId`].
    streams: Vec<Option<Known>>,
    belongings: BTreeMap<ContextId, Belongings>,
    /// Contexts that may be being destroyed, in which no stream or event may be touched.
    pub closing: Vec<Context>,
}

impl Handles {
    pub fn open_stream(&mut self, id: StreamId, stream: Stream, context: Context) {
        let thread = (stream.0 == CU_STREAM_PER_THREAD).then(this_thread);
        self.streams.resize(self.streams.len().max(id.0 + 1), None);
        self.streams[id.0] = Some(Known { stream, context, thread });
    }

    pub fn close_stream(&mut self, id: StreamId) {
        self.streams[id.0] = None;
    }

    pub fn close_context(&mut self, context: Context) {
        self.belongings.remove(&context.id());
    }

    pub fn context_of(&self, id: StreamId) -> Option<Context> {
        self.streams[id.0].map(|known| known.context)
    }

    /// An event that is yet to be recorded in one of the program's streams, if one may be.
    pub fn marker(&mut self, id: StreamId) -> Option<Marker> {
        let Known { stream, context, .. } = self.streams[id.0]?;
        (!self.closing.contains(&context)).then(|| self.marker_in(stream, context))
    }

    fn marker_in(&mut self, stream: Stream, context: Context) -> Marker {
        let spare = self.belongings.entry(context.id()).or_default().spare_events.pop();
        Marker { spare, stream, context }
    }

    /// While a capture is open, any stream may have joined it, and so can't be queried.
    pub fn questions(&mut self, are_captures_open: bool) -> Questions<'_> {
        Questions { handles: self, are_captures_open, relaxed: None }
    }
}

pub struct Marker {
    spare: Option<Event>,
    stream: Stream,
    context: Context,
}

impl Marker {
    /// In the program's streams this is called outside the meter's lock, since a full queue blocks it.
    pub fn record(self) -> Option<Recorded> {
        let event = self.spare.map_or_else(|| Event::new(self.context), Ok).ok()?;
        let called_at = now();
        event.record(self.stream).inspect_err(|_| event.destroy()).ok()?;
        Some(Recorded { event: event.id(), called_at, returned_at: now() })
    }
}

pub struct Questions<'a> {
    handles: &'a mut Handles,
    are_captures_open: bool,
    relaxed: Option<RelaxedCapture>,
}

impl Questions<'_> {
    /// Whether `context` may be asked about. If so, asking now spoils nobody's capture.
    fn may_ask(&mut self, context: Context) -> bool {
        self.relaxed.get_or_insert_with(RelaxedCapture::new);
        !self.handles.closing.contains(&context)
    }
}

impl Driver for Questions<'_> {
    fn has_happened(&mut self, context: ContextId, event: scheduler::Event) -> Option<bool> {
        match self.may_ask(Context::of(context)) {
            true => Event::of(event).has_happened().ok(),
            false => Some(false),
        }
    }

    fn elapsed_ns(&mut self, from: scheduler::Event, to: scheduler::Event) -> Option<Ns> {
        Event::of(to).nanos_since(Event::of(from)).ok()
    }

    fn is_idle(&mut self, id: StreamId) -> Option<bool> {
        let Known { stream, context, thread } = self.handles.streams[id.0]?;
        let is_ours = thread.is_none_or(|thread| thread == this_thread());
        let may_ask = is_ours && !self.are_captures_open && self.may_ask(context);
        may_ask.then(|| stream.is_idle(context).ok())?
    }

    fn probe(&mut self, id: ContextId) -> Option<Recorded> {
        let context = Some(Context::of(id)).filter(|&context| self.may_ask(context))?;
        let stream = &mut self.handles.belongings.entry(id).or_default().probe_stream;
        *stream = stream.or_else(|| Stream::new(context).ok());
        let stream = (*stream)?;
        self.handles.marker_in(stream, context).record()
    }

    fn release(&mut self, context: ContextId, event: scheduler::Event) {
        self.handles.belongings.entry(context).or_default().spare_events.push(Event::of(event));
    }
}
