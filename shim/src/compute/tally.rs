//! The launch path between checkpoints: a few loads and adds, with no lock, clock or system call.
//!
//! It uses no iterator or closure, which the size-optimised release would leave as calls.

use super::device::{Context, Stream};
use super::kernels::{Kernel, scatter};
use super::meter::Meter;
use gpufrac_driver::cuda::CU_STREAM_PER_THREAD;
use gpufrac_policy::compute::Cost;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};

/// Tells one stream from every other in the process.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct StreamKey {
    handle: u64,
    /// For a default stream, its context and perhaps its thread.
    scope: u64,
}

impl StreamKey {
    /// No stream has this key, since hooks never pass on a null handle.
    pub const NONE: Self = Self { handle: 0, scope: 0 };

    #[inline(always)]
    pub fn of(stream: Stream) -> Self {
        let context = if stream.is_default() { Context::current().0.addr() as u64 } else { 0 };
        let thread = if stream.0 == CU_STREAM_PER_THREAD { scatter(this_thread()) } else { 0 };
        Self { handle: stream.0.addr() as u64, scope: context ^ thread }
    }
}

#[inline(always)]
pub fn this_thread() -> u64 {
    // SAFETY: `pthread_self` takes nothing and can't fail.
    unsafe { libc::pthread_self() }
}

/// Launches on one stream, as running totals.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Totals {
    pub launches: u64,
    pub cost: Cost,
}

/// Totals are loaded and stored, not added atomically: threads that share a stream may lose a
/// launch between them, which the next event makes up for. Tallies are reused and never freed.
pub struct Tally {
    pub meter: &'static Meter,
    handle: AtomicU64,
    scope: AtomicU64,
    launches: AtomicU64,
    likely_ns: AtomicU64,
    least_ns: AtomicU64,
    /// A launch that would pass one of these is a checkpoint.
    most_launches: AtomicU64,
    most_likely_ns: AtomicU64,
    longest_kernel_ns: AtomicU64,
    /// A copy or a wait has been put in the stream since the last event.
    pub is_interrupted: AtomicBool,
}

impl Tally {
    pub fn new(meter: &'static Meter) -> &'static Self {
        let zero = || AtomicU64::new(0);
        Box::leak(Box::new(Self {
            meter,
            handle: zero(),
            scope: zero(),
            launches: zero(),
            likely_ns: zero(),
            least_ns: zero(),
            most_launches: zero(),
            most_likely_ns: zero(),
            longest_kernel_ns: zero(),
            is_interrupted: AtomicBool::new(false),
        }))
    }

    #[inline(always)]
    pub fn key(&self) -> StreamKey {
        StreamKey { handle: self.handle.load(Relaxed), scope: self.scope.load(Relaxed) }
    }

    pub fn assign(&self, key: StreamKey) {
        self.close();
        self.handle.store(key.handle, Relaxed);
        self.scope.store(key.scope, Relaxed);
    }

    /// Counts a launch, unless it has to be a checkpoint.
    #[inline(always)]
    pub fn try_count(&self, kernel: Kernel) -> bool {
        let Some(cost) = self.meter.prices.get(kernel) else { return false };
        let fits = self.launches.load(Relaxed) < self.most_launches.load(Relaxed)
            && self.likely_ns.load(Relaxed) + cost.likely_ns <= self.most_likely_ns.load(Relaxed)
            && cost.likely_ns <= self.longest_kernel_ns.load(Relaxed);
        if fits {
            self.count(cost);
        }
        fits
    }

    #[inline(always)]
    pub fn count(&self, cost: Cost) {
        self.launches.store(self.launches.load(Relaxed) + 1, Relaxed);
        self.likely_ns.store(self.likely_ns.load(Relaxed) + cost.likely_ns, Relaxed);
        self.least_ns.store(self.least_ns.load(Relaxed) + cost.least_ns, Relaxed);
    }

    pub fn totals(&self) -> Totals {
        let cost =
            Cost { likely_ns: self.likely_ns.load(Relaxed), least_ns: self.least_ns.load(Relaxed) };
        Totals { launches: self.launches.load(Relaxed), cost }
    }

    /// Lets a run of launches through. A kernel that is a good part of one is timed by itself.
    pub fn open(&self, launches: u64, work_ns: u64) {
        let totals = self.totals();
        self.most_launches.store(totals.launches + launches, Relaxed);
        self.most_likely_ns.store(totals.cost.likely_ns + work_ns, Relaxed);
        self.longest_kernel_ns.store(work_ns / 4, Relaxed);
    }

    /// Makes the next launch a checkpoint.
    pub fn close(&self) {
        self.most_launches.store(0, Relaxed);
    }
}

const CACHE_BITS: u32 = 8;

/// Finds a stream's tally without a lock. It may forget one; the meters have them all.
pub struct Cache([[AtomicPtr<Tally>; 2]; 1 << CACHE_BITS]);

impl Default for Cache {
    fn default() -> Self {
        Self([const { [const { AtomicPtr::new(null_mut()) }; 2] }; 1 << CACHE_BITS])
    }
}

impl Cache {
    #[inline(always)]
    fn pair(&self, key: StreamKey) -> &[AtomicPtr<Tally>; 2] {
        &self.0[(scatter(key.handle ^ key.scope) >> (u64::BITS - CACHE_BITS)) as usize]
    }

    #[inline(always)]
    pub fn get(&self, key: StreamKey) -> Option<&'static Tally> {
        let [newer, older] = self.pair(key);
        // SAFETY: each entry is null or a tally, and those are never freed.
        match unsafe { (newer.load(Acquire).as_ref(), older.load(Acquire).as_ref()) } {
            (Some(tally), _) | (_, Some(tally)) if tally.key() == key => Some(tally),
            _ => None,
        }
    }

    pub fn insert(&self, tally: &'static Tally) {
        let [newer, older] = self.pair(tally.key());
        older.store(newer.load(Acquire), Release);
        newer.store(std::ptr::from_ref(tally).cast_mut(), Release);
    }
}
