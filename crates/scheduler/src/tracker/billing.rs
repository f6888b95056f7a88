//! From the time that a segment took to the time that its kernels ran.
//!
//! That time also holds gaps, when the queue ran dry, and copies, and other processes' slices. So
//! it bounds the bill from both sides, and the prediction only chooses between the bounds. Where
//! the queue never ran dry they meet, and a program that changes its kernels gains nothing.

use super::coverage::Coverage;
use super::probe::Probes;
use super::stream::Segment;
use crate::contention::Contention;
use crate::{Ns, TUNING, scale};
use std::ops::Range;

/// GPU time that has been used.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bill {
    pub gpu_ns: Ns,
    pub stream: usize,
    /// The time that it took of its stream, with its copies.
    pub stream_ns: Ns,
    /// What its segment has been billed in all.
    pub whole_ns: Ns,
    pub launches: i64,
    /// The earliest that the work can have been submitted, and have started.
    pub submitted_at: Ns,
    pub started_at: Ns,
}

impl Bill {
    /// For work of which no more is known than when it started and how long it ran.
    pub(super) fn plain(stream: usize, started_at: Ns, gpu_ns: Ns) -> Self {
        let (stream_ns, whole_ns, submitted_at) = (gpu_ns, gpu_ns, started_at);
        Self { gpu_ns, stream, stream_ns, whole_ns, launches: 0, submitted_at, started_at }
    }
}

/// What is known so far of a stream's oldest segment.
#[derive(Clone, Copy, Default)]
pub(super) struct SegmentMeter {
    /// For how long the queue is known not to have been dry, and until when that has been counted.
    busy_ns: Ns,
    counted_until: Ns,
    /// The part of that in which we had the GPU, and the part in which it is not known who did.
    own_ns: Ns,
    unattributed_ns: Ns,
    billed_ns: Ns,
    billed_until: Ns,
}

/// What billing needs to know of the whole process and its neighbours.
pub(super) struct Billing<'a> {
    /// The stream that is being billed.
    pub stream: usize,
    pub contention: &'a Contention,
    pub probes: &'a Probes,
    pub coverage: &'a mut Coverage,
    pub bills: &'a mut Vec<Bill>,
}

impl Billing<'_> {
    /// Our part of time in which others may have had the GPU. A slice is never cut short.
    fn sliced_ns(&self, ns: Ns) -> Ns {
        (ns / (1 + self.contention.saturating_crowd)).max(ns.min(TUNING.slice_ns)).max(0)
    }

    fn slice_wait_ns(&self) -> Ns {
        TUNING.slice_wait_ns(self.contention.crowd.max(1))
    }
}

impl SegmentMeter {
    /// The segment, which could start at `start`, was still unfinished at `time`.
    pub fn count(&mut self, billing: &Billing, segment: &Segment, start: Ns, time: Ns) {
        let from = self.counted_until.max(start).max(segment.submitted_at);
        if time <= from {
            return;
        }
        self.busy_ns += time - from;
        self.counted_until = time;
        if billing.contention.others_busy_until <= from || billing.probes.cover(from) {
            self.own_ns += time - from - billing.probes.absent_ns(from, time);
        } else {
            self.unattributed_ns += time - from;
        }
    }

    /// The least that its kernels can have run.
    fn min_ns(&self, billing: &Billing, segment: &Segment, is_dense: bool) -> Ns {
        if segment.has_dependency {
            return 0;
        }
        // Work that found the queue dry may have had to wait for the GPU first.
        let waited_ns = if is_dense { 0 } else { billing.slice_wait_ns() };
        // After each copy it may have had to again.
        let unattributed_ns =
            if segment.counts.transfer_ns > TUNING.event_ns { 0 } else { self.unattributed_ns };
        // Copies are predicted at the fastest that they go.
        self.own_ns + billing.sliced_ns(unattributed_ns - waited_ns)
            - 4 * segment.counts.transfer_ns
            - TUNING.event_ns
    }

