//! What is charged for one GPU's implicit memory, and whether that is up to date.

use crate::gpu::Gpu;
use crate::lock;
use gpufrac_policy::Bytes;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::time::Instant;

const FRESH: u8 = 0;
const STALE: u8 = 1;
const SAMPLING: u8 = 2;

#[derive(Default)]
pub struct ImplicitCharge {
    freshness: AtomicU8,
    /// Something has been unloaded or destroyed since the last exact sample.
    pub may_fall: AtomicBool,
    /// Some of it has been charged by estimate since the last exact sample.
    pub has_estimates: AtomicBool,
    pub amount: Mutex<Amount>,
}

#[derive(Default)]
pub struct Amount {
    pub bytes: u64,
    /// What contexts and modules were seen to take. Only an unload or a destroy lowers it, so a
    /// wrong reading can't give the quota back.
    pub floor_bytes: u64,
    /// One more page is charged, which a call may have taken unseen.
    pub has_provisional_page: bool,
    pub changes: u64,
    pub next_sample: Option<Instant>,
}

impl Amount {
    pub fn set(&mut self, gpu: &Gpu, bytes: u64) {
        if bytes > self.bytes {
            gpu.member.charge(Bytes(bytes - self.bytes));
        } else {
            gpu.member.release(Bytes(self.bytes - bytes));
        }
        self.changes += u64::from(bytes != self.bytes);
        (self.bytes, self.floor_bytes) = (bytes, self.floor_bytes.min(bytes));
    }

    pub fn raise_floor(&mut self, bytes: u64) {
        self.floor_bytes = self.bytes.min(self.floor_bytes + bytes);
    }
}

impl ImplicitCharge {
    /// Has it counted before the next allocation is granted.
    #[inline]
    pub fn mark_stale(&self) {
        self.freshness.store(STALE, Relaxed);
    }

    /// Has it counted before the next refusal or query.
    pub fn mark_shrunk(&self) {
        self.may_fall.store(true, SeqCst);
    }

    #[inline]
    pub fn is_stale(&self) -> bool {
        self.freshness.load(Relaxed) != FRESH
    }

    /// It stays stale until `measure` is done, so that no other thread's allocation slips in first.
    #[cold]
    pub fn refresh_with(&self, measure: impl FnOnce()) {
        self.freshness.store(SAMPLING, SeqCst);
        measure();
        _ = self.freshness.compare_exchange(SAMPLING, FRESH, SeqCst, SeqCst);
    }

    /// Undoes `Charge::into_implicit`.
    pub fn withdraw(&self, gpu: &Gpu, bytes: u64) {
        let mut amount = lock(&self.amount);
        let left_bytes = amount.bytes.saturating_sub(bytes);
        amount.set(gpu, left_bytes);
    }

    pub fn bytes(&self) -> u64 {
        lock(&self.amount).bytes
    }
}
