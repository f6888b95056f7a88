//! What the table says about a GPU, for those who only watch. Takes no slot and writes nothing.

use crate::account::Totals;
use crate::clock::now_ms;
use crate::error::Error;
use crate::folder::Folder;
use crate::live::Live;
use crate::mapping::pid_namespace;
use crate::swap_slot::SwapRequest;
use gpufrac_policy::swap::Status;
use gpufrac_policy::{Bytes, Declaration, GpuUuid, Grants, Roster, Tenant, TenantKey};
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

#[derive(Clone, Debug)]
pub struct GpuSnapshot {
    pub card: Bytes,
    /// The card less the daemon's reserve: what fractions are parts of.
    pub usable: Bytes,
    /// See [`Roster::ungranted_memory`].
    pub ungranted_memory: Option<Bytes>,
    pub shares_are_weights: bool,
    pub tenants: Vec<TenantSnapshot>,
    /// The most that the candidate could take.
    pub free: Option<Bytes>,
    /// Every account, those of tenants that have left too, until a newcomer takes them.
    pub accounts: BTreeMap<TenantKey, Totals>,
}

#[derive(Clone, Debug)]
pub struct TenantSnapshot {
    pub tenant: Tenant,
    /// What counts against its quota, on the card or swapped out.
    pub used: Bytes,
    /// Only rises. Its rate between two snapshots is the share received.
    pub gpu_time_ns: u64,
    /// Time that its launches waited, or would have in `observe` mode.
    pub throttled_ns: u64,
    /// How long ago one of its processes last had GPU work, waited for room or joined. `None` if it
    /// has no process, or one whose launches aren't metered.
    pub idle: Option<Duration>,
    pub processes: Vec<ProcessSnapshot>,
}

#[derive(Clone, Debug)]
pub struct ProcessSnapshot {
    /// In the process's own namespace.
    pub pid: u32,
    /// Whether `pid` means the same process to the caller.
    pub shares_pid_namespace: bool,
    /// The inode of its PID namespace.
    pub pid_namespace: u64,
    pub owner_uid: u32,
    /// As it declared it, even if a grant covers that: the same for one program on every GPU.
    pub key: TenantKey,
    pub held: Bytes,
    pub refusals: u64,
    /// Its number on this GPU, for [`Folder::request_swap`].
    pub member: usize,
    /// Whether `held` is on the card. The obstacle matters only if its tenant is swappable.
    pub swap: Status,
    /// False if it takes part in swapping, and has been stopped for some seconds.
    pub is_responsive: bool,
    /// What it has been asked, and has yet to do.
    pub swap_request: Option<SwapRequest>,
}

impl Folder {
    /// The living tenants of `gpu`, and its grants.
    ///
    /// `card` is its memory as CUDA reports it, if the caller knows. With a `candidate`, the roster
    /// is what it would be if that process joined, and its tenant comes first, as that process
    /// would see it.
    pub fn snapshot(
        &self,
        gpu: GpuUuid,
        card: Option<Bytes>,
        grants: &Grants,
        candidate: Option<&Declaration>,
    ) -> Result<GpuSnapshot, Error> {
        const CANDIDATE: usize = usize::MAX;
        self.check()?;
        let live = Live::open(self, gpu, false)?;
        let live = live.as_ref();
        let mut living = BTreeMap::from_iter(live.map(Live::declarations).unwrap_or_default());
        if let Some(is_alive) = live.and_then(|live| live.mapping.liveness_test()) {
            living.retain(|slot, _| is_alive(*slot));
        }
        let recorded = live.map(|live| Bytes(live.layout().header.card_bytes.load(Relaxed)));
        let card = card.or(recorded).unwrap_or_default();
        let processes = living.iter().map(|(slot, process)| (*slot, process));
        let processes = processes.chain(candidate.map(|process| (CANDIDATE, process)));
        let mut roster = Roster::new(gpu, card, grants, processes);
        if let Some(at) = roster.tenants.iter().position(|it| it.members.contains(&CANDIDATE)) {
            roster.tenants[..=at].rotate_right(1);
        }
        roster.ungranted_memory = self.ungranted_beside_siblings(gpu, &roster, grants);
        let namespace = pid_namespace();
        let process = |&member: &usize| {
            let (process, slot) = (living.get(&member)?, &live?.layout().slots[member]);
            // Read first: a process publishes the outcome before it clears the request.
            let swap_request = slot.swap_request();
            let (swap, is_responsive) = slot.swap_status(now_ms());
            let pid_namespace = slot.pid_namespace.load(Relaxed);
            Some(ProcessSnapshot {
                pid: process.pid,
                shares_pid_namespace: pid_namespace == namespace,
                pid_namespace,
                owner_uid: process.owner_uid,
                key: process.key,
                held: Bytes(slot.held_bytes.load(Relaxed)),
                refusals: slot.refusals.load(Relaxed),
                member,
                swap,
                is_responsive,
                swap_request,
            })
        };
        let accounts = live.map(Live::totals).unwrap_or_default();
        let idle_times = live.map(Live::idle_times).unwrap_or_default();
        let idle_time = |process: &ProcessSnapshot| {
            let is_told =
                live?.tells_idle_time(process.member) && !living[&process.member].is_under_mps;
            let idle = idle_times.get(&process.key).filter(|_| is_told)?;
            Some(if process.swap.wait.is_some() { Duration::ZERO } else { *idle })
        };
        let held = |members: &[usize]| members.iter().filter_map(process).map(|it| it.held).sum();
        let budgets =
            candidate.map(|it| roster.budgets(&roster.tenants[0], it)).unwrap_or_default();
        let tenant = |(index, tenant): (usize, Tenant)| {
            let (used, tenant) = match candidate.zip(budgets.first()).filter(|_| index == 0) {
                Some((candidate, seen)) => {
                    (held(&seen.members), tenant.as_seen_by(candidate, seen))
                }
                None => (held(&tenant.members), tenant),
            };
            let processes: Vec<_> = tenant.members.iter().filter_map(process).collect();
            let totals = accounts.get(&tenant.key).copied().unwrap_or_default();
            let Totals { gpu_time_ns, throttled_ns, .. } = totals;
            // `None` is the least.
            let idle = processes.iter().map(idle_time).min().flatten();
            let idle = idle.filter(|_| tenant.limits.is_metered());
            TenantSnapshot { tenant, used, gpu_time_ns, throttled_ns, idle, processes }
        };
        Ok(GpuSnapshot {
            card,
            usable: roster.usable,
            ungranted_memory: roster.ungranted_memory,
            shares_are_weights: roster.shares_are_weights,
            tenants: roster.tenants.into_iter().enumerate().map(tenant).collect(),
            free: budgets.iter().map(|it| it.quota.saturating_sub(held(&it.members))).min(),
            accounts,
        })
    }
}
