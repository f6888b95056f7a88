//! The stream tracker: what a process has in flight, and what it has used.
//!
//! Most launches only add a predicted length to their stream's [`Tally`]. Now and then one is timed
//! between two events, which also end the run of launches before it. Whether the launches after
//! the last event have finished is asked of the stream.

mod billing;
mod clock;
mod coverage;
mod probe;
mod stream;

pub(crate) use billing::Bill;
pub(crate) use stream::{Queue, Sample, Stream};

use crate::estimator::Estimator;
use crate::survey::Survey;
use crate::{Ns, TUNING, Tally};
use billing::{Books, Meter};
use clock::GpuClock;
use coverage::Coverage;
use probe::Probes;
use std::collections::VecDeque;
use std::sync::Arc;
use stream::Segment;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamId(pub usize);

/// Events of different contexts can't be compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ContextId(pub usize);

/// A timing event of ours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event(pub usize);

/// An event, and the call that put it in its stream.
#[derive(Clone, Copy, Debug)]
pub struct Recorded {
    pub event: Event,
    pub called_at: Ns,
    pub returned_at: Ns,
}

/// The questions that the scheduler asks of the driver. None of them blocks, and each answer is
/// `None` if the driver failed or may not be asked.
pub trait Driver {
    fn has_happened(&mut self, event: Event) -> Option<bool>;
    /// Negative if `to` happened first.
    fn elapsed_ns(&mut self, from: Event, to: Event) -> Option<Ns>;
    fn is_idle(&mut self, stream: StreamId) -> Option<bool>;
    /// Records an event in a stream that holds nothing else.
    fn probe(&mut self, context: ContextId) -> Option<Recorded>;
    /// The event may be used again.
    fn release(&mut self, context: ContextId, event: Event);
}

/// Why the tracker is looking.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Occasion {
    /// A launch has arrived, and its stream may be asked whether it is idle.
    Launch(StreamId, bool),
    /// That launch is still waiting.
    Held(StreamId),
    /// The host has come back from a wait that began at that time.
    Unblocked(Ns),
    Timer,
}

/// A segment that has been seen to end.
struct Finished {
    stream: usize,
    segment: Segment,
    start: Ns,
    /// It was running until the first time, and had ended by the second.
    end: (Ns, Ns),
}

#[derive(Default)]
pub(crate) struct Tracker {
    streams: Vec<Option<Stream>>,
    vacancies: Vec<usize>,
    /// The streams that may have work, in the order in which they are looked at.
    polled: VecDeque<usize>,
    clocks: Vec<GpuClock>,
    probes: Probes,
    coverage: Coverage,
    finished: Vec<Finished>,
    looked_at: Vec<usize>,
    pub estimator: Estimator,
    /// The longest of the streams' queues.
    pub queue: Queue,
    /// What has been used since the scheduler last took them.
    pub bills: Vec<Bill>,
    absent_ns: Ns,
    absent_ahead_ns: Ns,
    /// When the latest work that has ended probably did, and when it had all been submitted.
    pub ended_at: Ns,
    pub submitted_at: Ns,
    pub is_end_vague: bool,
    last_event_at: Ns,
    /// When our work last waited for a process that the table doesn't show to have work.
    pub outsider_seen_at: Ns,
}

impl Tracker {
    pub fn open(&mut self, context: ContextId, tally: Arc<Tally>, now: Ns) -> StreamId {
        let index = self.vacancies.pop().unwrap_or(self.streams.len());
        self.streams.resize_with(self.streams.len().max(index + 1), || None);
        self.streams[index] = Some(Stream::new(context, tally, now));
        StreamId(index)
    }

    /// The stream, which is polled from now on. `None` if its context has gone.
    pub fn stream(&mut self, id: StreamId) -> Option<&mut Stream> {
        let stream = self.streams.get_mut(id.0)?.as_mut()?;
        if !std::mem::replace(&mut stream.is_polled, true) {
            self.polled.push_back(id.0);
        }
        Some(stream)
    }

