//! Taking snapshots, from whichever of the table and NVML is there.

use super::{DaemonStatus, GpuStatus, Snapshot, VERSION, processes, tenant};
use crate::presence::daemon_pid;
use crate::{Card, Nvml};
use anyhow::Result;
use gpufrac_policy::{GpuUuid, Grants, TenantKey};
use gpufrac_table::Folder;
use std::collections::{BTreeSet, HashMap};
use std::time::Instant;

/// Each tenant's GPU time in nanoseconds, and when it was read.
type Readings = HashMap<(GpuUuid, TenantKey), (u64, Instant)>;

/// Only reads. Shares received are measured from each snapshot to the next.
pub struct Observer {
    folder: Folder,
    driver: Result<(Nvml, Vec<Card>)>,
    last_taken: Option<Instant>,
    readings: Readings,
}

impl Observer {
    pub fn new(folder: Folder, nvml: Result<Nvml>) -> Self {
        let driver = nvml.and_then(|nvml| nvml.cards().map(|cards| (nvml, cards)));
        Self { folder, driver, last_taken: None, readings: Readings::new() }
    }

    pub fn snapshot(&mut self) -> Result<Snapshot> {
        let grants = self.folder.grants()?.unwrap_or_default();
        let cards = self.driver.as_ref().map_or(&[][..], |(_, cards)| cards);
        let granted = grants.entries.iter().map(|grant| grant.gpu);
        let mut unlisted: BTreeSet<_> = granted.chain(self.folder.gpus()?).collect();
        unlisted.retain(|uuid| cards.iter().all(|card| card.uuid != *uuid));

        let (now, mut readings) = (Instant::now(), Readings::new());
        let gpus = (cards.iter().map(|card| (card.uuid, Some(card))))
            .chain(unlisted.into_iter().map(|uuid| (uuid, None)))
            .map(|(uuid, card)| self.gpu(uuid, card, &grants, &mut readings))
            .collect();
        self.readings = readings;
        Ok(Snapshot {
            version: VERSION,
            folder: self.folder.path().to_string_lossy().into(),
            daemon: daemon_pid(&self.folder).map(|pid| DaemonStatus { pid }),
            interval_seconds: self.last_taken.replace(now).map(|last| (now - last).as_secs_f64()),
            nvml_error: self.driver.as_ref().err().map(|error| format!("{error:#}")),
            gpus,
        })
    }

    fn gpu(
        &self,
        uuid: GpuUuid,
        card: Option<&Card>,
        grants: &Grants,
        readings: &mut Readings,
    ) -> GpuStatus {
        let memory = card.and_then(|card| card.memory);
        let mut gpu = GpuStatus {
            uuid: card.map_or_else(|| uuid.to_string(), |card| card.id.clone()),
            index: card.map(|card| card.index),
            name: card.map(|card| card.name.clone()),
            memory_bytes: memory.map(|memory| memory.0),
            reserve_bytes: grants.reserve.0,
            ..GpuStatus::default()
        };
        // NVML first: a tenant joins the table before it has a context, so none looks unmanaged.
        let nvml = self.driver.as_ref().ok().zip(card);
        let listed = nvml.and_then(|((nvml, _), card)| nvml.processes(card).ok());
        let table = match self.folder.snapshot(uuid, memory, grants, None) {
            Ok(table) => table,
            Err(error) => return GpuStatus { error: Some(error.to_string()), ..gpu },
        };
        let now = Instant::now();
        gpu.memory_bytes = Some(table.card.0).filter(|bytes| *bytes > 0);
        gpu.shares_are_weights = table.shares_are_weights;
        for entry in &table.tenants {
            let key = (uuid, entry.tenant.key);
            readings.insert(key, (entry.gpu_time_ns, now));
            let received = self.readings.get(&key).and_then(|(earlier_ns, then)| {
                let share = entry.gpu_time_ns.checked_sub(*earlier_ns)? as f64
                    / (now - *then).as_nanos() as f64;
                // Work is billed in batches, so a short interval can hold more than its length.
                Some(share.min(1.0))
            });
            gpu.tenants.push(tenant::status(entry, &table, received));
        }
        if let Some(listed) = listed {
            processes::match_up(&mut gpu, listed);
        }
        gpu
    }
}
