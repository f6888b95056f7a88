//! How long each kernel takes, learnt from timed launches.

use crate::{EstimateCache, Kernel, Ns, TUNING};
use std::collections::BTreeMap;
use std::sync::Arc;

#[derive(Clone, Copy, Default)]
struct Estimate {
    samples: u8,
    mean_ns: Ns,
    is_varied: bool,
}

impl Estimate {
    fn is_converged(self) -> bool {
        self.samples >= TUNING.samples_kept / if self.is_varied { 2 } else { 8 }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Prediction {
    pub ns: Ns,
    /// With none it is only a guess.
    pub samples: usize,
    /// There are enough of them that it need not be timed each time.
    pub is_converged: bool,
}

#[derive(Default)]
pub(crate) struct Estimator {
    estimates: BTreeMap<Kernel, Estimate>,
    pub cache: Arc<EstimateCache>,
}

impl Estimator {
    pub fn predict(&mut self, kernel: Kernel) -> Prediction {
        if self.estimates.len() >= TUNING.max_kernels {
            self.estimates.clear();
        }
        let estimate = *self.estimates.entry(kernel).or_default();
        self.publish(kernel, estimate);
        Prediction {
            // Guessing high keeps a queue of unknown kernels short.
            ns: if estimate.samples > 0 { estimate.mean_ns } else { TUNING.slice_ns },
            samples: estimate.samples.into(),
            is_converged: estimate.is_converged(),
        }
    }

    /// Returns the new estimate.
    pub fn learn(&mut self, kernel: Kernel, sample_ns: Ns) -> Ns {
        let estimate = self.estimates.entry(kernel).or_default();
        let error_ns = sample_ns - estimate.mean_ns;
        // The first launch also loads the kernel, so the second replaces it.
        estimate.is_varied |=
            estimate.samples > 1 && error_ns.abs() > estimate.mean_ns / 2 + TUNING.launch_ns;
        estimate.mean_ns += error_ns / Ns::from(estimate.samples.max(1));
        estimate.samples = (estimate.samples + 1).min(TUNING.samples_kept);
        let estimate = *estimate;
        self.publish(kernel, estimate);
        estimate.mean_ns
    }

    fn publish(&self, kernel: Kernel, estimate: Estimate) {
        if estimate.is_converged() {
            self.cache.set(kernel, estimate.mean_ns);
        }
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
}
