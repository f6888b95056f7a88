//! Taking one snapshot, from whichever of the table and NVML is there.

use super::processes::Logins;
use super::rates::{Counters, idle_time};
use super::recent::Recent;
use super::totals::MonotonicTotals;
use super::{DaemonStatus, GpuStatus, Snapshot, VERSION, processes, queue, tenant};
use crate::bin::{Bin, NamedGrant, Outlook, unmanaged};
use crate::nvml::Watts;
use crate::{Card, Nvml};
use anyhow::{Result, anyhow};
use gpufrac_api::daemon_pid;
use gpufrac_policy::{GpuUuid, Grants, TenantName};
use gpufrac_table::{Folder, GpuSnapshot, now_ns};
use std::collections::{BTreeMap, BTreeSet, HashMap};

/// Each GPU's part of the table, or why it can't be read. A GPU that is left out has none.
pub type Tables = BTreeMap<GpuUuid, Result<GpuSnapshot, String>>;

pub struct Sample {
    pub snapshot: Snapshot,
    /// For measuring a later snapshot from.
    pub counters: Counters,
    /// What the snapshot was made from.
    pub tables: Tables,
}

pub struct Sampler {
    pub folder: Folder,
    /// As NVML last listed them.
    cards: Vec<Card>,
    totals: BTreeMap<GpuUuid, MonotonicTotals>,
}

/// What the GPUs of one sample have in common.
struct Pass<'a> {
    nvml: Option<&'a Nvml>,
    grants: &'a Grants,
    /// Of the grants that are for one user.
    owners: HashMap<&'a TenantName, u32>,
    recent: &'a Recent,
    /// What rates are measured from.
    baseline: Option<&'a Counters>,
    logins: Logins,
    counters: Counters,
    tables: Tables,
    bins: Vec<Bin<'a>>,
}

impl Sampler {
    pub fn new(folder: Folder) -> Self {
        Self { folder, cards: Vec::new(), totals: BTreeMap::new() }
    }

    /// With no `nvml` it reads the table alone. Rates are measured from `since`, if it is given.
    pub fn take(
        &mut self,
        nvml: Option<&Result<Nvml>>,
        recent: &Recent,
        since: Option<&Counters>,
    ) -> Result<Sample> {
        let nvml_error = nvml.and_then(|nvml| self.list_cards(nvml).err());
        let grants = self.folder.grants()?.unwrap_or_default();
        let granted = grants.entries.iter().map(|grant| grant.gpu);
        let mut unlisted: BTreeSet<_> = granted.chain(self.folder.gpus()?).collect();
        let cards = self.cards.clone();
        unlisted.retain(|uuid| cards.iter().all(|card| card.uuid != *uuid));

        let mut pass = Pass {
            nvml: nvml.and_then(|nvml| nvml.as_ref().ok()),
            grants: &grants,
            owners: grants
                .entries
                .iter()
                .filter_map(|it| Some((&it.name, it.owner_uid?)))
                .collect(),
            recent,
            baseline: since.or(recent.baseline()),
            logins: Logins::default(),
            counters: Counters::at(now_ns()),
            tables: Tables::new(),
            bins: Vec::new(),
        };
        let interval = pass.baseline.map(|then| then.age(pass.counters.at_ns));
        let mut snapshot = Snapshot {
            version: VERSION,
            folder: self.folder.path().to_string_lossy().into(),
            daemon: daemon_pid(&self.folder).map(|pid| DaemonStatus { pid }),
            interval_seconds: interval.map(|interval| interval.as_secs_f64()),
            nvml_error: nvml_error.map(|error| format!("{error:#}")),
            gpus: Vec::new(),
            queue: nvml.and_then(|_| queue::read(&self.folder)),
        };
        let listed = cards.iter().map(|card| (card.uuid, Some(card)));
        for (uuid, card) in listed.chain(unlisted.into_iter().map(|uuid| (uuid, None))) {
            let gpu = self.gpu(uuid, card, &mut pass);
            // A MIG device that was destroyed leaves its file behind.
            let is_gone = card.is_none() && !cards.is_empty();
            if !is_gone || gpu.error.is_some() || !gpu.tenants.is_empty() {
                snapshot.gpus.push(gpu);
            }
        }
        Bin::share_memory(&mut pass.bins);
        let awaited: BTreeSet<_> =
            snapshot.queue.iter().flatten().flat_map(|it| &it.awaits).collect();
        for bin in pass.bins.iter().filter(|_| snapshot.daemon.is_some()) {
            if let Some(gpu) = snapshot.gpus.iter_mut().find(|gpu| gpu.uuid == bin.card.id) {
                let free = bin.grantable();
                gpu.grantable_bytes = bin.card.memory.map(|_| free.memory.0);
                gpu.grantable_share = Some(free.compute.as_f64());
                gpu.is_awaited = awaited.contains(&bin.card.uuid);
            }
        }
        Ok(Sample { snapshot, counters: pass.counters, tables: pass.tables })
    }

