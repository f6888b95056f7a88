//! How long each kernel takes, learnt from timed launches.

use crate::{Kernel, Ns, Prices, TUNING, scale};
use std::collections::BTreeMap;
use std::sync::Arc;

#[derive(Clone, Copy, Default)]
struct Estimate {
    samples: i64,
    mean_ns: Ns,
    /// The latest sample was over twice the mean.
    was_long: bool,
    is_varied: bool,
}

impl Estimate {
    fn is_settled(&self) -> bool {
        self.samples >= if self.is_varied && !crate::off(40) { TUNING.samples_kept / 2 } else { 4 } || crate::off(32)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Prediction {
    pub ns: Ns,
    /// With none it is only a guess.
    pub samples: i64,
    pub is_settled: bool,
    /// The function has never been launched.
    pub is_new_function: bool,
}

#[derive(Default)]
pub(crate) struct Estimator {
    estimates: BTreeMap<Kernel, Estimate>,
    pub prices: Arc<Prices>,
}

impl Estimator {
    pub fn predict(&mut self, kernel: Kernel) -> Prediction {
        let known = self.estimates.get(&kernel).copied();
        if let Some(estimate @ Estimate { samples: samples @ 1.., mean_ns, .. }) = known {
            if estimate.is_settled() { self.prices.set(kernel, mean_ns); }
            return Prediction { ns: mean_ns, samples, is_settled: estimate.is_settled(), is_new_function: false };
        }
        let sizes = Kernel::new(kernel.function, 0)..=Kernel::new(kernel.function, u32::MAX);
        let is_new_function = self.estimates.range(sizes.clone()).next().is_none();
        // A size that is new takes after the largest that is known. Guessing high keeps a queue
        // of unknown kernels short.
        let largest = self.estimates.range(sizes).rfind(|(_, estimate)| estimate.samples > 0 && !crate::off(1));
        let ns = largest.map_or(TUNING.slice_ns, |(other, estimate)| {
            scale(estimate.mean_ns, (kernel.blocks() / other.blocks().max(1.0)).max(1.0))
        });
        if self.estimates.len() >= TUNING.max_kernels {
            self.estimates.clear();
        }
        self.estimates.entry(kernel).or_default();
        Prediction { ns: ns.min(TUNING.max_depth_ns), samples: 0, is_settled: false, is_new_function }
    }

    /// Returns the new estimate.
    pub fn learn(&mut self, kernel: Kernel, sample_ns: Ns) -> Ns {
        let estimate = self.estimates.entry(kernel).or_default();
        // One long sample is the tail of a distribution. Two running mean that the kernel has grown.
        let is_long = sample_ns > 2 * estimate.mean_ns && estimate.samples > 0;
        if std::mem::replace(&mut estimate.was_long, is_long) && is_long && !crate::off(25) {
            estimate.samples = estimate.samples.min(2);
        }
        estimate.is_varied |= estimate.samples > 1 && (sample_ns - estimate.mean_ns).abs() > estimate.mean_ns / 2 + TUNING.launch_ns;
        // The first launch also loads the kernel, so the second replaces it.
        estimate.mean_ns +=
            (sample_ns - estimate.mean_ns) / estimate.samples.clamp(1, TUNING.samples_kept);
        estimate.samples += 1;
        if estimate.is_settled() { self.prices.set(kernel, estimate.mean_ns); }
        estimate.mean_ns
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_loading_launch_is_forgotten() {
        let (mut estimator, kernel) = (Estimator::default(), Kernel::new(64, 1));
        assert_eq!([9000, 20, 40].map(|ns| estimator.learn(kernel, ns)), [9000, 20, 30]);
    }

    #[test]
    fn a_function_is_new_once_whatever_its_shapes() {
        let mut estimator = Estimator::default();
        let kernels = [(64, 1), (64, 1), (64, 5000), (128, 1)];
        let are_new =
            kernels.map(|(function, blocks)| estimator.predict(Kernel::new(function, blocks)));
        assert_eq!(are_new.map(|it| it.is_new_function), [true, false, false, true]);
    }
}
