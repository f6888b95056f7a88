//! The recent times at which a process was already billed, so that streams that overlap count once.

use crate::{Ns, TUNING};
use std::ops::Range;

#[derive(Default)]
pub(super) struct Coverage(Vec<Range<Ns>>);

impl Coverage {
    /// Covers `stretch`, and returns how much of it was new.
    pub fn add(&mut self, stretch: Range<Ns>) -> Ns {
        let (mut merged, mut new_ns) = (stretch.clone(), stretch.end - stretch.start);
        self.0.retain(|old| {
            let overlap_ns = old.end.min(stretch.end) - old.start.max(stretch.start);
            if overlap_ns >= 0 {
                new_ns -= overlap_ns;
                merged = merged.start.min(old.start)..merged.end.max(old.end);
            }
            // Streams report a little out of order, never by this much.
            overlap_ns < 0 && old.end + TUNING.backlog_ns > stretch.start
        });
        if self.0.len() == TUNING.max_events {
            self.0.remove(0);
        }
        self.0.push(merged);
        new_ns
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_streams_count_once_in_any_order() {
        let mut coverage = Coverage::default();
        let stretches = [100..200, 300..400, 150..350, 0..500, 120..130];
        assert_eq!(stretches.map(|stretch| coverage.add(stretch)), [100, 100, 100, 200, 0]);
    }
}
