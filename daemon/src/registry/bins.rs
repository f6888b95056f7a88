//! Reading the GPUs, and making bins of them to place grants in.

use super::Registry;
use gpufrac_api::{GpuView, Kind};
use gpufrac_host::Card;
use gpufrac_host::bin::{self, Bin, NamedGrant, Outlook};
use gpufrac_host::snapshot::Activity;
use gpufrac_policy::placement::{Amount, Load};
use gpufrac_policy::{Bytes, TenantKey, TenantName};
use gpufrac_store::GrantRecord;
use gpufrac_table::{TenantSnapshot, now_ms};
use std::collections::{HashMap, HashSet};

/// Time to import a framework and load a model. Until then, a quiet job may be about to be busy.
const WARM_UP_MS: u64 = 60_000;

/// Who is on one GPU just now.
pub struct Reading<'a> {
    pub card: &'a Card,
    pub tenants: Vec<TenantSnapshot>,
    /// One for each of `tenants`.
    pub activity: Vec<Activity>,
    /// How many processes are outside the table, and what they hold.
    unmanaged: (usize, Bytes),
}

impl Reading<'_> {
    fn load(&self, new_jobs: &HashSet<&TenantName>) -> Load {
        let share = |(entry, activity): (&TenantSnapshot, &Activity)| {
            if entry.tenant.grant.is_some() && new_jobs.contains(&entry.tenant.name) {
                return None;
            }
            activity.received.or(entry.processes.is_empty().then_some(0.0))
        };
        let tenants = self.tenants.iter().zip(&self.activity).map(share);
        Load::of(&Vec::from_iter(tenants.chain(std::iter::repeat_n(None, self.unmanaged.0))))
    }
}

impl Registry {
    pub(super) fn usable(&self, card: &Card) -> Bytes {
        bin::usable(card, self.config.reserve)
    }

    /// The tenants that the table lists. A damaged table has none, since none can join it.
    pub(super) fn tenants_on(&self, card: &Card) -> Vec<TenantSnapshot> {
        let table = self.folder.snapshot(card.uuid, card.memory, &self.published, None);
        table.map(|table| table.tenants).unwrap_or_default()
    }

    /// Memory that is taken on one compute instance is gone from its siblings too, so each of
    /// those comes along with a card that `is_wanted`.
    pub(super) fn read(&self, is_wanted: impl Fn(&Card) -> bool) -> Vec<Reading<'_>> {
        let is_needed = |card: &&Card| {
            is_wanted(card)
                || self.cards.iter().any(|it| it.shares_memory_with(card) && is_wanted(it))
        };
        let recent = self.monitor.recent();
        let read = |card| {
            let tenants = self.tenants_on(card);
            let unmanaged =
                bin::unmanaged(&self.nvml.processes(card).unwrap_or_default(), &tenants);
            Reading { card, activity: recent.activity(card.uuid, &tenants), tenants, unmanaged }
        };
        self.cards.iter().filter(is_needed).map(read).collect()
    }

    /// As if the tenant `except` held nothing.
    pub(super) fn bins(&self, except: Option<&TenantName>) -> Vec<Bin<'_>> {
        self.bins_from(&self.read(|_| true), Outlook { except, ..Outlook::default() })
    }

    /// For placing `record`. Only a job may borrow the room of dormant tenants, since a job ends.
    pub(super) fn bins_for(
        &self,
        record: &GrantRecord,
        is_wanted: impl Fn(&Card) -> bool,
    ) -> Vec<Bin<'_>> {
        let readings = self.read(is_wanted);
        let dormant = if record.kind == Kind::Job { self.dormant(&readings) } else { Vec::new() };
        let except = Some(&record.name.0);
        self.bins_from(&readings, Outlook { except, ended: &[], dormant: &dormant })
    }

    pub(super) fn bins_from<'a>(&self, readings: &[Reading<'a>], outlook: Outlook) -> Vec<Bin<'a>> {
        let is_gone = |record: &GrantRecord| {
            let has_ended = || outlook.ended.contains(&TenantKey::granted(&record.name.0));
            Some(&record.name.0) == outlook.except
                || (!outlook.ended.is_empty() && has_ended() && self.goes_when_evicted(record))
        };
        let (mut grants, mut new_jobs, now) =
            (HashMap::<_, Vec<_>>::new(), HashSet::new(), now_ms());
        for record in
            self.records().chain(&self.allocated).filter(|it| !it.is_a_users_own() && !is_gone(it))
        {
            let (name, is_lasting) =
                (&record.name.0, !matches!(record.kind, Kind::Job | Kind::Slurm));
            if record.since_ms.is_some_and(|since| now.saturating_sub(since) < WARM_UP_MS) {
                new_jobs.insert(name);
            }
            for grant in &record.gpus {
                let named = NamedGrant { name, limits: grant.limits(), is_lasting };
                grants.entry(grant.gpu.0).or_default().push(named);
            }
        }
        let bin = |reading: &Reading<'a>| {
            let grants = grants.remove(&reading.card.uuid).unwrap_or_default();
            let holders = (&reading.tenants[..], reading.unmanaged.1);
            let mut bin = Bin::new(reading.card, self.config.reserve, grants, holders, outlook);
            bin.load = reading.load(&new_jobs);
            bin
        };
        let mut bins: Vec<_> = readings.iter().map(bin).collect();
        Bin::share_memory(&mut bins);
        bins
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
            is_awaited: self.queue.awaited().contains(&card.uuid),
        }
    }
}