    /// Anew each time, since MIG devices come and go.
    fn list_cards(&mut self, nvml: &Result<Nvml>) -> Result<()> {
        self.cards = nvml.as_ref().map_err(|error| anyhow!("{error:#}"))?.cards()?;
        Ok(())
    }

    fn gpu<'a>(&mut self, uuid: GpuUuid, card: Option<&'a Card>, pass: &mut Pass<'a>) -> GpuStatus {
        let Pass { nvml, grants, owners, recent, baseline, logins, counters, tables, bins } = pass;
        let memory = card.and_then(|card| card.memory);
        let power = nvml.zip(card).and_then(|(nvml, card)| nvml.power(card.index).ok());
        let power = power.unwrap_or_default();
        let mut gpu = GpuStatus {
            uuid: card.map_or_else(|| uuid.to_string(), |card| card.id.clone()),
            index: card.map(|card| card.index),
            name: card.map(|card| card.name.clone()),
            memory_bytes: memory.map(|memory| memory.0),
            reserve_bytes: grants.reserve.0,
            power_watts: power.draw.map(Watts::as_f64),
            power_limit_watts: power.limit.map(Watts::as_f64),
            ..GpuStatus::default()
        };
        // NVML first: a tenant joins the table before it has a context, so none looks unmanaged.
        let listed = nvml.zip(card).and_then(|(nvml, card)| nvml.processes(card).ok());
        let read = self.folder.snapshot(uuid, memory, grants, None).map_err(|it| it.to_string());
        let table = match &*tables.entry(uuid).or_insert(read) {
            Ok(table) => table,
            Err(error) => return GpuStatus { error: Some(error.clone()), ..gpu },
        };
        gpu.memory_bytes = Some(table.card.0).filter(|bytes| *bytes > 0);
        gpu.shares_are_weights = table.shares_are_weights;
        let id = uuid.to_string();
        counters.insert(&id, table, *baseline);
        for entry in &table.tenants {
            let rates = baseline.and_then(|it| counters.rates(it, &id, entry.tenant.key));
            let mut status = tenant::status(entry, table, rates);
            let uid = match entry.tenant.grant {
                Some(_) => owners.get(&entry.tenant.name).copied(),
                None => entry.processes.first().map(|process| process.owner_uid),
            };
            status.user = uid.map(|uid| logins.of(uid));
            status.idle_seconds = idle_time(*baseline, &id, entry).map(|idle| idle.as_secs_f64());
            if let Some(labels) = recent.labels.get(&status.name).filter(|_| status.is_granted) {
                status.labels.clone_from(labels);
            }
            gpu.tenants.push(status);
        }
        self.totals.entry(uuid).or_default().accumulate(&mut gpu, table, counters.at_ns);
        if let Some(card) = card.filter(|_| nvml.is_some()) {
            let named = grants.entries.iter().filter(|it| it.gpu == uuid && it.user().is_none());
            let named =
                named.map(|it| NamedGrant { name: &it.name, limits: it.limits, is_lasting: true });
            let (_, others) = unmanaged(listed.as_deref().unwrap_or_default(), &table.tenants);
            let holders = (&table.tenants[..], others);
            bins.push(Bin::new(card, grants.reserve, named, holders, Outlook::default()));
        }
        if let Some(listed) = listed {
            processes::attribute(&mut gpu, listed);
        }
        gpu
    }
}
