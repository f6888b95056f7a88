//! One look at the streams: what has ended, what it cost, and what is left.

use super::billing::Billing;
use super::stream::Segment;
use super::{ContextId, Driver, Queue, StreamId, TimingEvent, WorkTracker};
use crate::contention::Contention;
use crate::{Ns, TUNING};
use std::ops::RangeInclusive;

/// Why the tracker is looking.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Trigger {
    /// A launch has arrived. It may be worth asking whether its stream is idle.
    Launch {
        stream: StreamId,
        may_ask: bool,
    },
    /// That launch is still waiting.
    Held(StreamId),
    /// The host has come back from a wait that began at that time.
    Unblocked(Ns),
    Timer,
}

/// A segment that has been seen to end.
pub(super) struct Finished {
    stream: usize,
    segment: Segment,
    start: Ns,
    /// It was running until the first time, and had ended by the second.
    end: (Ns, Ns),
}

impl WorkTracker {
    /// Bills what has run, and works out what is still in flight.
    pub fn poll(
        &mut self,
        driver: &mut impl Driver,
        contention: &Contention,
        now: Ns,
        trigger: Trigger,
    ) {
        if now - std::mem::replace(&mut self.polled_at, now) > 2 * TUNING.lease_ns {
            self.doubt_tails(now);
        }
        let probe_at = self.read_probe(driver, now);
        let count = match (self.polled.len(), trigger) {
            (count, _) if count <= TUNING.max_polled_streams => count,
            (_, Trigger::Launch { .. }) => 0,
            _ => TUNING.max_polled_streams,
        };
        let mut looked_at = std::mem::take(&mut self.looked_at);
        looked_at.extend(self.polled.iter().take(count));
        self.polled.rotate_left(count);
        if let Trigger::Launch { stream: StreamId(index), .. } | Trigger::Held(StreamId(index)) =
            trigger
            && !looked_at.contains(&index)
        {
            looked_at.push(index);
        }
        for &index in &looked_at {
            self.read_events(driver, contention, now, index);
            self.read_tail(driver, now, index, trigger);
        }
        for finished in self.finished.iter().filter(|it| it.segment.counts.launches > 0) {
            self.probes.check(finished.end.0, probe_at);
        }
        if let Some(at) = probe_at {
            let absent_ns = self.probes.finish(at);
            if absent_ns > TUNING.preemption_ns && contention.others_busy_until < at - absent_ns {
                self.unmanaged_until = at + TUNING.credit_ns;
            }
        }
        self.bill(contention, now, &looked_at);
        self.sum_up(contention, now, &looked_at, trigger);
        looked_at.clear();
        self.looked_at = looked_at;
    }

    /// For a process that has been stopped. A launch is counted before it is made, so one may have
    /// reached the driver only now, and a busy stream doesn't show that it was busy all along.
    fn doubt_tails(&mut self, now: Ns) {
        for stream in self.streams.iter_mut().flatten().filter(|it| !it.tail.is_empty()) {
            stream.tail.submitted_at = now;
        }
    }

    /// When an event happened.
    fn time_of(
        &mut self,
        driver: &mut impl Driver,
        context: ContextId,
        event: TimingEvent,
        bounds: RangeInclusive<Ns>,
    ) -> Ns {
        let at = self.clocks.entry(context).or_default().read(driver, context, event, bounds);
        self.last_event_at = self.last_event_at.max(at);
        at
    }

    fn read_probe(&mut self, driver: &mut impl Driver, now: Ns) -> Option<Ns> {
        let probe = self.probes.pending?;
        match driver.has_happened(probe.context, probe.event) {
            Some(false) => None,
            Some(true) => {
                Some(self.time_of(driver, probe.context, probe.event, probe.called_at..=now))
            }
            None => {
                driver.release(probe.context, probe.event);
                self.probes.pending = None;
                None
            }
        }
    }