    pub fn close(&mut self, id: StreamId, now: Ns) {
        if let Some(stream) = self.stream(id) {
            stream.collect(now);
            stream.tally.close();
            (stream.tally, stream.is_closed) = (Arc::default(), true);
        }
    }

    /// Its streams and events have gone with it. What was in flight is billed as predicted.
    pub fn close_context(&mut self, context: ContextId, now: Ns) {
        self.clocks.retain(|clock| clock.context != context);
        self.probes.pending.take_if(|probe| probe.context == context);
        for (index, place) in self.streams.iter_mut().enumerate() {
            let Some(mut stream) = place.take_if(|it| it.context == context) else { continue };
            stream.collect(now);
            stream.tally.close();
            stream.sum_up(now, 0);
            let gpu_ns = stream.segments().map(|segment| segment.counts.predicted_ns).sum::<Ns>();
            let (gpu_ns, started_at) = (gpu_ns.min(now - stream.reached_at), stream.reached_at);
            let (whole_ns, submitted_at) = (gpu_ns, started_at);
            let (stream, stream_ns, launches) = (index, gpu_ns, 0);
            self.bills.push(Bill { gpu_ns, stream, stream_ns, whole_ns, launches, submitted_at, started_at });
            self.vacancies.push(index);
        }
        self.polled.retain(|&index| self.streams[index].is_some());
    }

    fn polled_streams(&mut self, most: usize, mut visit: impl FnMut(&mut Stream)) {
        for &index in self.polled.iter().take(most) {
            self.streams[index].iter_mut().for_each(&mut visit);
        }
    }

    /// Makes the next launch on every stream a checkpoint.
    pub fn close_tallies(&mut self) {
        self.polled_streams(usize::MAX, |stream| stream.tally.close());
    }

    /// Notes that whatever the tallies have counted was submitted by `now`.
    pub fn collect(&mut self, now: Ns) {
        self.polled_streams(TUNING.max_polled_streams, |stream| _ = stream.collect(now));
    }

    /// Bills what has run, and works out what is still in flight.
    pub fn poll(&mut self, driver: &mut impl Driver, survey: &Survey, now: Ns, occasion: Occasion) {
        let probe_at = self.read_probe(driver, now);
        let count = self.polled.len().min(TUNING.max_polled_streams);
        let mut looked_at = std::mem::take(&mut self.looked_at);
        looked_at.extend(self.polled.iter().take(count));
        self.polled.rotate_left(count);
        if let Occasion::Launch(StreamId(index), _) | Occasion::Held(StreamId(index)) = occasion
            && !looked_at.contains(&index)
        {
            looked_at.push(index);
        }
        for &index in &looked_at {
            self.read_events(driver, survey, now, index);
            self.read_tail(driver, now, index, occasion);
        }
        for finished in self.finished.iter().filter(|it| it.segment.counts.launches > 0) {
            self.probes.check(finished.end.0, probe_at);
        }
        if let Some(at) = probe_at {
            let absent_ns = self.probes.finish(at);
            self.absent_ns += absent_ns;
            if absent_ns > TUNING.preemption_ns && survey.others_busy_until < at - absent_ns {
                self.outsider_seen_at = at;
            }
        }
        self.bill(survey, now, &looked_at);
        self.sum_up(survey, now, &looked_at, occasion);
        looked_at.clear();
        self.looked_at = looked_at;
    }

    /// When an event happened.
    fn time_of(
        &mut self,
        driver: &mut impl Driver,
        context: ContextId,
        event: Event,
        bounds: std::ops::RangeInclusive<Ns>,
    ) -> Ns {
        let index = self.clocks.iter().position(|clock| clock.context == context);
        let index = index.unwrap_or_else(|| {
            self.clocks.push(GpuClock::new(context));
            self.clocks.len() - 1
        });
        let at = self.clocks[index].read(driver, event, bounds);
        self.last_event_at = self.last_event_at.max(at);
        at
    }

