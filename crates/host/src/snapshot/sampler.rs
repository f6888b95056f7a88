//! Taking one snapshot, from whichever of the table and NVML is there.

use super::rates::Counters;
use super::recent::Recent;
use super::totals::MonotonicTotals;
use super::{DaemonStatus, GpuStatus, Snapshot, VERSION, processes, tenant};
use crate::nvml::Watts;
use crate::{Card, Nvml};
use anyhow::{Result, anyhow};
use gpufrac_api::daemon_pid;
use gpufrac_policy::{GpuUuid, Grants};
use gpufrac_table::{Folder, GpuSnapshot, now_ns};
use std::collections::{BTreeMap, BTreeSet};

/// Each GPU's part of the table, or why it can't be read. A GPU that is left out has none.
pub type Tables = BTreeMap<GpuUuid, Result<GpuSnapshot, String>>;

pub struct Sample {
    pub snapshot: Snapshot,
    /// What its rates are measured from.
    baseline: Option<Counters>,
    /// For measuring a later snapshot from.
    pub counters: Counters,
    /// What the snapshot was made from.
    pub tables: Tables,
}

pub struct Sampler {
    pub folder: Folder,
    /// The grants' labels, and the counters that rates are measured from.
    pub recent: Recent,
    /// As NVML last listed them.
    cards: Vec<Card>,
    totals: BTreeMap<GpuUuid, MonotonicTotals>,
}

impl Sampler {
    pub fn new(folder: Folder) -> Self {
        Self { folder, recent: Recent::default(), cards: Vec::new(), totals: BTreeMap::new() }
    }

    /// With no `nvml` it reads the table alone. Rates are measured from `since`, if it is given.
    pub fn take(
        &mut self,
        nvml: Option<&Result<Nvml>>,
        since: Option<&Counters>,
    ) -> Result<Sample> {
        let baseline = since.or(self.recent.baseline()).cloned();
        let nvml_error = nvml.and_then(|nvml| self.list_cards(nvml).err());
        let nvml = nvml.and_then(|nvml| nvml.as_ref().ok());
        let grants = self.folder.grants()?.unwrap_or_default();
        let granted = grants.entries.iter().map(|grant| grant.gpu);
        let mut unlisted: BTreeSet<_> = granted.chain(self.folder.gpus()?).collect();
        let cards = self.cards.clone();
        unlisted.retain(|uuid| cards.iter().all(|card| card.uuid != *uuid));

        let counters = Counters::at(now_ns());
        let snapshot = Snapshot {
            version: VERSION,
            folder: self.folder.path().to_string_lossy().into(),
            daemon: daemon_pid(&self.folder).map(|pid| DaemonStatus { pid }),
            interval_seconds: baseline.as_ref().map(|then| then.age(counters.at_ns).as_secs_f64()),
            nvml_error: nvml_error.map(|error| format!("{error:#}")),
            gpus: Vec::new(),
        };
        let mut sample = Sample { snapshot, baseline, counters, tables: Tables::new() };
        let listed = cards.iter().map(|card| (card.uuid, Some(card)));
        for (uuid, card) in listed.chain(unlisted.into_iter().map(|uuid| (uuid, None))) {
            let gpu = self.gpu(uuid, card, nvml, &grants, &mut sample);
            // A MIG device that was destroyed leaves its file behind.
            let is_gone = card.is_none() && !cards.is_empty();
            if !is_gone || gpu.error.is_some() || !gpu.tenants.is_empty() {
                sample.snapshot.gpus.push(gpu);
            }
        }
        Ok(sample)
    }

    /// Anew each time, since MIG devices come and go.
    fn list_cards(&mut self, nvml: &Result<Nvml>) -> Result<()> {
        self.cards = nvml.as_ref().map_err(|error| anyhow!("{error:#}"))?.cards()?;
        Ok(())
    }

    fn gpu(
        &mut self,
        uuid: GpuUuid,
        card: Option<&Card>,
        nvml: Option<&Nvml>,
        grants: &Grants,
        Sample { baseline, counters, tables, .. }: &mut Sample,
    ) -> GpuStatus {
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
        counters.insert(&id, table);
        for entry in &table.tenants {
            let rates = baseline.as_ref().and_then(|it| counters.rates(it, &id, entry.tenant.key));
            let mut status = tenant::status(entry, table, rates);
            if let Some(labels) = self.recent.labels.get(&status.name).filter(|_| status.is_granted)
            {
                status.labels.clone_from(labels);
            }
            gpu.tenants.push(status);
        }
        self.totals.entry(uuid).or_default().accumulate(&mut gpu, table, counters.at_ns);
        if let Some(listed) = listed {
            processes::attribute(&mut gpu, listed);
        }
        gpu
    }
}
