//! What processes leave in the table for whoever sizes or accounts for their tenant.
//!
//! A peak is noted by the process that makes it, so none is too short to be seen. It stays in the
//! slot, and GPU time in the account, until a later process takes that over.

use crate::account::Totals;
use crate::atomic::AtomicU64;
use crate::clock::now_ns;
use crate::error::Error;
use crate::folder::Folder;
use crate::layout::Slot;
use crate::live::Live;
use crate::member::{Member, State};
use gpufrac_policy::{Bytes, GpuUuid, TenantKey};
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

/// One GPU's slots and accounts, those of the dead too.
#[derive(Clone, Debug, Default)]
pub struct Counters {
    /// By the numbers in [`gpufrac_policy::Tenant::members`].
    pub slots: Vec<SlotPeaks>,
    pub accounts: BTreeMap<TenantKey, Totals>,
}

#[derive(Clone, Copy, Debug)]
pub struct SlotPeaks {
    /// As its process declared it, even if a grant covers that.
    pub key: TenantKey,
    pub pid: u32,
    /// The most that the whole tenant held when this process took memory.
    pub peak: Bytes,
    /// The same for the processes of that key that had the slot before it.
    pub former_peak: Bytes,
}

impl Folder {
    /// Takes no slot, writes nothing and tests no lock.
    pub fn counters(&self, gpu: GpuUuid) -> Result<Counters, Error> {
        self.check()?;
        let Some(live) = Live::open(self, gpu, false)? else { return Ok(Counters::default()) };
        let slot = |slot: &Slot| SlotPeaks {
            key: TenantKey(slot.key.load(Relaxed)),
            pid: slot.pid.load(Relaxed).try_into().unwrap_or_default(),
            peak: Bytes(slot.peak_bytes.load(Relaxed)),
            former_peak: Bytes(slot.former_peak_bytes.load(Relaxed)),
        };
        Ok(Counters { slots: live.slots().iter().map(slot).collect(), accounts: live.totals() })
    }
}

impl Slot {
    /// To be called before a process of `key` moves in.
    pub(crate) fn hand_over_peak(&self, key: TenantKey) {
        let peak = self.peak_bytes.load(Relaxed).max(self.former_peak_bytes.load(Relaxed));
        let is_same_tenant = self.key.load(Relaxed) == key.0;
        self.former_peak_bytes.store(if is_same_tenant { peak } else { 0 }, Relaxed);
        self.peak_bytes.store(0, Relaxed);
    }
}

/// The peaks that the last claim raised.
pub(crate) struct Raised {
    to: u64,
    /// The slot's, and a Slurm job's account's, with what each was before.
    words: [Option<(&'static AtomicU64, u64)>; 2],
}

impl Member {
    /// To be called when this process has claimed memory.
    #[inline]
    pub(crate) fn note_peak(&self, state: &mut State) {
        self.refresh(state);
        let (snapshot, members) = (&state.snapshot, &state.snapshot.tenant().members);
        if state.holdings(members).held.0 > snapshot.own_slot().peak_bytes.load(Relaxed) {
            state.raise_peaks();
        } else {
            state.raised = None;
        }
    }

    /// Takes the last claim, of `bytes`, out of the peaks: the driver has refused it.
    #[cold]
    pub fn retract_peak(&self, bytes: Bytes) {
        let Some(Raised { to, words }) = self.lock().raised.take() else { return };
        for (word, before) in words.into_iter().flatten() {
            _ = word.compare_exchange(to, before.max(to.saturating_sub(bytes.0)), Relaxed, Relaxed);
        }
    }
}

impl State {
    #[cold]
    fn raise_peaks(&mut self) {
        let (live, tenant) = (self.snapshot.live, self.snapshot.tenant());
        // A sibling that has exited holds nothing, whatever its slot still says.
        if tenant.members.len() > 1 {
            live.reclaim(tenant.members.iter().copied());
        }
        let to = self.holdings(&tenant.members).held.0;
        let slots = &live.layout().slots[self.snapshot.slot].peak_bytes;
        let jobs = (tenant.name.slurm_job().is_some() && live.has_our_scheduler()).then(|| {
            let account = live.open_account(tenant.key, self.snapshot.roster(), now_ns());
            &live.layout().schedule.accounts[account].peak_bytes
        });
        let raise = |word: &'static AtomicU64| (word, word.fetch_max(to, Relaxed));
        self.raised = Some(Raised { to, words: [Some(slots), jobs].map(|word| word.map(raise)) });
    }
}
