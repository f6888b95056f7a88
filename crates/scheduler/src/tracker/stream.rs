//! One stream's queue, as far as we can see it: our events, and the launches between them.

use super::billing::Meter;
use super::{ContextId, Recorded};
use crate::tally::{Counts, Reading};
use crate::{Kernel, Ns, TUNING, Tally};
use std::collections::VecDeque;
use std::sync::Arc;

/// A launch that is timed by itself.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sample {
    pub kernel: Kernel,
    pub is_measured: bool,
    /// When the driver was called, and when it returned.
    pub call: (Ns, Ns),
}

/// The work between two events, or since the last.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Segment {
    pub counts: Counts,
    /// None of it was submitted before the first time, and all of it by the second.
    pub began_at: Ns,
    pub submitted_at: Ns,
    pub sample: Option<Sample>,
    /// It holds a long copy, or a wait for something else that is not our own kernel.
    pub has_dependency: bool,
}

impl Segment {
    pub fn is_empty(&self) -> bool {
        self.counts == Counts::default()
    }
}

/// What a stream, or a whole process, has in flight.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Queue {
    /// Kernels are executing, or would be but for other processes.
    pub is_running: bool,
    /// Anything is unfinished.
    pub is_busy: bool,
    /// It is mostly kernels, rather than copies.
    pub is_dense: bool,
    pub has_transfers: bool,
    pub began_at: Ns,
    pub submitted_at: Ns,
    /// The predicted length of the kernels, and of those before the next dependency.
    pub left_ns: Ns,
    pub runnable_ns: Ns,
    /// How much longer the oldest work has taken than any sharing of the GPU explains.
    pub overdue_ns: Ns,
}

pub(crate) struct Stream {
    pub tally: Arc<Tally>,
    pub(super) context: ContextId,
    reading: Reading,
    read_at: Ns,
    /// Each segment with the event that ends it, oldest first.
    pub(super) marked: VecDeque<(Segment, Recorded)>,
    pub(super) tail: Segment,
    /// When the work before the oldest segment ended, and when that segment was last seen unfinished.
    pub(super) reached_at: Ns,
    pub(super) seen_busy_at: Ns,
    pub(super) meter: Meter,
    pub(super) is_polled: bool,
    /// The program has destroyed it. Its events still happen, and are still billed.
    pub(super) is_closed: bool,
    pub queue: Queue,
    /// A thread is putting events in it, outside the scheduler's lock.
    pub is_being_marked: bool,
    /// Launches let through because the work ahead of them may be waiting for them.
    pub forced_launches: u32,
    /// Something else was submitted meanwhile, on one side of those events or the other.
    pub is_raced: bool,
    pub marking_since: Ns,
    pub following_ns: Ns,
    /// The driver would not record the last event that only marked the tail.
    pub is_unmarkable: bool,
}

impl Stream {
    pub(super) fn new(context: ContextId, tally: Arc<Tally>, now: Ns) -> Self {
        let mut reading = Reading::default();
        tally.close();
        tally.read(&mut reading);
        Self {
            tally,
            context,
            reading,
            read_at: now,
            marked: VecDeque::new(),
            tail: Segment::default(),
            reached_at: now,
            seen_busy_at: now,
            meter: Meter::default(),
            is_polled: false,
            is_closed: false,
            queue: Queue::default(),
            is_being_marked: false,
            forced_launches: 0,
            is_raced: false,
            marking_since: now,
            following_ns: 0,
            is_unmarkable: false,
        }
    }

    /// Takes over what the tally has counted. Returns whether there was anything.
    pub fn collect(&mut self, now: Ns) -> bool {
        let counts = self.tally.read(&mut self.reading);
        let is_news = counts != Counts::default();
        if is_news {
            self.extend(counts, now);
        }
        self.read_at = now;
        is_news
    }

