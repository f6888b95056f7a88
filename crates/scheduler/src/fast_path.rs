//! The fast path of a launch: one look-up and one addition, with no lock or clock.

use crate::{Ns, TUNING};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Spreads nearby values over the top bits.
#[inline]
pub fn scatter(value: u64) -> u64 {
    value.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// A function or a graph, with the rough size of its grid. Sizes within a quarter of each other
/// count as one, so shapes that never repeat still come to a few kernels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Kernel {
    function: usize,
    size: u32,
}

impl Kernel {
    /// Leaves a float its exponent and two more bits.
    const SIZE_SHIFT: u32 = f32::MANTISSA_DIGITS - 3;

    #[inline]
    pub fn new(function: usize, blocks: u32) -> Self {
        Self { function, size: (blocks as f32).to_bits() >> Self::SIZE_SHIFT }
    }

    #[inline]
    fn hash(self) -> u64 {
        let mixed = scatter(self.function as u64 ^ u64::from(self.size) << 22);
        // Never the tag of an empty entry.
        mixed | 1 << u32::BITS
    }
}

const LOW_HALF: u64 = u32::MAX as u64;
const CACHE_BITS: u32 = 12;

/// The estimates of short kernels, for launches to read without a lock. Each entry has the top half
/// of a kernel's hash above its length.
pub struct EstimateCache([[AtomicU64; 2]; 1 << CACHE_BITS]);

impl Default for EstimateCache {
    fn default() -> Self {
        Self([const { [const { AtomicU64::new(0) }; 2] }; 1 << CACHE_BITS])
    }
}

impl EstimateCache {
    #[inline]
    fn set_of(&self, hash: u64) -> &[AtomicU64; 2] {
        &self.0[(hash >> (u64::BITS - CACHE_BITS)) as usize]
    }

    #[inline]
    fn get(&self, kernel: Kernel) -> Option<u64> {
        let hash = kernel.hash();
        let entries = self.set_of(hash).iter().map(|entry| entry.load(Relaxed));
        entries.map(|entry| entry ^ (hash & !LOW_HALF)).find(|&estimate| estimate <= LOW_HALF)
    }

    /// A long kernel is not cached, so that each of its launches is timed.
    pub(crate) fn set(&self, kernel: Kernel, ns: Ns) {
        let hash = kernel.hash();
        let [newer, older] = self.set_of(hash);
        if (newer.load(Relaxed) ^ hash) > LOW_HALF {
            older.store(newer.load(Relaxed), Relaxed);
        }
        let is_short = ns < TUNING.slice_ns / 4;
        newer.store(if is_short { hash & !LOW_HALF | ns.cast_unsigned() } else { 0 }, Relaxed);
    }
}

/// What a stream has been given, as running totals that wrap.
///
/// They are loaded and stored, not added atomically. Threads that share a stream may lose a launch
/// between them, which the next event makes up for.
#[derive(Default)]
pub struct StreamCounters {
    /// The low half is predicted time. The high half is the same plus a fixed weight for each
    /// launch, so that one comparison bounds both a run's time and its launches.
    total: AtomicU64,
    /// A launch that would take `total` past this takes the slow path.
    end: AtomicU64,
    transfer_ns: AtomicU64,
}

/// A stream's [`StreamCounters`] as they were last read.
#[derive(Clone, Copy, Default)]
pub(crate) struct Reading {
    total: u64,
    transfer_ns: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Counts {
    pub launches: i64,
    pub predicted_ns: Ns,
    pub transfer_ns: Ns,
}

impl StreamCounters {
    pub const fn new() -> Self {
        Self { total: AtomicU64::new(0), end: AtomicU64::new(0), transfer_ns: AtomicU64::new(0) }
    }

    /// Counts a launch, unless it has to go to [`Scheduler::admit`](crate::Scheduler::admit).
    #[inline]
    pub fn try_launch(&self, cache: &EstimateCache, kernel: Kernel) -> bool {
        let Some(ns) = cache.get(kernel) else { return false };
        let weight = ns + TUNING.launch_ns.cast_unsigned();
        let total = self.total.load(Relaxed).wrapping_add(weight << u32::BITS).wrapping_add(ns);
        let fits = self.end.load(Relaxed).wrapping_sub(total).cast_signed() > 0;
        if fits {
            self.total.store(total, Relaxed);
        }
        fits
    }

    /// Counts a copy that should take `ns`, unless it has to go to
    /// [`Scheduler::transfer`](crate::Scheduler::transfer).
    #[inline]
    pub fn try_transfer(&self, ns: Ns) -> bool {
        let fits = ns < TUNING.preemption_ns && self.is_open();
        if fits {
            let total_ns = self.transfer_ns.load(Relaxed).wrapping_add_signed(ns.max(1));
            self.transfer_ns.store(total_ns, Relaxed);
        }
        fits
    }

    fn is_open(&self) -> bool {
        self.end.load(Relaxed).wrapping_sub(self.total.load(Relaxed)).cast_signed() > 0
    }

    /// Lets about `ns` of work through.
    pub(crate) fn open(&self, ns: Ns) {
        let end = self.total.load(Relaxed).wrapping_add_signed(ns << u32::BITS);
        self.end.store(end, Relaxed);
    }

    /// Sends the next launch down the slow path.
    pub(crate) fn close(&self) {
        self.open(0);
    }

    /// What has been counted since `last`, which is brought up to date.
    pub(crate) fn read(&self, last: &mut Reading) -> Counts {
        let reading = Reading {
            total: self.total.load(Relaxed),
            transfer_ns: self.transfer_ns.load(Relaxed),
        };
        let since = |new: u64, old| new.wrapping_sub(old).cast_signed();
        let (total, transfer_ns) =
            (since(reading.total, last.total), since(reading.transfer_ns, last.transfer_ns));
        *last = reading;
        // A thread that was preempted can store an old total, which has been read already.
        if total < 0 || transfer_ns < 0 {
            return Counts::default();
        }
        let predicted_ns = (total & LOW_HALF.cast_signed()).min(total >> u32::BITS);
        let launches = ((total >> u32::BITS) - predicted_ns) / TUNING.launch_ns;
        Counts { launches, predicted_ns, transfer_ns }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_ends_at_its_budget_and_is_read_whole() {
        let (cache, counters, kernel) =
            (EstimateCache::default(), StreamCounters::default(), Kernel::new(64, 100));
        counters.total.store(u64::MAX - 5000, Relaxed);
        let mut reading = Reading { total: u64::MAX - 5000, transfer_ns: 0 };
        counters.open(100_000);
        assert!(!counters.try_launch(&cache, kernel), "it has no estimate yet");
        cache.set(kernel, 20_000);
        while counters.try_launch(&cache, kernel) {}
        assert!(counters.try_transfer(700));
        let counts = Counts { launches: 4, predicted_ns: 80_000, transfer_ns: 700 };
        assert_eq!(counters.read(&mut reading), counts);
        counters.close();
        assert!(!counters.try_transfer(700));
    }

    #[test]
    fn a_kernel_that_has_become_long_leaves_the_cache() {
        let (cache, kernel) = (EstimateCache::default(), Kernel::new(64, 100));
        cache.set(kernel, 20_000);
        cache.set(kernel, TUNING.slice_ns);
        assert_eq!(cache.get(kernel), None);
    }

    #[test]
    fn a_million_shapes_come_to_a_few_kernels() {
        let kernels: std::collections::BTreeSet<_> =
            (1..1_000_000).map(|blocks| Kernel::new(64, blocks)).collect();
        assert_eq!(kernels.len(), 75);
    }
}