    fn read_probe(&mut self, driver: &mut impl Driver, now: Ns) -> Option<Ns> {
        let probe = self.probes.pending?;
        match driver.has_happened(probe.event) {
            Some(false) => None,
            Some(true) => Some(self.time_of(driver, probe.context, probe.event, probe.called_at..=now)),
            None => {
                driver.release(probe.context, probe.event);
                self.probes.pending = None;
                None
            }
        }
    }

    fn read_events(&mut self, driver: &mut impl Driver, survey: &Survey, now: Ns, index: usize) {
        while let Some(stream) = &mut self.streams[index]
            && let Some(&(segment, recorded)) = stream.marked.front()
        {
            let (context, start) = (stream.context, stream.reached_at);
            let earliest = recorded.called_at.max(stream.seen_busy_at);
            let end = match driver.has_happened(recorded.event) {
                Some(false) => return stream.seen_busy_at = now,
                Some(true) => {
                    let at = self.time_of(driver, context, recorded.event, earliest..=now);
                    (at, at)
                }
                None => {
                    driver.release(context, recorded.event);
                    (start, now)
                }
            };
            let could_run_at = start.max(recorded.returned_at);
            if segment.is_empty()
                && end.0 - could_run_at > TUNING.preemption_ns
                && survey.others_busy_until < could_run_at
            {
                self.outsider_seen_at = end.0;
            }
            let start = if segment.sample.is_some() { start } else { start.max(segment.began_at) };
            self.finished.push(Finished { stream: index, segment, start: start.min(end.1), end });
            let Some(stream) = &mut self.streams[index] else { return };
            stream.marked.pop_front();
            stream.reached_at = end.1;
        }
    }

    fn read_tail(&mut self, driver: &mut impl Driver, now: Ns, index: usize, occasion: Occasion) {
        let is_only = self.polled.len() == 1;
        let Some(stream) = &mut self.streams[index] else { return };
        if stream.is_being_marked {
            return;
        }
        let is_quiet = !stream.collect(now);
        let (segment, start) = (stream.tail, stream.reached_at.max(stream.tail.began_at));
        let is_asked = match occasion {
            Occasion::Launch(id, may_ask) => may_ask && id.0 == index,
            Occasion::Unblocked(_) => true,
            // A stream that is still being fed will soon have an event.
            Occasion::Timer | Occasion::Held(_) => is_quiet || now - start > TUNING.lease_ns,
        };
        if is_asked && !matches!(occasion, Occasion::Launch(..)) {
            // The host may be waiting. Its next launch will tell.
            stream.tally.close();
        }
        if !is_asked || !stream.marked.is_empty() || segment.is_empty() {
            return;
        }
        let predicted_end = (start + segment.counts.predicted_ns).max(segment.submitted_at);
        let answer = if stream.is_closed { None } else { driver.is_idle(StreamId(index)) };
        match answer {
            Some(false) => return stream.seen_busy_at = now,
            None if now < predicted_end + TUNING.backlog_ns => return,
            _ => {}
        }
        let busy_until = match occasion {
            Occasion::Unblocked(since) if is_only && since >= segment.submitted_at => {
                now - TUNING.event_ns
            }
            _ => stream.seen_busy_at,
        };
        self.finished.push(Finished { stream: index, segment, start, end: (busy_until, now) });
        (stream.tail, stream.reached_at) = (Segment::default(), now);
    }

