//! The bytes of one GPU's live file. Shims of different ages map it together, so a field never
//! moves or changes meaning; new ones take spare words. All zeros is the empty state.
//!
//! Whoever takes over a slot or an account zeroes its spare words, so a later version can tell that
//! its owner doesn't know them. A file's versions never change: members put them back if they do.

use crate::atomic::{AtomicU32, AtomicU64};
use crate::encoding::{LIMITS_WORDS, NAME_WORDS, SET_WORDS};
use gpufrac_policy::MAX_SUBTENANTS;

/// The most processes that can share one GPU.
pub const MAX_PROCESSES: usize = 1024;

pub(crate) const MAGIC: u64 = u64::from_le_bytes(*b"gpufracL");
/// Covers the header and the slots, which quotas depend on.
pub(crate) const MEMORY_VERSION: u64 = 1;
/// Covers the [`Schedule`], so that scheduling can change while quotas keep working.
pub(crate) const SCHEDULER_VERSION: u64 = 2;
/// The scheduler's words lie where the versions from this one on left room, so it can use their
/// files as they are. Their shims count as processes outside the table.
pub(crate) const OLDEST_SCHEDULER_VERSION: u64 = 1;

#[repr(C)]
pub(crate) struct Layout {
    pub header: Header,
    pub slots: [Slot; MAX_PROCESSES],
    pub schedule: Schedule,
}

#[repr(C, align(64))]
pub(crate) struct Header {
    pub magic: AtomicU64,
    pub memory_version: AtomicU64,
    pub scheduler_version: AtomicU64,
    /// The card's memory, as CUDA reports it.
    pub card_bytes: AtomicU64,
    /// Changes after every change to slots' owners, accounts' owners or grants.
    pub epoch: AtomicU64,
    /// No slot from this index on has ever been used.
    pub slots_used: AtomicU64,
    /// The same for accounts.
    pub accounts_used: AtomicU64,
    /// What the last context that was measured on this GPU cost, or 0.
    pub context_bytes: AtomicU64,
    /// Changes whenever a process's plan for swapping may have.
    pub swap_futex: AtomicU32,
    _padding: AtomicU32,
    /// What processes outside the table held when a process last waited for room.
    pub unmanaged_bytes: AtomicU64,
    /// A `swap::Speed`, with the way out in the low half.
    pub swap_speed: AtomicU64,
    /// How the trial of a round trip ended, and with which driver. The shim gives it its meaning.
    pub swap_trial: AtomicU64,
    /// The robust futex that sleepers wait on. Its owner watches the file for them.
    pub watcher: AtomicU32,
    _more_padding: AtomicU32,
    /// When the watcher's term ends, in milliseconds.
    pub watched_until: AtomicU64,
    _spare: [AtomicU64; 18],
}

/// One process on this GPU. Only its owner writes it, except that anyone may mark it dead or ask
/// it to swap.
#[repr(C, align(64))]
pub(crate) struct Slot {
    /// Odd while the slot is in use. It only rises, so a late attempt to mark it dead fails.
    pub state: AtomicU64,
    pub held_bytes: AtomicU64,
    /// While a claim is being checked against the quota, what it will hold if that succeeds. Were it
    /// the claim alone, a process stopped just after winning would count it twice.
    pub goal_bytes: AtomicU64,
    pub refusals: AtomicU64,
    pub key: AtomicU64,
    pub is_named: AtomicU64,
    pub owner_uid: AtomicU64,
    pub pid: AtomicU64,
    pub limits: [AtomicU64; LIMITS_WORDS],
    /// `swap_slot.rs` describes this and the other two.
    pub swap_queue: AtomicU64,
    pub name: [AtomicU64; NAME_WORDS],
    /// The inode of the PID namespace that `pid` belongs to.
    pub pid_namespace: AtomicU64,
    /// These two are [`crate::SlotPeaks`]'s.
    pub peak_bytes: AtomicU64,
    pub former_peak_bytes: AtomicU64,
    pub is_under_mps: AtomicU64,
    pub fallback: [AtomicU64; SET_WORDS],
    /// The keys of its subtenants, and then zeros.
    pub subtenants: [AtomicU64; MAX_SUBTENANTS],
    pub swap_state: AtomicU64,
    pub swap_times: AtomicU64,
}

/// The scheduler's words. `gpufrac_scheduler::Word` says what each means. The retired ones belong
/// to version 1.
#[repr(C)]
pub(crate) struct Schedule {
    pub header: SchedulerHeader,
    pub slots: [SlotWords; MAX_PROCESSES],
    pub accounts: [Account; MAX_PROCESSES],
}

#[repr(C, align(64))]
pub(crate) struct SchedulerHeader {
    _retired: [AtomicU64; 4],
    pub lease: AtomicU64,
    pub min_vtime: AtomicU64,
    _spare: [AtomicU64; 26],
}

#[repr(C, align(64))]
pub(crate) struct SlotWords {
    /// The index of its tenant's account.
    pub account: AtomicU64,
    _retired: [AtomicU64; 2],
    pub served_at: AtomicU64,
    /// Changes whenever the slot is woken.
    pub futex: AtomicU32,
    /// The low half of [`Slot::state`] when `status` was first written. If that has moved on, the
    /// status is a former owner's.
    pub generation: AtomicU32,
    pub status: AtomicU64,
    pub busy_until: AtomicU64,
    pub borrows_until: AtomicU64,
}

/// One tenant's account with the scheduler. It outlives the tenant's processes.
#[repr(C, align(64))]
pub(crate) struct Account {
    pub key: AtomicU64,
    pub gpu_time_ns: AtomicU64,
    pub throttled_ns: AtomicU64,
    pub retired: [AtomicU64; 2],
    /// The most that a Slurm job has held. Version 1 has a use for the word, but is in no such job.
    pub peak_bytes: AtomicU64,
    pub refusals: AtomicU64,
    /// Shared with version 1, as `refusal.rs` describes.
    pub last_refusal: [AtomicU64; 2],
    pub vtime: AtomicU64,
    pub share_bucket: AtomicU64,
    pub limit_bucket: AtomicU64,
    pub rates: AtomicU64,
    pub swap_outs: AtomicU64,
    pub swap_ins: AtomicU64,
    pub swap_ns: AtomicU64,
}