    fn read_events(
        &mut self,
        driver: &mut impl Driver,
        contention: &Contention,
        now: Ns,
        index: usize,
    ) {
        while let Some(stream) = &mut self.streams[index]
            && let Some(&(segment, recorded)) = stream.recorded.front()
        {
            let (context, start) = (stream.context, stream.reached_at);
            let earliest = recorded.called_at.max(stream.seen_busy_at);
            let end = match driver.has_happened(context, recorded.event) {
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
            // An event with nothing before it is late only if somebody else has the GPU.
            let could_run_at = start.max(recorded.returned_at);
            if segment.is_empty()
                && end.0 - could_run_at > TUNING.preemption_ns
                && contention.others_busy_until < could_run_at
            {
                self.unmanaged_until = end.0 + TUNING.credit_ns;
            }
            let start = if segment.sample.is_some() { start } else { start.max(segment.began_at) };
            self.finished.push(Finished { stream: index, segment, start: start.min(end.1), end });
            let Some(stream) = &mut self.streams[index] else { return };
            stream.recorded.pop_front();
            stream.reached_at = end.1;
        }
    }

    fn read_tail(&mut self, driver: &mut impl Driver, now: Ns, index: usize, trigger: Trigger) {
        let is_only = self.polled.len() == 1;
        let Some(stream) = &mut self.streams[index] else { return };
        if stream.recording_since.is_some() {
            return;
        }
        stream.is_quiet = !stream.collect(now);
        let (segment, start) = (stream.tail, stream.reached_at.max(stream.tail.began_at));
        let is_asked = match trigger {
            Trigger::Launch { stream, may_ask } => may_ask && stream.0 == index,
            Trigger::Unblocked(_) => true,
            // A stream that is still being fed will soon have an event.
            Trigger::Timer | Trigger::Held(_) => stream.is_quiet || now - start > TUNING.lease_ns,
        };
        let is_launching = matches!(trigger, Trigger::Launch { .. });
        if (stream.is_quiet && !is_launching) || matches!(trigger, Trigger::Unblocked(_)) {
            // The host may be waiting. Its next launch will tell.
            stream.counters.close();
        }
        if !is_asked || !stream.recorded.is_empty() || segment.is_empty() {
            return;
        }
        let predicted_end = (start + segment.counts.predicted_ns).max(segment.submitted_at);
        let answer = if stream.is_closed { None } else { driver.is_idle(StreamId(index)) };
        match answer {
            Some(false) => return stream.seen_busy_at = now,
            None if now < predicted_end + TUNING.backlog_ns => return,
            _ => {}
        }
        let busy_until = match trigger {
            Trigger::Unblocked(since) if is_only && since >= segment.submitted_at => {
                now - TUNING.event_ns
            }
            _ => stream.seen_busy_at,
        };
        self.finished.push(Finished { stream: index, segment, start, end: (busy_until, now) });
        (stream.tail, stream.reached_at) = (Segment::default(), now);
    }

    fn bill(&mut self, contention: &Contention, now: Ns, looked_at: &[usize]) {
        let Self { probes, coverage, bills, .. } = self;
        let mut billing = Billing { stream: 0, contention, probes, coverage, bills };
        for Finished { stream, segment, start, end } in self.finished.drain(..) {
            billing.stream = stream;
            let Some(stream) = &mut self.streams[stream] else { continue };
            let mut meter = std::mem::take(&mut stream.meter);
            meter.count(&billing, &segment, start, end.0);
            let gpu_ns = meter.finish(&mut billing, &segment, start..end.1);
            if let Some(sample) = segment.sample {
                let estimate_ns = self.estimator.learn(sample.kernel, gpu_ns);
                if sample.is_guess {
                    stream.update_estimate(sample.kernel, estimate_ns);
                }
            }
            if !segment.is_empty() {
                stream.forced_launches = 0;
                self.ended_at = self.ended_at.max((start + gpu_ns).min(end.1).max(end.0));
                self.submitted_at = self.submitted_at.max(segment.submitted_at);
            }
        }
        let known_until = billing.probes.known_until(now, contention.crowd);
        for &index in looked_at {
            let Some(stream) = &mut self.streams[index] else { continue };
            let Some(&segment) = stream.segments().next() else { continue };
            billing.stream = index;
            let start = stream.reached_at.max(segment.began_at);
            stream.meter.count(&billing, &segment, start, stream.seen_busy_at.min(known_until));
            stream.meter.bill_so_far(&mut billing, &segment, start);
        }
    }

    fn sum_up(&mut self, contention: &Contention, now: Ns, looked_at: &[usize], trigger: Trigger) {
        let has_unseen = self.polled.len() > TUNING.max_polled_streams;
        let mut all = Queue { is_busy: has_unseen, ..Queue::default() };
        let has_unmanaged = now < self.unmanaged_until;
        for &index in looked_at {
            let Some(stream) = &mut self.streams[index] else { continue };
            stream.sum_up(now, contention.crowd + i64::from(has_unmanaged));
            all.merge(stream.queue);
            let newest = stream.segments().last().filter(|segment| !segment.is_empty());
            self.submitted_at = self.submitted_at.max(newest.map_or(0, |it| it.submitted_at));
            if stream.queue.is_busy || !stream.is_quiet || trigger != Trigger::Timer {
                continue;
            }
            // Closed first, so that a launch is either collected here or comes to the scheduler.
            stream.counters.close();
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
        if all.has_transfers {
            self.transferred_at = now;
        }
        self.queue = all;
    }
}