    fn bill(&mut self, survey: &Survey, now: Ns, looked_at: &[usize]) {
        let Self { probes, coverage, bills, .. } = self;
        let mut books = Books { stream: 0, survey, probes, coverage, bills };
        for Finished { stream, segment, start, end } in self.finished.drain(..) {
            books.stream = stream;
            let Some(stream) = &mut self.streams[stream] else { continue };
            let mut meter: Meter = std::mem::take(&mut stream.meter);
            meter.count(&books, &segment, start, end.0);
            let gpu_ns = meter.finish(&mut books, &segment, start..end.1);
            if let Some(sample) = segment.sample {
                let estimate_ns = self.estimator.learn(sample.kernel, gpu_ns);
                if !sample.is_measured {
                    stream.reprice(sample.kernel, estimate_ns);
                }
            }
            if !segment.is_empty() {
                stream.forced_launches = 0;
                self.is_end_vague = end.1 == now && end.0 < end.1;
                self.ended_at = self.ended_at.max((start + gpu_ns).min(end.1).max(end.0));
                self.submitted_at = self.submitted_at.max(segment.submitted_at);
            }
        }
        let known_until = books.probes.known_until(now, survey.crowd);
        for &index in looked_at {
            let Some(stream) = &mut self.streams[index] else { continue };
            let Some(&segment) = stream.segments().next() else { continue };
            books.stream = index;
            let start = stream.reached_at.max(segment.began_at);
            stream.meter.count(&books, &segment, start, stream.seen_busy_at.min(known_until));
            stream.meter.bill_so_far(&mut books, &segment, start);
        }
    }

    fn sum_up(&mut self, survey: &Survey, now: Ns, looked_at: &[usize], occasion: Occasion) {
        let has_unseen = self.polled.len() > TUNING.max_polled_streams;
        let mut all = Queue { is_busy: has_unseen, ..Queue::default() };
        let has_outsiders = now - self.outsider_seen_at < TUNING.credit_ns;
        for &index in looked_at {
            let Some(stream) = &mut self.streams[index] else { continue };
            stream.sum_up(now, survey.crowd + i64::from(has_outsiders));
            let queue = stream.queue;
            all.is_running |= queue.is_running;
            all.is_busy |= queue.is_busy;
            all.has_transfers |= queue.has_transfers;
            if queue.began_at > 0 { all.began_at = if all.began_at == 0 { queue.began_at } else { all.began_at.min(queue.began_at) }; }
            all.submitted_at = all.submitted_at.max(queue.submitted_at);
            all.is_dense |= queue.is_dense;
            all.left_ns = all.left_ns.max(queue.left_ns);
            all.runnable_ns = all.runnable_ns.max(queue.runnable_ns);
            all.overdue_ns = all.overdue_ns.max(queue.overdue_ns);
            if queue.is_busy || occasion != Occasion::Timer {
                continue;
            }
            // Closed first, so that a launch is either collected here or comes to the scheduler.
            stream.tally.close();
            if stream.collect(now) {
                all.is_busy = true;
                continue;
            }
            stream.is_polled = false;
            if let Some(place) = self.polled.iter().rposition(|&other| other == index) {
                self.polled.remove(place);
            }
            if stream.is_closed {
                self.streams[index] = None;
                self.vacancies.push(index);
            }
        }
        self.queue = all;
    }

    pub fn has_streams_to_poll(&self) -> bool {
        !self.polled.is_empty() || self.probes.pending.is_some()
    }

    /// Keeps up the probes, if they are `wanted` and there is work that they would tell about.
    pub fn probe(&mut self, driver: &mut impl Driver, now: Ns, is_wanted: bool) {
        if !is_wanted {
            return self.probes.stop();
        }
        if self.probes.due_at().is_none_or(|due_at| now < due_at) {
            return;
        }
        // A probe with no work of ours on the GPU would cost the neighbours two switches.
        let mut streams = self.polled.iter().rev().filter_map(|&it| self.streams[it].as_ref());
        let running = streams.find(|stream| stream.queue.is_running && stream.seen_busy_at == now);
        if let Some((context, head_ns)) = running.map(|stream| (stream.context, stream.segments().next().map_or(0, |it| it.counts.predicted_ns)))
            && let Some(recorded) = driver.probe(context)
        {
            self.probes.start(context, recorded, self.last_event_at, head_ns);
        }
    }

    pub fn take_absent_ns(&mut self, now: Ns) -> Ns {
        let pending_ns = self.probes.pending.map_or(0, |probe| (now - probe.called_at - TUNING.probe_ns).max(0));
        std::mem::take(&mut self.absent_ns) + pending_ns - std::mem::replace(&mut self.absent_ahead_ns, pending_ns)
    }

    pub fn is_probed(&self, time: Ns) -> bool {
        self.probes.cover(time)
    }
}
