//! How long a kernel takes, learnt from samples.

use super::{Exposure, MICROSECOND, MILLISECOND};

/// What some launches are expected to take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    pub likely_ns: u64,
    /// They have lately never taken less.
    pub least_ns: u64,
}

impl std::ops::Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            likely_ns: self.likely_ns + other.likely_ns,
            least_ns: self.least_ns + other.least_ns,
        }
    }
}

/// A kernel shorter than this can run between two preemptions.
const TIME_SLICE_NS: u64 = 2 * MILLISECOND;
/// Samples of one kernel differ by this much with how its events were queued.
const JITTER_NS: u64 = 4 * MICROSECOND;
/// The mean follows about this many of the latest samples.
const MEMORY: u64 = 8;

#[derive(Clone, Copy, Debug, Default)]
pub struct Estimate {
    samples: u64,
    mean_ns: u64,
    least_ns: u64,
    /// The part of recent samples that were close to the least.
    steadiness: f32,
    is_shared: bool,
}

impl Estimate {
    /// `None` until it has been measured.
    pub fn cost(&self) -> Option<Cost> {
        // Beside other processes, a steady kernel's long samples are their time slices.
        let likely_ns =
            if self.is_shared && self.steadiness > 0.25 { self.least_ns } else { self.mean_ns };
        (self.samples > 0).then_some(Cost { likely_ns, least_ns: self.least_ns.min(likely_ns) })
    }

    /// Whether it has been measured since the launch that loaded it.
    pub fn is_settled(&self) -> bool {
        self.samples >= 2
    }

    /// A `ceiling` only says that the kernel took no longer than that.
    pub fn learn(&mut self, sample_ns: u64, is_ceiling: bool, exposure: Exposure) {
        if is_ceiling && self.is_settled() && sample_ns >= self.mean_ns {
            return;
        }
        let is_close = sample_ns <= self.least_ns + self.least_ns / 8 + JITTER_NS;
        let own_ns =
            if sample_ns < TIME_SLICE_NS { sample_ns } else { exposure.own_part(sample_ns) };
        self.samples += 1;
        let was_shared = std::mem::replace(&mut self.is_shared, exposure != Exposure::ALONE);
        // The first launch also loads the kernel, so the second replaces it.
        if self.samples <= 2 {
            (self.mean_ns, self.least_ns, self.steadiness) = (own_ns, own_ns, 0.5);
            return;
        }
        // A clean sample that agrees with the least shows the mean to have been others' slices.
        let is_cleared = was_shared && !self.is_shared && is_close;
        let weight = if is_cleared { 1 } else { (self.samples - 1).min(MEMORY) };

        self.mean_ns = (self.mean_ns * (weight - 1) + own_ns) / weight;
        self.steadiness += (f32::from(u8::from(is_close)) - self.steadiness) / MEMORY as f32;
        let rise_ns = self.least_ns / if self.steadiness < 0.1 { 4 } else { 64 };
        self.least_ns = own_ns.min(self.least_ns + rise_ns + 100);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(samples: impl IntoIterator<Item = u64>, exposure: Exposure) -> Cost {
        let mut estimate = Estimate::default();
        samples
            .into_iter()
            .for_each(|micros| estimate.learn(micros * MICROSECOND, false, exposure));
        estimate.cost().unwrap()
    }

    #[test]
    fn the_loading_launch_is_forgotten() {
        assert_eq!(after([9000, 20], Exposure::ALONE).likely_ns, 20_000);
    }

    #[test]
    fn neighbours_slices_are_not_learnt() {
        let preempted = [500, 500, 2900, 500, 2900, 500].repeat(10);
        assert_eq!(after(preempted.clone(), Exposure::UNKNOWN).likely_ns, 500_000);
        assert!(after(preempted, Exposure::ALONE).likely_ns > 1_100_000);
    }

    #[test]
    fn a_kernel_that_grows_is_followed_even_beside_neighbours() {
        let cost =
            after([[10; 20], [1000; 20], [1000; 20], [1000; 20]].concat(), Exposure::UNKNOWN);
        assert!(cost.likely_ns > 990_000 && cost.least_ns > 990_000, "{cost:?}");
    }

    #[test]
    fn a_ceiling_can_only_lower_the_estimate() {
        let mut estimate = Estimate::default();
        for (sample_ns, is_ceiling) in [(100, false), (100, false), (9000, true), (50, true)] {
            estimate.learn(sample_ns, is_ceiling, Exposure::ALONE);
        }
        assert_eq!(estimate.cost(), Some(Cost { likely_ns: 75, least_ns: 50 }));
    }
}
