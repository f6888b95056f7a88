//! One stream's queue, as far as we can see it: our events, and the launches between them.

use super::billing::SegmentMeter;
use super::{ContextId, Recorded};
use crate::fast_path::{Counts, Reading};
use crate::{Kernel, Ns, StreamCounters, TUNING};
use std::collections::VecDeque;

/// A launch that is timed by itself.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sample {
    pub kernel: Kernel,
    /// Its kernel has never been timed.
    pub is_guess: bool,
    /// When the driver was called, and when it returned.
    pub call: (Ns, Ns),
}

/// The work between two events, or since the last.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Segment {
    pub counts: Counts,
    /// None of it was submitted before the first time, and all of it by the second.
    pub began_at: Ns,
    pub submitted_at: Ns,
    pub sample: Option<Sample>,
    /// It holds a long copy, or a wait for something that is not our own kernel.
    pub has_dependency: bool,
}

impl Segment {
    pub fn is_empty(&self) -> bool {
        self.counts == Counts::default()
    }
}

/// What a stream has in flight. For a whole process, each field is the maximum over its streams.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Queue {
    /// Anything is unfinished.
    pub is_busy: bool,
    /// Kernels are executing, or would be but for other processes.
    pub is_running: bool,
    pub has_transfers: bool,
    /// It is mostly kernels, rather than copies.
    pub is_dense: bool,
    /// The predicted length of the kernels, and of those before the next dependency.
    pub left_ns: Ns,
    pub runnable_ns: Ns,
    /// How much longer the oldest work has taken than any sharing of the GPU explains.
    pub overdue_ns: Ns,
    /// The earliest that the oldest work can have been submitted.
    pub began_at: Option<Ns>,
}

impl Queue {
    /// Whether its work is late enough to be waiting for somebody's launch.
    pub fn is_stuck(self) -> bool {
        self.overdue_ns > TUNING.slice_ns / 2
    }

    pub fn add_launch(&mut self, ns: Ns) {
        (self.is_busy, self.is_running) = (true, true);
        self.runnable_ns += ns;
    }

    pub(super) fn merge(&mut self, other: Self) {
        self.is_busy |= other.is_busy;
        self.is_running |= other.is_running;
        self.has_transfers |= other.has_transfers;
        self.is_dense |= other.is_dense;
        self.left_ns = self.left_ns.max(other.left_ns);
        self.runnable_ns = self.runnable_ns.max(other.runnable_ns);
        self.overdue_ns = self.overdue_ns.max(other.overdue_ns);
        self.began_at = self.began_at.into_iter().chain(other.began_at).min();
    }
}

pub(crate) struct StreamTracker {
    pub(super) counters: &'static StreamCounters,
    pub(super) context: ContextId,
    reading: Reading,
    read_at: Ns,
    /// Each segment with the event that ends it, oldest first.
    pub(super) recorded: VecDeque<(Segment, Recorded)>,
    pub(super) tail: Segment,
    /// When the work before the oldest segment ended, and when that segment was last seen unfinished.
    pub(super) reached_at: Ns,
    pub(super) seen_busy_at: Ns,
    pub(super) meter: SegmentMeter,
    pub(super) is_polled: bool,
    /// Nothing was submitted between the last two looks.
    pub(super) is_quiet: bool,
    /// The program has destroyed it. Its events still happen, and are still billed.
    pub(super) is_closed: bool,
    pub queue: Queue,
    /// Since when a thread has been putting events in it, outside the scheduler's lock.
    pub recording_since: Option<Ns>,
    /// Something else was submitted meanwhile, on one side of those events or the other.
    is_raced: bool,
    /// Launches let through because the work ahead of them may be waiting for them.
    pub forced_launches: u32,
}

impl StreamTracker {
    pub(super) fn new(context: ContextId, counters: &'static StreamCounters, now: Ns) -> Self {
        let mut reading = Reading::default();
        counters.close();
        counters.read(&mut reading);
        Self {
            counters,
            context,
            reading,
            read_at: now,
            recorded: VecDeque::new(),
            tail: Segment::default(),
            reached_at: now,
            seen_busy_at: now,
            meter: SegmentMeter::default(),
            is_polled: false,
            is_quiet: false,
            is_closed: false,
            queue: Queue::default(),
            recording_since: None,
            is_raced: false,
            forced_launches: 0,
        }
    }

    /// Takes over what the fast path has counted. Returns whether there was anything.
    pub fn collect(&mut self, now: Ns) -> bool {
        let counts = self.counters.read(&mut self.reading);
        let has_counts = counts != Counts::default();
        if has_counts {
            self.extend(counts, self.read_at, now);
        }
        self.read_at = now;
        has_counts
    }

    fn extend(&mut self, counts: Counts, began_at: Ns, submitted_at: Ns) {
        self.is_raced |= self.recording_since.is_some();
        let tail = &mut self.tail;
        if tail.is_empty() {
            tail.began_at = began_at;
        }
        tail.submitted_at = submitted_at;
        tail.counts.launches += counts.launches;
        tail.counts.predicted_ns += counts.predicted_ns;
        tail.counts.transfer_ns += counts.transfer_ns;
    }

