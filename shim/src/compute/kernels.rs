//! What each kernel is expected to take.

use gpufrac_policy::compute::{Cost, Estimate, Exposure, MICROSECOND};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A function with its launch dimensions, or a graph. Never zero.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Kernel(u64);

/// Spreads nearby values over the top bits.
#[inline(always)]
pub fn scatter(value: u64) -> u64 {
    value.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

impl Kernel {
    #[inline(always)]
    pub fn new<T>(handle: *mut T, [x, y, z]: [u32; 3], threads: u32) -> Self {
        let shape =
            u64::from(x) ^ u64::from(y) << 24 ^ u64::from(z) << 40 ^ u64::from(threads) << 52;
        Self(scatter(handle.addr() as u64 ^ scatter(shape).rotate_left(32)) | 1)
    }
}

const PRICE_BITS: u32 = 11;

/// The latest estimates, for launches to read without a lock. A torn read misprices one launch.
pub struct Prices(Box<[[Price; 2]; 1 << PRICE_BITS]>);

#[derive(Default)]
struct Price {
    kernel: AtomicU64,
    /// The likely cost above the least, each capped at 32 bits: longer kernels are checkpoints.
    cost: AtomicU64,
}

impl Default for Prices {
    fn default() -> Self {
        let pairs: Box<[_]> = (0..1 << PRICE_BITS).map(|_| <[Price; 2]>::default()).collect();
        Self(pairs.try_into().ok().expect("the length is the array's"))
    }
}

impl Prices {
    #[inline(always)]
    fn pair(&self, kernel: Kernel) -> &[Price; 2] {
        &self.0[(kernel.0 >> (u64::BITS - PRICE_BITS)) as usize]
    }

    #[inline(always)]
    pub fn get(&self, kernel: Kernel) -> Option<Cost> {
        let cost = match self.pair(kernel) {
            [price, _] | [_, price] if price.kernel.load(Relaxed) == kernel.0 => {
                price.cost.load(Relaxed)
            }
            _ => return None,
        };
        Some(Cost { likely_ns: cost >> 32, least_ns: cost & u64::from(u32::MAX) })
    }

    pub fn clear(&self) {
        self.0.as_flattened().iter().for_each(|price| price.kernel.store(0, Relaxed));
    }

    pub fn set(&self, kernel: Kernel, cost: Cost) {
        let [newer, older] = self.pair(kernel);
        let cap = |nanos: u64| nanos.min(u32::MAX.into());
        let price = if older.kernel.load(Relaxed) == kernel.0 { older } else { newer };
        if price.kernel.load(Relaxed) != kernel.0 {
            older.cost.store(newer.cost.load(Relaxed), Relaxed);
            older.kernel.store(newer.kernel.load(Relaxed), Relaxed);
        }
        price.cost.store(cap(cost.likely_ns) << 32 | cap(cost.least_ns), Relaxed);
        price.kernel.store(kernel.0, Relaxed);
    }
}

/// Past this many, estimates are dropped and learnt again.
const MOST_KERNELS: usize = 8192;
/// How many new kernels in a row are each timed. A program with ever-changing shapes runs out, and
/// is then only sampled like any other.
const MOST_CURIOSITY: u32 = 512;

pub struct Estimates {
    by_kernel: BTreeMap<Kernel, Estimate>,
    curiosity: u32,
    /// The mean of recent samples of any kernel.
    usual_ns: u64,
}

impl Default for Estimates {
    fn default() -> Self {
        Self { by_kernel: BTreeMap::new(), curiosity: MOST_CURIOSITY, usual_ns: 10 * MICROSECOND }
    }
}

impl Estimates {
    pub fn measured(&self, kernel: Kernel) -> Option<Cost> {
        self.by_kernel.get(&kernel)?.cost()
    }

    pub fn cost(&self, kernel: Kernel) -> Cost {
        self.measured(kernel).unwrap_or(Cost { likely_ns: self.usual_ns, least_ns: 0 })
    }

    /// Whether the next launch of `kernel` should be timed because too little is known of it.
    pub fn is_curious_about(&mut self, kernel: Kernel) -> bool {
        let is_new = !self.by_kernel.get(&kernel).is_some_and(Estimate::is_settled);
        let is_curious = is_new && self.curiosity > 0;
        self.curiosity -= u32::from(is_curious);
        is_curious
    }

    /// Returns the new cost.
    pub fn learn(
        &mut self,
        prices: &Prices,
        kernel: Kernel,
        sample_ns: u64,
        is_ceiling: bool,
        exposure: Exposure,
    ) -> Cost {
        if self.by_kernel.len() >= MOST_KERNELS {
            self.by_kernel.clear();
        }
        let estimate = self.by_kernel.entry(kernel).or_default();
        let was_settled = estimate.is_settled();
        estimate.learn(sample_ns, is_ceiling, exposure);
        let cost = estimate.cost().unwrap_or_default();
        if estimate.is_settled() {
            prices.set(kernel, cost);
        }
        if was_settled {
            self.curiosity = (self.curiosity + 1).min(MOST_CURIOSITY);
        }
        if !is_ceiling {
            self.usual_ns = (self.usual_ns * 15 + cost.likely_ns.min(100 * MICROSECOND)) / 16;
        }
        cost
    }
}
