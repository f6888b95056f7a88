//! The capacity that each GPU has left.

use super::Registry;
use gpufrac_api::{GpuView, Kind};
use gpufrac_host::Card;
use gpufrac_policy::placement::{Amount, Offer, room_beside, swappable_quota};
use gpufrac_policy::{Bytes, Limits, TenantName, swap};
use gpufrac_store::{GpuGrant, GrantRecord};
use gpufrac_table::TenantSnapshot;
use std::collections::{HashMap, HashSet};

/// Stands for the size of a card that NVML can't report, where only parts are granted.
const UNKNOWN_SIZE: Bytes = Bytes(1 << 50);

/// A GPU, as a bin that grants are packed into. Each amount is no more than the one before it.
#[derive(Clone)]
pub struct Bin<'a> {
    pub card: &'a Card,
    pub whole: Amount,
    /// What it would have if every job and user left.
    pub reclaimable: Amount,
    /// What no grant sets aside.
    pub ungranted: Amount,
    /// Less the memory that processes hold beyond their grants or without one, and can't swap out.
    pub free: Amount,
    /// The tenant that was left out of these figures has a process here.
    pub is_in_use: bool,
    /// Those whose own tenants are set aside here.
    pub users: Vec<u32>,
    /// Each of these has to fit alone in what fixed grants leave.
    swappable: Vec<SwappableGrant>,
    /// What all swappable tenants would hold, with a grant or without, if none were swapped out.
    shared: Bytes,
}

#[derive(Clone)]
struct SwappableGrant {
    name: TenantName,
    limits: Limits,
    /// It is neither a job's nor a user's.
    is_lasting: bool,
}

/// One of a [`Bin`]'s amounts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Level {
    Whole,
    Reclaimable,
    Ungranted,
    Free,
}

impl Bin<'_> {
    pub fn need(&self, limits: &Limits) -> Amount {
        Amount::needed(limits, self.whole.memory)
    }

    /// What a tenant with `limits` may have of the amount at `level`.
    pub fn offer(&self, limits: &Limits, level: Level) -> Offer {
        let stays = |grant: &&SwappableGrant| match level {
            Level::Whole => false,
            Level::Reclaimable => grant.is_lasting,
            Level::Ungranted | Level::Free => true,
        };
        let amount = match level {
            Level::Whole => self.whole,
            Level::Reclaimable => self.reclaimable,
            Level::Ungranted => self.ungranted,
            Level::Free => self.free,
        };
        // Swappable grants are promised what other grants leave, whoever holds that now.
        let is_fixed_now = level == Level::Free && !limits.is_swappable();
        let left = if is_fixed_now { self.ungranted.memory } else { amount.memory };
        let others = self.swappable.iter().filter(stays).map(|grant| &grant.limits);
        let memory = room_beside(limits, others, self.whole.memory, left).min(amount.memory);
        let shared = match self.shared {
            Bytes(0) => Bytes(0),
            shared => shared.saturating_add(swap::MARGIN),
        };
        let shared = shared.saturating_sub(amount.memory.saturating_sub(memory));
        Offer { need: self.need(limits), free: Amount { memory, ..amount }, shared }
    }

    /// Why swapping leaves a tenant with `limits` less than the bin has, to end a sentence.
    pub fn swap_note(&self, limits: &Limits) -> String {
        let (usable, left) = (self.whole.memory, self.ungranted.memory);
        let quotas = (self.swappable.iter())
            .filter_map(|it| Some((swappable_quota(&it.limits, usable, left)?, &it.name)));
        match quotas.max().filter(|_| limits.fixed_quota(usable).is_some()) {
            Some((quota, name)) => {
                format!(", beside the {quota} that swappable tenant {name} needs")
            }
            None if limits.is_swappable() => " for a swappable tenant".into(),
            None => String::new(),
        }
    }

    pub fn describe(&self, amount: Amount) -> String {
        let memory = match self.card.memory {
            Some(_) => amount.memory.to_string(),
            None => format!("{:.0}%", amount.memory.0 as f64 * 100.0 / UNKNOWN_SIZE.0 as f64),
        };
        let time = (amount.compute.as_f64() * 1000.0).floor() / 10.0;
        format!("{memory} and {time}% of its time")
    }
}

impl Registry {
    pub(super) fn usable(&self, card: &Card) -> Bytes {
        card.memory.map_or(UNKNOWN_SIZE, |memory| memory.saturating_sub(self.config.reserve))
    }

    /// The tenants that the table lists. A damaged table has none, since none can join it.
    pub(super) fn tenants_on(&self, card: &Card) -> Vec<TenantSnapshot> {
        let table = self.folder.snapshot(card.uuid, card.memory, &self.published, None);
        table.map(|table| table.tenants).unwrap_or_default()
    }