    pub fn add_launch(&mut self, predicted_ns: Ns, now: Ns) {
        self.extend(Counts { launches: 1, predicted_ns, transfer_ns: 0 }, now, now);
    }

    /// A launch is a sample only if it is alone between its two events.
    pub fn add_sample(&mut self, predicted_ns: Ns, sample: Sample, is_between_events: bool) {
        let is_alone = is_between_events && self.tail.is_empty() && !self.is_raced;
        let (called_at, returned_at) = sample.call;
        self.extend(Counts { launches: 1, predicted_ns, transfer_ns: 0 }, called_at, returned_at);
        self.tail.sample = is_alone.then_some(sample);
    }

    pub fn add_transfer(&mut self, ns: Ns, now: Ns) {
        let transfer_ns = ns.clamp(1, TUNING.credit_ns);
        self.extend(Counts { transfer_ns, ..Counts::default() }, now, now);
        if ns >= TUNING.preemption_ns {
            self.tail.has_dependency = true;
            self.counters.close();
        }
    }

    /// Lets about `ns` of work take the fast path.
    pub fn open_fast_path(&self, ns: Ns) {
        self.counters.open(if self.recording_since.is_some() { 0 } else { ns });
    }

    /// Returns whether events may be recorded, until [`Self::end_recording`].
    pub fn begin_recording(&mut self, now: Ns) -> bool {
        let may_record = self.recorded.len() < TUNING.max_events && self.recording_since.is_none();
        if may_record {
            self.counters.close();
            (self.recording_since, self.is_raced) = (Some(now), false);
        }
        may_record
    }

    /// Ends the tail with an event.
    pub fn add_event(&mut self, event: Recorded) {
        let mut segment = std::mem::take(&mut self.tail);
        if segment.is_empty() {
            segment.began_at = event.called_at;
        }
        segment.submitted_at = event.returned_at;
        self.recorded.push_back((segment, event));
    }

    pub fn end_recording(&mut self, event: Option<Recorded>) {
        event.into_iter().for_each(|event| self.add_event(event));
        self.recording_since = None;
    }

    pub fn has_untimed_launches(&self) -> bool {
        self.tail.counts.launches > 0
    }

    /// Whether the tail should have its event: it holds a dependency, or `ns` of work and calls.
    pub fn ends_a_run(&self, ns: Ns) -> bool {
        let Counts { launches, predicted_ns, .. } = self.tail.counts;
        self.tail.has_dependency || predicted_ns + launches * TUNING.launch_ns >= ns
    }

    /// Whether the newest event will happen just before a launch that is added now starts.
    pub fn ends_with_event(&self) -> bool {
        !self.recorded.is_empty() && self.tail.is_empty() && self.queue.left_ns > TUNING.switch_ns
    }

    pub(super) fn segments(&self) -> impl Iterator<Item = &Segment> {
        let tail = Some(&self.tail).filter(|tail| !tail.is_empty());
        self.recorded.iter().map(|(segment, _)| segment).chain(tail)
    }

    /// The timed launches in flight, oldest first.
    pub fn samples(&self) -> impl Iterator<Item = Sample> {
        self.recorded.iter().filter_map(|(segment, _)| segment.sample)
    }

    /// `kernel` has been timed at last, at `ns`.
    pub(super) fn update_estimate(&mut self, kernel: Kernel, ns: Ns) {
        for (segment, _) in &mut self.recorded {
            if let Some(sample) = segment.sample.as_mut().filter(|it| it.kernel == kernel) {
                (segment.counts.predicted_ns, sample.is_guess) = (ns, false);
            }
        }
    }

    /// Works out [`Self::queue`], while `crowd` other contexts have work.
    pub(super) fn sum_up(&mut self, now: Ns, crowd: i64) {
        let is_recording = self.recording_since.is_some();
        let mut queue =
            Queue { is_busy: is_recording, is_running: is_recording, ..Queue::default() };
        let (mut is_runnable, mut kernels_ns, mut transfers_ns) = (true, 0, 0);
        for segment in self.segments() {
            let Counts { launches, predicted_ns, transfer_ns } = segment.counts;
            let mut left_ns = predicted_ns;
            if queue.began_at.is_none() {
                queue.began_at = Some(segment.began_at);
                let expected_ns = (2 + crowd) * predicted_ns + TUNING.slice_wait_ns(crowd);
                let late_since = self.reached_at.max(segment.submitted_at) + expected_ns;
                queue.overdue_ns = (self.seen_busy_at - late_since).max(0);
                left_ns = (left_ns - (now - self.reached_at.max(segment.began_at))).max(0);
            }
            queue.is_busy = true;
            queue.is_running |= is_runnable && launches > 0;
            // A wait for an event is counted as a nanosecond.
            queue.has_transfers |= transfer_ns >= TUNING.event_ns / 8;
            is_runnable &= !segment.has_dependency;
            queue.left_ns += left_ns;
            queue.runnable_ns += if is_runnable { left_ns } else { 0 };
            (kernels_ns, transfers_ns) = (kernels_ns + predicted_ns, transfers_ns + transfer_ns);
        }
        // Copies take about twice as long as predicted, so this is a quarter of the time.
        queue.is_dense = queue.is_busy && 6 * transfers_ns < kernels_ns + TUNING.preemption_ns;
        self.queue = queue;
    }
}
