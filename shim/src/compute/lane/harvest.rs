//! Turning marks that have happened into bills and estimates.

use super::{Lane, Mark, Reached};
use crate::Status;
use crate::compute::meter::Books;
use gpufrac_policy::compute::{Exposure, MICROSECOND, MILLISECOND, Span};

/// What a timed event takes in its stream: 2 µs on an H100, and about that wherever reported.
const EVENT_NS: u64 = 2 * MICROSECOND;
/// A kernel's launch call takes less than this, unless the thread has just woken.
const USUAL_CALL_NS: u64 = 8 * MICROSECOND;
/// A sample that took longer than this to submit was held up: by loading code, or by the OS.
const SLOW_SUBMISSION_NS: u64 = 50 * MICROSECOND;
/// A sample shorter than this can't hold a neighbour's time slice.
const SHORTEST_SLICE_NS: u64 = MILLISECOND;

impl Lane {
    /// Bills every mark that has happened. After an error nothing more is known of the stream.
    pub fn harvest(&mut self, books: &mut Books, now: u64) -> Status {
        while let Some(mark) = self.marks.front() {
            if !mark.event.has_happened()? {
                self.sighting.pending_at = now;
                break;
            }
            let mut at = mark.recorded_at.max(self.sighting.pending_at);
            if let Some(before) = self.reached {
                let length_ns = mark.event.nanos_since(before.event)?;
                at = at.max(before.at + length_ns).min(now);
                if mark.work.launches > 0 {
                    bill(
                        mark,
                        at,
                        length_ns,
                        books.scheduler.exposure(before.recorded_at),
                        books,
                        now,
                    );
                }
                self.spare_events.push(before.event);
            } else {
                books.bill(now, mark.work.cost, mark.work.cost.likely_ns);
            }
            self.reached = Some(Reached { event: mark.event, recorded_at: mark.recorded_at, at });
            self.forced_launches = 0;
            self.marks.pop_front();
        }
        Ok(())
    }
}

fn bill(mark: &Mark, end: u64, length_ns: u64, exposure: Exposure, books: &mut Books, now: u64) {
    let mut exposure = if books.has_outsiders { exposure.beside_outsiders() } else { exposure };
    let mut span = Span {
        length_ns: length_ns.saturating_sub(EVENT_NS),
        predicted_ns: mark.work.cost.likely_ns,
        submitting_ns: mark.submitting_ns,
        blocked_ns: mark.seen_busy_ns,
    };
    if let Some(sample) = mark.sample {
        if mark.submitting_ns > 0 {
            // The idle stream waited through the call. A long call may be a graph's, which starts to run
            // before it returns, so no more than a small part of the sample is taken off.
            let waited_ns = sample.call_ns.clamp(EVENT_NS, USUAL_CALL_NS.max(length_ns / 16));
            span.length_ns = length_ns.saturating_sub(waited_ns);
        }
        let is_ceiling = mark.submitting_ns > SLOW_SUBMISSION_NS.max(length_ns / 4);
        let cost = books.estimates.learn(
            books.prices,
            sample.kernel,
            span.length_ns,
            is_ceiling,
            exposure,
        );
        span.predicted_ns = cost.likely_ns;
        if !is_ceiling {
            span.submitting_ns = 0;
            if span.length_ns < SHORTEST_SLICE_NS {
                exposure = Exposure::ALONE;
            }
        }
    } else if mark.is_interrupted {
        exposure = Exposure::UNKNOWN;
    }
    let mut billed_ns = span.bill_ns(exposure);
    // Where in a sparse span its kernels ran isn't known, so only full ones can be seen to overlap.
    if billed_ns > length_ns / 2 || mark.sample.is_some() {
        let new_ns = books.coverage.add(end.saturating_sub(length_ns)..end);
        billed_ns = gpufrac_policy::Share::ratio(new_ns, length_ns).of(billed_ns);
    }
    books.bill(now, mark.work.cost, billed_ns);
}
