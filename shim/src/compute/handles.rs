//! The driver's handles behind the scheduler's names for them, and its queries about them.
//!
//! Each handle is the program's own or ours, and compute forgets it before it is destroyed.

use super::clock::now;
use super::cuda::{Stream, enter, is_finished, this_thread};
use crate::Status;
use crate::driver::{RelaxedCapture, or_if_absent};
use gpufrac_driver::cuda::*;
use gpufrac_scheduler::{ContextId, Driver, Ns, Recorded, StreamId, TimingEvent};
use std::collections::BTreeMap;
use std::ptr::null_mut;

#[derive(Clone, Copy)]
struct StreamHandle {
    stream: Stream,
    context: ContextId,
    /// A per-thread stream can only be named by its own thread.
    thread: Option<u64>,
}

/// What we have made in one context. The driver destroys it along with the context.
#[derive(Default)]
struct ContextResources {
    spare_events: Vec<TimingEvent>,
    probe_stream: Option<Stream>,
}

#[derive(Default)]
pub struct Handles {
    /// By [`StreamId`].
    streams: Vec<Option<StreamHandle>>,
    resources: BTreeMap<ContextId, ContextResources>,
    /// Contexts that may be being destroyed, in which no stream or event may be touched.
    pub closing: Vec<ContextId>,
}

impl Handles {
    pub fn open_stream(&mut self, id: StreamId, stream: Stream, context: ContextId) {
        let thread = (stream.0 == CU_STREAM_PER_THREAD).then(this_thread);
        self.streams.resize(self.streams.len().max(id.0 + 1), None);
        self.streams[id.0] = Some(StreamHandle { stream, context, thread });
    }

    pub fn close_stream(&mut self, id: StreamId) {
        self.streams[id.0] = None;
    }

    pub fn close_context(&mut self, context: ContextId) {
        self.resources.remove(&context);
    }

    pub fn context_of(&self, id: StreamId) -> Option<ContextId> {
        self.streams[id.0].map(|known| known.context)
    }

    /// An event that is yet to be recorded in one of the program's streams, if one may be.
    pub fn event_for(&mut self, id: StreamId) -> Option<PendingEvent> {
        let StreamHandle { stream, context, .. } = self.streams[id.0]?;
        (!self.closing.contains(&context)).then(|| self.event_in(stream, context))
    }

    fn event_in(&mut self, stream: Stream, context: ContextId) -> PendingEvent {
        let spare = self.resources.entry(context).or_default().spare_events.pop();
        PendingEvent { spare, stream, context }
    }

    /// While a capture is open, any stream may have joined it, and so can't be queried.
    pub fn queries(&mut self, are_captures_open: bool) -> Queries<'_> {
        Queries { handles: self, are_captures_open, relaxed: None }
    }
}

pub struct PendingEvent {
    spare: Option<TimingEvent>,
    stream: Stream,
    context: ContextId,
}

impl PendingEvent {
    /// In the program's streams this is called outside the GPU's lock, since a full queue blocks it.
    pub fn record(self) -> Option<Recorded> {
        let event = self.spare.map_or_else(|| create_event(self.context), Ok).ok()?;
        let (handle, called_at) = (event.0 as CUevent, now());
        // SAFETY: both handles are alive. The event is ours, and is not used again if this fails.
        unsafe {
            let recorded = retry!(cuEventRecord(handle, self.stream.0));
            recorded.inspect_err(|_| _ = real!(cuda::cuEventDestroy_v2(handle))).ok()?;
        }
        Some(Recorded { event, called_at, returned_at: now() })
    }
}

fn create_event(context: ContextId) -> Status<TimingEvent> {
    let mut event = null_mut();
    // SAFETY: it writes one handle.
    enter(context, || unsafe { retry!(cuEventCreate(&raw mut event, CU_EVENT_DEFAULT)) })?;
    Ok(TimingEvent(event as usize))
}

/// A stream of our own, which waits for no other.
fn create_stream(context: ContextId) -> Status<Stream> {
    let mut stream = null_mut();
    // SAFETY: it writes one handle.
    enter(context, || unsafe { retry!(cuStreamCreate(&raw mut stream, CU_STREAM_NON_BLOCKING)) })?;
    Ok(Stream(stream))
}

pub struct Queries<'a> {
    handles: &'a mut Handles,
    are_captures_open: bool,
    relaxed: Option<RelaxedCapture>,
}

impl Queries<'_> {
    /// Whether `context` may be asked about. If so, asking now spoils nobody's capture.
    fn may_query(&mut self, context: ContextId) -> bool {
        self.relaxed.get_or_insert_with(RelaxedCapture::new);
        !self.handles.closing.contains(&context)
    }
}

impl Driver for Queries<'_> {
    fn has_happened(&mut self, context: ContextId, event: TimingEvent) -> Option<bool> {
        match self.may_query(context) {
            // SAFETY: the event is alive.
            true => is_finished(unsafe { retry!(cuEventQuery(event.0 as CUevent)) }).ok(),
            false => Some(false),
        }
    }

    fn elapsed_ns(&mut self, from: TimingEvent, to: TimingEvent) -> Option<Ns> {
        let (mut millis, from, to) = (0.0, from.0 as CUevent, to.0 as CUevent);
        // SAFETY: both events are alive, and the call writes one float.
        let status = unsafe {
            or_if_absent(retry!(cuEventElapsedTime(&raw mut millis, from, to)), || {
                retry!(cuEventElapsedTime_v2(&raw mut millis, from, to))
            })
        };
        #[expect(clippy::cast_possible_truncation, reason = "it saturates")]
        status.ok().map(|()| (f64::from(millis) * 1e6) as Ns)
    }

    fn is_idle(&mut self, id: StreamId) -> Option<bool> {
        let StreamHandle { stream, context, thread } = self.handles.streams[id.0]?;
        let is_ours = thread.is_none_or(|thread| thread == this_thread());
        let may_query = is_ours && !self.are_captures_open && self.may_query(context);
        // SAFETY: the stream is alive.
        let query = || is_finished(unsafe { retry!(cuStreamQuery(stream.0)) });
        may_query.then(|| enter(context, query).ok())?
    }

    fn probe(&mut self, context: ContextId) -> Option<Recorded> {
        let context = Some(context).filter(|&context| self.may_query(context))?;
        let stream = &mut self.handles.resources.entry(context).or_default().probe_stream;
        *stream = stream.or_else(|| create_stream(context).ok());
        let stream = (*stream)?;
        self.handles.event_in(stream, context).record()
    }

    fn release(&mut self, context: ContextId, event: TimingEvent) {
        self.handles.resources.entry(context).or_default().spare_events.push(event);
    }
}
