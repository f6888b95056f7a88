//! The capacity that each GPU has left.

use super::Registry;
use gpufrac_api::{GpuView, Kind};
use gpufrac_host::Card;
use gpufrac_policy::placement::Amount;
use gpufrac_policy::{Bytes, Limits, TenantName};
use gpufrac_store::GpuGrant;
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
    /// Less the memory that processes hold beyond their grants or without one.
    pub free: Amount,
    /// The tenant that was left out of these figures has a process here.
    pub is_in_use: bool,
    /// Those whose own tenants are set aside here.
    pub users: Vec<u32>,
}

impl Bin<'_> {
    pub fn need(&self, limits: &Limits) -> Amount {
        Amount::of(limits, self.whole.memory)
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
                grants.entry(grant.gpu.0).or_default().push((record.kind, grant));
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
        grants: Vec<(Kind, &GpuGrant)>,
        except: Option<&TenantName>,
    ) -> Bin<'a> {
        let usable = self.usable(card);
        let whole = Amount::whole(usable);
        let (mut reclaimable, mut ungranted) = (whole, whole);
        for (kind, grant) in grants {
            let taken = Amount::of(&grant.limits(), usable);
            ungranted = ungranted.less(taken);
            if kind != Kind::Job {
                reclaimable = reclaimable.less(taken);
            }
        }
        let tenants = self.tenants_on(card);
        let (mut beyond_grants, mut is_in_use) = (self.unmanaged(card, &tenants), false);
        let mut users = Vec::new();
        for TenantSnapshot { tenant, used, processes, .. } in &tenants {
            if Some(&tenant.name) == except {
                is_in_use |= !processes.is_empty();
                continue;
            }
            let taken = tenant.reserved().map(|it| Amount::of(&it, usable)).unwrap_or_default();
            if let Some(user) = tenant.user.filter(|_| tenant.is_present) {
                users.push(user);
                ungranted = ungranted.less(taken);
            }
            beyond_grants = beyond_grants.saturating_add(used.saturating_sub(taken.memory));
        }
        let free = ungranted.less(Amount { memory: beyond_grants, ..Amount::default() });
        Bin { card, whole, reclaimable, ungranted, free, is_in_use, users }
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
        let unexplained = all.saturating_sub(ours.iter().map(|process| process.held).sum());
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
            free_compute: bin.free.compute.as_f64(),
            is_awaited: self.queue.awaited.contains(&card.uuid),
        }
    }
}
