//! The tracker: what a process has in flight on all its streams, and what it has used.
//!
//! Most launches only add a predicted length to their stream's [`StreamCounters`]. Now and then one
//! is timed between two events, which also end the run of launches before it. Whether the launches
//! after the last event have finished is asked of the stream.

mod billing;
mod clock;
mod coverage;
mod poll;
mod probe;
mod stream;

pub(crate) use billing::Bill;
pub(crate) use poll::Trigger;
pub(crate) use stream::{Queue, Sample, StreamTracker};

use crate::estimator::Estimator;
use crate::{Kernel, Ns, StreamCounters, TUNING};
use clock::GpuClock;
use coverage::Coverage;
use poll::Finished;
use probe::Probes;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamId(pub usize);

/// A CUDA context. Events of different contexts can't be compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ContextId(pub usize);

/// A timing event of ours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimingEvent(pub usize);

/// An event, and the call that put it in its stream.
#[derive(Clone, Copy, Debug)]
pub struct Recorded {
    pub event: TimingEvent,
    pub called_at: Ns,
    pub returned_at: Ns,
}

/// The questions that the scheduler asks of the driver. None of them blocks, and each answer is
/// `None` if the driver failed or may not be asked.
pub trait Driver {
    fn has_happened(&mut self, context: ContextId, event: TimingEvent) -> Option<bool>;
    /// Negative if `to` happened first.
    fn elapsed_ns(&mut self, from: TimingEvent, to: TimingEvent) -> Option<Ns>;
    fn is_idle(&mut self, stream: StreamId) -> Option<bool>;
    /// Records an event in a stream that holds nothing else.
    fn probe(&mut self, context: ContextId) -> Option<Recorded>;
    /// The event may be used again.
    fn release(&mut self, context: ContextId, event: TimingEvent);
}

#[derive(Default)]
pub(crate) struct WorkTracker {
    streams: Vec<Option<StreamTracker>>,
    vacancies: Vec<usize>,
    /// The streams that may have work, in the order in which they are looked at.
    polled: VecDeque<usize>,
    clocks: BTreeMap<ContextId, GpuClock>,
    pub probes: Probes,
    coverage: Coverage,
    /// Space for one poll's work, kept so that it allocates nothing.
    finished: Vec<Finished>,
    looked_at: Vec<usize>,
    pub estimator: Estimator,
    pub queue: Queue,
    /// What has been used since the scheduler last took them.
    pub bills: Vec<Bill>,
    /// When the latest work to end probably did, and when the latest of all had been submitted.
    pub ended_at: Ns,
    pub submitted_at: Ns,
    /// When the streams were last looked at.
    polled_at: Ns,
    /// When there last were copies in flight.
    pub transferred_at: Ns,
    /// The time of the latest event, when we are known to have had the GPU.
    last_event_at: Ns,
    /// Until when to expect a process that our work has waited for, but that the table doesn't show.
    pub unmanaged_until: Ns,
}

impl WorkTracker {
    pub fn open(
        &mut self,
        context: ContextId,
        counters: &'static StreamCounters,
        now: Ns,
    ) -> StreamId {
        let index = self.vacancies.pop().unwrap_or(self.streams.len());
        self.streams.resize_with(self.streams.len().max(index + 1), || None);
        self.streams[index] = Some(StreamTracker::new(context, counters, now));
        StreamId(index)
    }

    /// The stream, which is polled from now on. `None` if its context has gone.
    pub fn stream(&mut self, id: StreamId) -> Option<&mut StreamTracker> {
        let stream = self.streams.get_mut(id.0)?.as_mut()?;
        if !std::mem::replace(&mut stream.is_polled, true) {
            self.polled.push_back(id.0);
        }
        Some(stream)
    }

    pub fn close(&mut self, id: StreamId, now: Ns) {
        static UNUSED: StreamCounters = StreamCounters::new();
        if let Some(stream) = self.stream(id) {
            stream.collect(now);
            stream.counters.close();
            (stream.counters, stream.is_closed) = (&UNUSED, true);
        }
    }

    /// Its streams and events have gone with it. What was in flight is billed as predicted.
    pub fn close_context(&mut self, context: ContextId, now: Ns) {
        self.clocks.remove(&context);
        self.probes.pending.take_if(|probe| probe.context == context);
        for (index, place) in self.streams.iter_mut().enumerate() {
            let Some(mut stream) = place.take_if(|it| it.context == context) else { continue };
            stream.collect(now);
            stream.counters.close();
            let predicted_ns: Ns = stream.segments().map(|it| it.counts.predicted_ns).sum();
            let started_at = stream.reached_at;
            self.bills.push(Bill::plain(index, started_at, predicted_ns.min(now - started_at)));
            self.vacancies.push(index);
        }
        self.polled.retain(|&index| self.streams[index].is_some());
    }

    fn polled_streams(&mut self, max_streams: usize, mut visit: impl FnMut(&mut StreamTracker)) {
        for &index in self.polled.iter().take(max_streams) {
            self.streams[index].iter_mut().for_each(&mut visit);
        }
    }

    /// Sends the next launch on every stream down the slow path.
    pub fn close_fast_paths(&mut self) {
        self.polled_streams(usize::MAX, |stream| stream.counters.close());
    }

    /// Notes that whatever the fast path has counted was submitted by `now`.
    pub fn collect(&mut self, now: Ns) {
        self.polled_streams(TUNING.max_polled_streams, |stream| _ = stream.collect(now));
    }

    /// Counts a launch, if the fast path takes it.
    pub fn try_launch(&mut self, id: StreamId, kernel: Kernel) -> bool {
        let cache = Arc::clone(&self.estimator.cache);
        self.stream(id).is_some_and(|stream| stream.counters.try_launch(&cache, kernel))
    }

    pub fn has_work_to_poll(&self) -> bool {
        !self.polled.is_empty() || self.probes.pending.is_some() || !self.bills.is_empty()
    }

    /// Keeps up the probes, if they are wanted.
    pub fn probe(&mut self, driver: &mut impl Driver, now: Ns, is_wanted: bool) {
        if !is_wanted {
            return self.probes.stop();
        }
        // A probe with no work of ours on the GPU would cost the neighbours two switches.
        let streams = self.polled.iter().rev().take(TUNING.max_polled_streams);
        let mut streams = streams.filter_map(|&index| self.streams[index].as_ref());
        if self.probes.is_due(now)
            && let Some(stream) = streams.find(|it| it.queue.is_running && it.seen_busy_at == now)
            && let Some(recorded) = driver.probe(stream.context)
        {
            self.probes.start(stream.context, recorded, self.last_event_at);
        }
    }
}