    /// As if the tenant `except` held nothing.
    pub(super) fn bins(&self, except: Option<&TenantName>) -> Vec<Bin<'_>> {
        self.bins_of(|_| true, except)
    }

    /// Memory that is taken on one compute instance is gone from its siblings too, so each of
    /// those comes along with a card that `is_wanted`.
    pub(super) fn bins_of(
        &self,
        is_wanted: impl Fn(&Card) -> bool,
        except: Option<&TenantName>,
    ) -> Vec<Bin<'_>> {
        let mut grants = HashMap::<_, Vec<_>>::new();
        let others = self.records().filter(|it| Some(&it.name.0) != except);
        for record in others.filter(|record| !record.is_a_users_own()) {
            for grant in &record.gpus {
                grants.entry(grant.gpu.0).or_default().push((record, grant));
            }
        }
        let is_needed = |card: &&Card| {
            is_wanted(card)
                || self.cards.iter().any(|it| it.shares_memory_with(card) && is_wanted(it))
        };
        let alone: Vec<_> = (self.cards.iter().filter(is_needed))
            .map(|card| self.bin_alone(card, grants.remove(&card.uuid).unwrap_or_default(), except))
            .collect();
        let mut bins = alone.clone();
        for bin in &mut bins {
            for other in alone.iter().filter(|other| other.card.shares_memory_with(bin.card)) {
                let taken =
                    |left| Amount { memory: other.whole.less(left).memory, ..Amount::default() };
                bin.reclaimable = bin.reclaimable.less(taken(other.reclaimable));
                bin.ungranted = bin.ungranted.less(taken(other.ungranted));
                bin.free = bin.free.less(taken(other.free));
            }
        }
        bins
    }

    fn bin_alone<'a>(
        &self,
        card: &'a Card,
        grants: Vec<(&GrantRecord, &GpuGrant)>,
        except: Option<&TenantName>,
    ) -> Bin<'a> {
        let usable = self.usable(card);
        let whole = Amount::whole(usable);
        let (mut reclaimable, mut ungranted) = (whole, whole);
        let mut swappable = Vec::new();
        for (record, grant) in grants {
            let (limits, is_lasting) = (grant.limits(), record.kind != Kind::Job);
            let taken = Amount::of(&limits, usable);
            ungranted = ungranted.less(taken);
            if is_lasting {
                reclaimable = reclaimable.less(taken);
            }
            if limits.is_swappable() {
                swappable.push(SwappableGrant { name: record.name.0.clone(), limits, is_lasting });
            }
        }
        let tenants = self.tenants_on(card);
        let (mut beyond_grants, mut is_in_use) = (self.unmanaged(card, &tenants), false);
        let (mut users, mut shared) = (Vec::new(), Bytes(0));
        for TenantSnapshot { tenant, used, processes, .. } in &tenants {
            if Some(&tenant.name) == except {
                is_in_use |= !processes.is_empty();
                continue;
            }
            let taken = tenant.reserved().map(|it| Amount::of(&it, usable)).unwrap_or_default();
            if let Some(user) = tenant.user.filter(|_| tenant.is_present) {
                users.push(user);
                ungranted = ungranted.less(taken);
                if let Some(limits) = tenant.grant.filter(Limits::is_swappable) {
                    let name = tenant.name.clone();
                    swappable.push(SwappableGrant { name, limits, is_lasting: false });
                }
            }
            let mut resident = *used;
            if tenant.limits.is_swappable() && !tenant.is_away() {
                let stuck = processes.iter().filter(|process| process.swap.obstacle.is_some());
                resident = stuck.map(|process| process.swap.on_card(process.held)).sum();
                let wanted = tenant.limits.quota(usable).map_or(*used, |_| tenant.quota.max(*used));
                shared = shared.saturating_add(wanted.saturating_sub(resident));
            }
            beyond_grants = beyond_grants.saturating_add(resident.saturating_sub(taken.memory));
        }
        let free = ungranted.less(Amount { memory: beyond_grants, ..Amount::default() });
        Bin { card, whole, reclaimable, ungranted, free, is_in_use, users, swappable, shared }
    }

    /// What processes outside the table hold, beyond the reserve, which is there for such as them.
    fn unmanaged(&self, card: &Card, tenants: &[TenantSnapshot]) -> Bytes {
        let listed = self.nvml.processes(card).unwrap_or_default();
        let ours: Vec<_> = tenants.iter().flat_map(|tenant| &tenant.processes).collect();
        let pids: HashSet<_> =
            ours.iter().filter(|it| it.shares_pid_namespace).map(|it| it.pid).collect();
        let unmanaged: Bytes =
            listed.iter().filter(|it| !pids.contains(&it.pid)).filter_map(|it| it.used).sum();
        // NVML knows a tenant in a container by another PID.
        let all: Bytes = listed.iter().filter_map(|process| process.used).sum();
        let unexplained = all.saturating_sub(ours.iter().map(|it| it.swap.on_card(it.held)).sum());
        unmanaged.min(unexplained).saturating_sub(self.config.reserve)
    }

    pub fn gpus(&self) -> Vec<GpuView> {
        self.bins(None).iter().map(|bin| self.gpu_view(bin)).collect()
    }

    pub(super) fn gpu_view(&self, bin: &Bin) -> GpuView {
        let card = bin.card;
        let bytes = |amount: Amount| card.memory.map(|_| amount.memory.0);
        GpuView {
            uuid: card.id.clone(),
            index: card.index,
            name: card.name.clone(),
            memory_bytes: card.memory.map(|memory| memory.0),
            usable_bytes: bytes(bin.whole),
            ungranted_bytes: bytes(bin.ungranted),
            free_bytes: bytes(bin.free),
            swappable_bytes: bin.shared.0,
            free_compute: bin.free.compute.as_f64(),
            is_awaited: self.queue.awaited.contains(&card.uuid),
        }
    }
}
