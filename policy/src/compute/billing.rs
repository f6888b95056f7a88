//! From the time between two events to the time that a process computed.
//!
//! A span also holds gaps, when the queue ran dry, and other processes' slices. So it only bounds
//! the bill from both sides, and the prediction decides between the bounds. A program that changes
//! its kernels' length moves the lower bound, and gains nothing.

use crate::Share;
use std::ops::Range;

/// How much of a span may have been other processes' time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exposure {
    /// The part that is probably our own.
    likely: Share,
    /// The part that surely is.
    least: Share,
}

impl Exposure {
    pub const ALONE: Self = Self { likely: Share::WHOLE, least: Share::WHOLE };
    /// Outside the turn, a span may be nearly all waiting.
    pub const UNKNOWN: Self = Self { likely: Share::WHOLE, least: Share::NONE };

    /// Others are known to take all but `own` of the GPU, and switching to them costs some more.
    pub(super) fn sharing(own: Share) -> Self {
        Self { likely: own, least: Share::from_billionths(own.billionths() / 4 * 3) }
    }

    /// As [`Self::UNKNOWN`], but the driver probably gave us `own` of its slices.
    pub(super) fn contending(own: Share) -> Self {
        Self { likely: own, ..Self::UNKNOWN }
    }

    /// A process outside the table may be idle, or may take every other slice.
    #[must_use]
    pub fn beside_outsiders(self) -> Self {
        Self { least: Share::from_billionths(self.least.billionths() / 5 * 2), ..self }
    }

    pub(super) fn own_part(self, span_ns: u64) -> u64 {
        self.likely.of(span_ns)
    }
}

/// Some launches on one stream, between two events.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub length_ns: u64,
    pub predicted_ns: u64,
    /// How long the program was still submitting after the first event may have run.
    pub submitting_ns: u64,
    /// The part of that which it spent blocked on the GPU.
    pub blocked_ns: u64,
}

impl Span {
    /// Whether the queue never ran dry: submitting was faster than running, as predicted.
    pub fn is_dense(&self) -> bool {
        self.submitting_ns == 0
            || (self.submitting_ns <= self.length_ns / 5 * 4
                && self.predicted_ns >= self.length_ns / 10 * 7)
    }

    pub fn bill_ns(&self, exposure: Exposure) -> u64 {
        let gaps_ns =
            if self.is_dense() { 0 } else { self.submitting_ns.saturating_sub(self.blocked_ns) };
        let least_ns = exposure.least.of(self.length_ns.saturating_sub(gaps_ns));
        self.predicted_ns.clamp(least_ns, self.length_ns)
    }
}

/// The recent times at which a process was already billed, so that streams that overlap count once.
#[derive(Debug, Default)]
pub struct Coverage(Vec<Range<u64>>);

impl Coverage {
    /// Streams report a little out of order, never by this many separate stretches.
    const REMEMBERED: usize = 32;

    /// Covers `stretch`, and returns how much of it was new.
    pub fn add(&mut self, stretch: Range<u64>) -> u64 {
        let (mut merged, mut new_ns) = (stretch.clone(), stretch.end.saturating_sub(stretch.start));
        self.0.retain(|old| {
            let touches = old.start <= stretch.end && stretch.start <= old.end;
            if touches {
                new_ns = new_ns.saturating_sub(
                    old.end.min(stretch.end).saturating_sub(old.start.max(stretch.start)),
                );
                merged = merged.start.min(old.start)..merged.end.max(old.end);
            }
            !touches
        });
        if self.0.len() == Self::REMEMBERED {
            self.0.remove(0);
        }
        self.0.push(merged);
        new_ns
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn span(predicted_ns: u64, submitting_ns: u64, blocked_ns: u64) -> Span {
        Span { length_ns: 1000, predicted_ns, submitting_ns, blocked_ns }
    }

    #[test]
    fn a_full_queue_is_billed_its_length_whatever_was_predicted() {
        for span in [span(10, 0, 0), span(5000, 0, 0), span(900, 200, 0)] {
            assert_eq!(span.bill_ns(Exposure::ALONE), 1000, "{span:?}");
        }
    }

    #[test]
    fn gaps_between_launches_are_not_billed() {
        assert_eq!(span(300, 990, 0).bill_ns(Exposure::ALONE), 300);
    }

    #[test]
    fn a_kernel_that_grew_is_billed_with_or_without_a_synchronise() {
        assert_eq!(span(10, 50, 0).bill_ns(Exposure::ALONE), 950);
        assert_eq!(span(10, 1000, 950).bill_ns(Exposure::ALONE), 950);
    }

    #[test]
    fn time_spent_behind_neighbours_is_not_billed() {
        assert_eq!(span(300, 0, 0).bill_ns(Exposure::UNKNOWN), 300);
        assert_eq!(span(450, 0, 0).bill_ns(Exposure::ALONE.beside_outsiders()), 450);
    }

    #[test]
    fn overlapping_streams_count_once_in_any_order() {
        let mut coverage = Coverage::default();
        let new =
            [100..200, 300..400, 150..350, 0..500, 120..130].map(|stretch| coverage.add(stretch));
        assert_eq!(new, [100, 100, 100, 200, 0]);
    }
}
