//! What this process holds of one GPU, as charges that give their bytes back when dropped.

use super::{hidden, outsiders};
use crate::gpu::Gpu;
use gpufrac_policy::Bytes;
use gpufrac_table::OverQuota;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

#[derive(Default)]
pub struct Ledger {
    /// The part of what is held that NVML's figure for this process leaves out.
    pub(super) unlisted_bytes: AtomicU64,
    /// Every listed byte ever charged. It wraps; differences bound what a sample may have seen.
    pub(super) gained_bytes: AtomicU64,
    /// What the last context cost.
    pub(super) context_bytes: AtomicU64,
    pub(super) refusals: AtomicU64,
    pub(super) has_reported_full_card: AtomicBool,
    /// Small arrays may lie in the pages of small blocks, and keep them when the blocks have gone.
    pub(super) has_small_arrays: AtomicBool,
    /// Whether NVML's figure counts managed memory, once an allocation has shown it.
    pub(super) managed: OnceLock<Listing>,
    pub(super) hidden: hidden::Hidden,
    pub(super) outsiders: outsiders::Outsiders,
}

impl Ledger {
    /// Whether the GPU has processes that are not in the table. One load.
    #[inline]
    pub fn has_outsiders(&self) -> bool {
        self.outsiders.are_present()
    }

    pub(super) fn managed_listing(&self) -> Listing {
        self.managed.get().copied().unwrap_or(Listing::Unlisted)
    }
}

/// Whether some memory is part of NVML's figure for this process.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Listing {
    Listed,
    Unlisted,
}

/// Bytes of the tenant's quota.
#[must_use]
pub struct Charge {
    gpu: &'static Gpu,
    bytes: u64,
    listing: Listing,
}

impl Charge {
    #[inline]
    pub fn empty(gpu: &'static Gpu, listing: Listing) -> Self {
        Self::resume(gpu, listing, 0)
    }

    /// For memory that the card has already lost, whatever the quota says.
    pub fn forced(gpu: &'static Gpu, listing: Listing, bytes: u64) -> Self {
        let mut charge = Self::empty(gpu, listing);
        charge.set(bytes);
        charge
    }

    /// An empty charge that this one can later absorb.
    #[inline]
    pub fn twin(&self) -> Self {
        Self::empty(self.gpu, self.listing)
    }

    /// Takes over bytes that were left charged by [`Self::leave`].
    #[inline]
    pub fn resume(gpu: &'static Gpu, listing: Listing, bytes: u64) -> Self {
        Self { gpu, bytes, listing }
    }

    /// Leaves exactly `bytes` charged, for a record too small to hold a `Charge`.
    #[inline]
    pub fn leave(mut self, bytes: u64) {
        self.set(bytes);
        std::mem::forget(self);
    }

    #[inline]
    pub fn gpu(&self) -> &'static Gpu {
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
            if self.listing == Listing::Unlisted {
                self.gpu.ledger.unlisted_bytes.fetch_sub(self.bytes - bytes, SeqCst);
            }
            self.gpu.member.release(Bytes(self.bytes - bytes));
            self.bytes = bytes;
        }
    }

    /// Moves all but `kept_bytes` to a charge of its own.
    pub fn split_off(&mut self, kept_bytes: u64) -> Self {
        let bytes = self.bytes.saturating_sub(kept_bytes);
        self.bytes -= bytes;
        Self::resume(self.gpu, self.listing, bytes)
    }

    /// Leaves the bytes charged, as listed ones that the caller now answers for.
    pub fn into_listed_bytes(mut self) -> u64 {
        if self.listing == Listing::Unlisted {
            self.gpu.ledger.unlisted_bytes.fetch_sub(self.bytes, SeqCst);
        }
        std::mem::take(&mut self.bytes)
    }

    /// Takes over `other`, which is on the same GPU and listed alike.
    #[inline]
    pub fn absorb(&mut self, mut other: Self) {
        self.bytes += std::mem::take(&mut other.bytes);
    }

    #[inline]
    fn note_added(&mut self, bytes: u64) {
        let ledger = &self.gpu.ledger;
        let counter = match self.listing {
            Listing::Listed => &ledger.gained_bytes,
            Listing::Unlisted => &ledger.unlisted_bytes,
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

/// Counts the calls that take or give back memory. While one is under way the charges and the
/// driver disagree, so a measurement made then is only a bound.
#[derive(Default)]
pub struct Activity {
    begun: AtomicU64,
    ended: AtomicU64,
}

pub struct Busy<'a>(&'a Activity);

impl Activity {
    #[inline]
    pub fn begin(&self) -> Busy<'_> {
        self.begun.fetch_add(1, SeqCst);
        Busy(self)
    }

    /// The most that a bystander may raise `charge` to. Growth that it sees during a call is
    /// covered by that call's claim, and would count twice.
    pub fn cap(&self, charge: &Charge) -> u64 {
        if self.quiet_during(|| ()).1 { u64::MAX } else { charge.bytes() }
    }

    /// Also returns whether no call was under way at any time during `action`.
    pub fn quiet_during<T>(&self, action: impl FnOnce() -> T) -> (T, bool) {
        let ended = self.ended.load(SeqCst);
        (action(), self.begun.load(SeqCst) == ended)
    }
}

impl Drop for Busy<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.ended.fetch_add(1, SeqCst);
    }
}
