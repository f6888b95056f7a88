//! What this process holds of one GPU, as charges that give their bytes back when dropped.

mod nvml_identity;
mod unmanaged;

use crate::gpu::Gpu;
use crate::lock;
use gpufrac_policy::{Bytes, Mode};
use gpufrac_table::OverQuota;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::sync::{Mutex, OnceLock};
use std::time::Instant;

/// It lasts as long as the process.
pub type GpuRef = &'static GpuMemory;

pub struct GpuMemory {
    pub(super) gpu: &'static Gpu,
    /// The part of what is held that NVML's figure for this process leaves out.
    pub(super) unreported_bytes: AtomicU64,
    /// Every reported byte ever charged. It wraps; differences bound what a sample may have seen.
    pub(super) gained_bytes: AtomicU64,
    /// What the last context cost.
    pub(super) context_bytes: AtomicU64,
    pub(super) refusals: AtomicU64,
    pub(super) has_reported_full_card: AtomicBool,
    /// Small arrays may lie in the pages of small blocks, and keep them when the blocks have gone.
    pub(super) has_small_arrays: AtomicBool,
    /// Whether NVML's figure counts managed memory, once an allocation has shown it.
    pub(super) managed: OnceLock<Visibility>,
    pub(super) implicit: ImplicitCharge,
    pub(super) nvml: nvml_identity::NvmlIdentity,
    pub(super) unmanaged: unmanaged::Unmanaged,
}

impl std::ops::Deref for GpuMemory {
    type Target = Gpu;

    fn deref(&self) -> &Gpu {
        self.gpu
    }
}

impl GpuMemory {
    pub(super) fn new(gpu: &'static Gpu) -> Self {
        Self {
            gpu,
            unreported_bytes: 0.into(),
            gained_bytes: 0.into(),
            context_bytes: 0.into(),
            refusals: 0.into(),
            has_reported_full_card: false.into(),
            has_small_arrays: false.into(),
            managed: OnceLock::new(),
            implicit: Default::default(),
            nvml: nvml_identity::NvmlIdentity::new(gpu.uuid),
            unmanaged: Default::default(),
        }
    }

    /// Whether another process draws on the same quota.
    pub fn is_quota_shared(&self) -> bool {
        let snapshot = self.member.roster_snapshot();
        snapshot.tenant().members.len() > 1 || snapshot.roster().ungranted_memory.is_some()
    }

    pub fn is_enforced(&self) -> bool {
        self.member.roster_snapshot().tenant().limits.mode() == Mode::Enforce
    }

    /// The process has no context left here, so it has no implicit memory either.
    pub(super) fn clear_implicit(&self) {
        let mut amount = lock(&self.implicit.amount);
        amount.set(self, 0);
        amount.provisional_page = None;
    }
}

/// Whether some memory is part of NVML's figure for this process.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Visibility {
    Reported,
    Unreported,
}

/// Bytes of the tenant's quota.
#[must_use]
pub struct Charge {
    gpu: GpuRef,
    bytes: u64,
    visibility: Visibility,
}

impl Charge {
    #[inline]
    pub fn empty(gpu: GpuRef, visibility: Visibility) -> Self {
        Self::resume(gpu, visibility, 0)
    }

    /// For memory that the card has already lost, whatever the quota says.
    pub fn forced(gpu: GpuRef, visibility: Visibility, bytes: u64) -> Self {
        let mut charge = Self::empty(gpu, visibility);
        charge.set(bytes);
        charge
    }

    /// An empty charge that this one can later absorb.
    #[inline]
    pub fn empty_like(&self) -> Self {
        Self::empty(self.gpu, self.visibility)
    }

    /// Takes over bytes that were left charged by [`Self::leave`].
    #[inline]
    pub fn resume(gpu: GpuRef, visibility: Visibility, bytes: u64) -> Self {
        Self { gpu, bytes, visibility }
    }

    /// Leaves exactly `bytes` charged, for a record too small to hold a `Charge`.
    #[inline]
    pub fn leave(mut self, bytes: u64) {
        self.set(bytes);
        std::mem::forget(self);
    }

    #[inline]
    pub fn gpu(&self) -> GpuRef {
        self.gpu
    }

    #[inline]
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Adds `bytes` if the quota has room for them.
    #[inline]
    pub fn try_add(&mut self, bytes: u64) -> Result<(), OverQuota> {
        self.gpu.member.reserve(Bytes(bytes))?;
        self.note_added(bytes);
        Ok(())
    }