    pub fn extend(&mut self, counts: Counts, now: Ns) {
        self.is_raced |= self.is_being_marked;
        let tail = &mut self.tail;
        if tail.is_empty() {
            tail.began_at = self.read_at;
        }
        tail.submitted_at = now;
        tail.counts.launches += counts.launches;
        tail.counts.predicted_ns += counts.predicted_ns;
        tail.counts.transfer_ns += counts.transfer_ns;
    }

    /// Adds a copy or a wait that the tally did not count.
    pub fn add_transfer(&mut self, ns: Ns, is_dependency: bool, now: Ns) {
        self.extend(Counts { transfer_ns: ns.max(1), ..Counts::default() }, now);
        self.tail.has_dependency |= is_dependency;
    }

    /// Ends the tail with an event.
    pub fn mark(&mut self, event: Recorded) {
        let mut segment = std::mem::take(&mut self.tail);
        if segment.is_empty() {
            segment.began_at = event.called_at;
        }
        segment.submitted_at = event.returned_at;
        self.marked.push_back((segment, event));
    }

    /// Adds the launch that was to be timed. It is a sample only if it is alone between its events.
    pub fn add_launch(&mut self, counts: Counts, call: (Ns, Ns), sample: Option<Sample>) {
        self.read_at = call.0;
        self.tail.sample = sample.filter(|_| self.tail.is_empty() && !self.is_raced);
        self.extend(counts, call.1);
    }

    pub fn can_mark(&self) -> bool {
        self.marked.len() < TUNING.max_events && !self.is_being_marked
    }

    pub fn unmarked(&self) -> &Segment {
        &self.tail
    }

    /// Whether the newest event will happen just before a launch that is added now starts.
    pub fn ends_with_event(&self) -> bool {
        !self.marked.is_empty() && self.tail.is_empty() && self.queue.left_ns > TUNING.switch_ns
    }

    pub fn segments(&self) -> impl Iterator<Item = &Segment> {
        let tail = Some(&self.tail).filter(|tail| !tail.is_empty());
        self.marked.iter().map(|(segment, _)| segment).chain(tail)
    }

    /// `kernel` is now expected to take `ns`.
    pub(super) fn reprice(&mut self, kernel: Kernel, ns: Ns) {
        for (segment, _) in &mut self.marked {
            if let Some(sample) = segment.sample.as_mut().filter(|it| it.kernel == kernel) {
                (segment.counts.predicted_ns, sample.is_measured) = (ns, true);
            }
        }
    }

    /// Works out [`Self::queue`], while `crowd` other contexts have work.
    pub(super) fn sum_up(&mut self, now: Ns, crowd: i64) {
        let mut queue = Queue { is_running: self.is_being_marked, ..Queue::default() };
        let (mut is_runnable, mut excess_ns) = (true, 0);
        for (index, segment) in self.segments().enumerate() {
            let mut left_ns = segment.counts.predicted_ns;
            queue.submitted_at = segment.submitted_at;
            if index == 0 {
                queue.began_at = segment.began_at;
                let started_at = self.reached_at.max(segment.began_at);
                let expected_ns = (2 + crowd) * left_ns + TUNING.slice_wait_ns(crowd);
                let since = started_at.max(segment.submitted_at);
                queue.overdue_ns = (self.seen_busy_at - since - expected_ns).max(0);
                left_ns = (left_ns - (now - started_at)).max(0);
            }
            excess_ns += segment.counts.predicted_ns - 6 * segment.counts.transfer_ns;
            queue.is_busy = true;
            queue.has_transfers |= segment.counts.transfer_ns >= TUNING.event_ns / 8;
            queue.is_running |= is_runnable && segment.counts.launches > 0;
            is_runnable &= !segment.has_dependency;
            queue.left_ns += left_ns;
            queue.runnable_ns += if is_runnable { left_ns } else { 0 };
        }
        queue.is_busy |= queue.is_running;
        queue.is_dense = queue.is_busy && excess_ns > -TUNING.preemption_ns;
        self.queue = queue;
    }
}