    /// Bills an unfinished segment what it is sure to cost, so that a long kernel can't hide.
    pub fn bill_so_far(&mut self, billing: &mut Billing, segment: &Segment, start: Ns) {
        let min_ns = self.min_ns(billing, segment, false);
        if min_ns > self.billed_ns + TUNING.preemption_ns && segment.counts.launches > 0 {
            let start = start.max(segment.submitted_at.min(self.counted_until - self.busy_ns));
            self.bill(billing, segment, start..self.counted_until, min_ns, None);
        }
    }

    /// Bills a segment that ran within `span`, and returns how long its kernels took.
    pub fn finish(mut self, billing: &mut Billing, segment: &Segment, span: Range<Ns>) -> Ns {
        let Segment { counts, sample, .. } = *segment;
        let span_ns = span.end - span.start;
        if counts.launches == 0 {
            let waited_ns = TUNING.slice_wait_ns(billing.contention.crowd);
            let transfer_ns = (span_ns - waited_ns).max(counts.transfer_ns.min(span_ns));
            if counts.transfer_ns >= TUNING.preemption_ns {
                self.bill(billing, segment, span, 0, Some(transfer_ns));
            }
            return 0;
        }
        let mut unseen_ns = (span_ns - self.busy_ns).max(0);
        let is_dense = unseen_ns == 0;
        if let Some((called_at, returned_at)) = sample.map(|sample| sample.call)
            && unseen_ns <= 4 * TUNING.launch_ns
        {
            // An idle stream waited through the call, and otherwise ran the kernel.
            let call_ns = returned_at - called_at - TUNING.event_ns;
            self.own_ns += unseen_ns - call_ns.min(returned_at - span.start).max(0);
            unseen_ns = 0;
        }
        let max_ns =
            self.own_ns + billing.sliced_ns(self.unattributed_ns) + unseen_ns - TUNING.event_ns;
        let is_exact = is_dense || (sample.is_some() && unseen_ns == 0);
        let is_guess = sample.is_some_and(|sample| sample.is_guess);
        let expected_ns = if is_guess { max_ns - unseen_ns } else { counts.predicted_ns };
        let gpu_ns = expected_ns.min(max_ns).max(self.min_ns(billing, segment, is_exact));
        let transfer_ns = (self.own_ns - gpu_ns).clamp(counts.transfer_ns, 4 * counts.transfer_ns);
        self.bill(billing, segment, span, gpu_ns, Some(transfer_ns));
        gpu_ns.max(0)
    }

    /// Brings what has been billed up to `whole_ns`. The last bill also has the segment's transfers.
    fn bill(
        &mut self,
        billing: &mut Billing,
        segment: &Segment,
        span: Range<Ns>,
        whole_ns: Ns,
        transfer_ns: Option<Ns>,
    ) {
        let started_at = span.start.max(self.billed_until).min(span.end);
        let (mut gpu_ns, length_ns) = (whole_ns - self.billed_ns, span.end - started_at);
        let stream_ns = gpu_ns + transfer_ns.unwrap_or(0);
        let filled_ns = gpu_ns + billing.probes.absent_ns(started_at, span.end);
        // Where in a sparse span its kernels ran isn't known, so only full ones can overlap.
        if whole_ns > 0 && length_ns > 0 && (segment.sample.is_some() || 2 * filled_ns > length_ns)
        {
            let new_ns = billing.coverage.add(started_at..span.end);
            if new_ns < length_ns {
                // What is new is mostly the end of it.
                let own_ns = |ns| ns - billing.probes.absent_ns(span.end - ns, span.end);
                let part = own_ns(new_ns) as f64 / own_ns(length_ns).max(1) as f64;
                gpu_ns = scale(gpu_ns, part.clamp(-1.0, 2.0));
            }
        }
        (self.billed_ns, self.billed_until) = (whole_ns, span.end);
        billing.bills.push(Bill {
            gpu_ns,
            stream: billing.stream,
            stream_ns,
            whole_ns,
            launches: transfer_ns.map_or(0, |_| segment.counts.launches),
            submitted_at: segment.began_at,
            started_at,
        });
    }
}