    /// Makes it `bytes`, whatever the quota says.
    #[inline]
    pub fn set(&mut self, bytes: u64) {
        if bytes > self.bytes {
            self.gpu.member.charge(Bytes(bytes - self.bytes));
            self.note_added(bytes - self.bytes);
        } else if bytes < self.bytes {
            if self.visibility == Visibility::Unreported {
                self.gpu.unreported_bytes.fetch_sub(self.bytes - bytes, SeqCst);
            }
            self.gpu.member.release(Bytes(self.bytes - bytes));
            self.bytes = bytes;
        }
    }

    /// Moves all but `kept_bytes` to a charge of its own.
    pub fn split_off(&mut self, kept_bytes: u64) -> Self {
        let bytes = self.bytes.saturating_sub(kept_bytes);
        self.bytes -= bytes;
        Self::resume(self.gpu, self.visibility, bytes)
    }

    /// Counts it as implicit memory from here on, so that no sibling can take its room before a
    /// sample has said how much has really arrived.
    pub fn into_implicit(mut self) {
        let mut amount = lock(&self.gpu.implicit.amount);
        if self.visibility == Visibility::Unreported {
            self.gpu.unreported_bytes.fetch_sub(self.bytes, SeqCst);
        }
        amount.bytes += std::mem::take(&mut self.bytes);
        amount.changes += 1;
    }

    /// For a shared page that the records say is empty. Arrays have no address, so the driver may
    /// have kept it for one. It stays charged until a sample has said.
    pub fn release_page(self) {
        let gpu = self.gpu;
        match gpu.nvml.is_unavailable() {
            true => drop(self),
            false => self.into_implicit(),
        }
        gpu.implicit.mark_stale();
    }

    /// Takes over `other`, which is on the same GPU and has the same visibility.
    #[inline]
    pub fn absorb(&mut self, mut other: Self) {
        self.bytes += std::mem::take(&mut other.bytes);
    }

    #[inline]
    fn note_added(&mut self, bytes: u64) {
        let counter = match self.visibility {
            Visibility::Reported => &self.gpu.gained_bytes,
            Visibility::Unreported => &self.gpu.unreported_bytes,
        };
        counter.fetch_add(bytes, SeqCst);
        self.bytes += bytes;
    }
}

impl Drop for Charge {
    #[inline]
    fn drop(&mut self) {
        self.set(0);
    }
}

const FRESH: u8 = 0;
const STALE: u8 = 1;
const SAMPLING: u8 = 2;
/// Fresh, but the helper thread wants to hear of the next call.
const EXPECTING: u8 = 3;

/// What is charged for the GPU's implicit memory, and whether that is up to date.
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
    /// One more page, which a call may have taken unseen.
    pub provisional_page: Option<Charge>,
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
    /// Makes the next allocation measure it first.
    #[inline]
    pub fn mark_stale(&self) {
        self.freshness.store(STALE, Relaxed);
    }

    pub fn expect_call(&self) {
        _ = self.freshness.compare_exchange(FRESH, EXPECTING, SeqCst, SeqCst);
    }

    /// Makes the next refusal or query measure it first.
    pub fn mark_shrunk(&self) {
        self.may_fall.store(true, SeqCst);
    }

    #[inline]
    pub fn is_stale(&self) -> bool {
        self.freshness.load(Relaxed) != FRESH
    }

    /// It stays stale until `measure` is done, so that no other thread's allocation slips in first.
    #[cold]
    pub fn refresh_with(&self, gpu: &Gpu, measure: impl FnOnce()) {
        // Fresh if another thread has just been here.
        if let Err(STALE | SAMPLING) =
            self.freshness.compare_exchange(EXPECTING, FRESH, SeqCst, SeqCst)
        {
            self.freshness.store(SAMPLING, SeqCst);
            measure();
            _ = self.freshness.compare_exchange(SAMPLING, FRESH, SeqCst, SeqCst);
        }
        gpu.note_call();
    }

    /// Undoes [`Charge::into_implicit`].
    pub fn withdraw(&self, gpu: &Gpu, bytes: u64) {
        let mut amount = lock(&self.amount);
        let left_bytes = amount.bytes.saturating_sub(bytes);
        amount.set(gpu, left_bytes);
    }

    pub fn bytes(&self) -> u64 {
        lock(&self.amount).bytes
    }
}
