//! Reading what the job's tenant uses of each GPU from the table.

use anyhow::{Context, Result};
use gpufrac_host::snapshot::counter_increase;
use gpufrac_policy::{Bytes, GpuUuid, Grants, Share, TenantKey, TenantName};
use gpufrac_settings::{Settings, declared_tenant};
use gpufrac_table::{Counters, Folder, GpuSnapshot, Totals, current_uid};
use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

const SECOND: Duration = Duration::from_secs(1);
/// JAX takes 75% of what it sees, vLLM about 90% and TensorFlow nearly all.
const PREALLOCATED_PART: f64 = 0.7;
/// vLLM's cache comes after its weights, so the part taken at once can be much less.
const PREALLOCATED_STEP: f64 = 0.3;

/// What the job did on one GPU.
#[derive(Clone, Debug, Default)]
pub struct Measured {
    pub card: Bytes,
    /// What a fraction is a part of.
    pub usable: Bytes,
    /// The size of the GPU that it saw, where known.
    pub seen: Option<Bytes>,
    pub peak: Bytes,
    pub preallocates: bool,
    /// From its first use of this GPU to its last process's exit.
    pub seconds: f64,
    pub gpu_seconds: f64,
    /// Its GPU time in its busiest second, if it ran for one.
    pub busiest_share: Option<f64>,
    pub throttled_seconds: f64,
    /// The ceiling that it couldn't shed, if any.
    pub limit: Option<Share>,
    pub neighbours_gpu_seconds: f64,
    /// The tenant that it had to join, if that had other processes, which are measured with it.
    pub joined: Option<TenantName>,
}

pub struct Meter {
    folder: Folder,
    grants: Grants,
    /// What the job's processes declare, and the tenant that this puts them in.
    declared: TenantKey,
    tenant: TenantKey,
    gpus: BTreeMap<GpuUuid, Gauge>,
    last_read: Instant,
}

#[derive(Default)]
struct Gauge {
    /// From before the job, when a tenant that it has to join may have left peaks of its own.
    first: Counters,
    accounts: BTreeMap<TenantKey, Totals>,
    arrived: Option<Instant>,
    was_present: bool,
    /// The last second's readings of GPU seconds and memory.
    recent: VecDeque<(Instant, f64, Bytes)>,
    /// The most memory that it gained within a second.
    step: Bytes,
    /// Readings since it first held most of what it sees, and those in which it still did.
    since_full: u64,
    full: u64,
    measured: Measured,
}

impl Meter {
    /// Call it before the job starts, with the job's settings.
    pub fn new(folder: &Folder, settings: &Settings) -> Result<Self> {
        let grants = folder.grants()?.unwrap_or_default();
        let (declared, name) = declared_tenant(settings).context("the job has no tenant")?;
        let tenant =
            grants.tenant_for(current_uid(), Some(&name)).map_or(declared, TenantKey::granted);
        let mut gpus = BTreeMap::new();
        for gpu in folder.gpus()? {
            let (first, table) =
                (folder.counters(gpu)?, folder.snapshot(gpu, None, &grants, None)?);
            let joined = (table.tenants.into_iter())
                .find(|entry| entry.tenant.key == tenant && !entry.processes.is_empty())
                .map(|entry| entry.tenant.name);
            let (accounts, measured) =
                (first.accounts.clone(), Measured { joined, ..Measured::default() });
            gpus.insert(gpu, Gauge { first, accounts, measured, ..Gauge::default() });
        }
        let (folder, last_read) = (folder.clone(), Instant::now());
        Ok(Self { folder, grants, declared, tenant, gpus, last_read })
    }

    /// A table that can't be read just now must not end the job, so it is passed over.
    pub fn read(&mut self) {
        let (before, now) = (self.last_read, Instant::now());
        self.last_read = now;
        for gpu in self.folder.gpus().unwrap_or_default() {
            let Ok(counters) = self.folder.counters(gpu) else { continue };
            let gauge = self.gpus.entry(gpu).or_default();
            gauge.note_peak(&counters, self.declared);
            if gauge.measured.peak.0 > 0 {
                if let Ok(Some(grants)) = self.folder.grants() {
                    self.grants = grants;
                }
                let Ok(table) = self.folder.snapshot(gpu, None, &self.grants, None) else {
                    continue;
                };
                gauge.note_time(&counters, self.tenant, now - before);
                gauge.note_presence(&table, self.tenant, before, now);
            }
            gauge.accounts = counters.accounts;
        }
    }

    /// The GPUs that the job used.
    pub fn finish(self) -> Vec<(GpuUuid, Measured)> {
        let used = self.gpus.into_iter().filter(|(_, gauge)| gauge.arrived.is_some());
        used.map(|(gpu, gauge)| (gpu, gauge.finish())).collect()
    }
}

impl Gauge {
    fn note_peak(&mut self, counters: &Counters, key: TenantKey) {
        for (index, slot) in counters.slots.iter().enumerate().filter(|(_, slot)| slot.key == key) {
            let first = self.first.slots.get(index).filter(|first| first.key == key);
            let stale = first.map(|first| first.peak.max(first.former_peak));
            let own = Some(slot.peak).filter(|_| first.is_none_or(|first| first.pid != slot.pid));
            let former = Some(slot.former_peak).filter(|former| Some(*former) > stale);
            self.measured.peak = self.measured.peak.max(own.max(former).unwrap_or_default());
        }
    }

    fn note_time(&mut self, counters: &Counters, tenant: TenantKey, elapsed: Duration) {
        let growth = |now: u64, before: u64| counter_increase(before, now, elapsed) as f64 / 1e9;
        for (key, now) in &counters.accounts {
            let before = self.accounts.get(key).copied().unwrap_or_default();
            let gpu_seconds = growth(now.gpu_time_ns, before.gpu_time_ns);
            if *key == tenant {
                self.measured.gpu_seconds += gpu_seconds;
                self.measured.throttled_seconds += growth(now.throttled_ns, before.throttled_ns);
            } else if self.was_present {
                self.measured.neighbours_gpu_seconds += gpu_seconds;
            }
        }
    }

    fn note_presence(
        &mut self,
        table: &GpuSnapshot,
        tenant: TenantKey,
        before: Instant,
        now: Instant,
    ) {
        let entry = (table.tenants.iter())
            .find(|entry| entry.tenant.key == tenant && !entry.processes.is_empty());
        let measured = &mut self.measured;
        (measured.card, measured.usable) = (table.card, table.usable);
        if self.arrived.is_none() {
            // For a job that has gone already.
            measured.seen = table.ungranted_memory.filter(|_| entry.is_none());
            self.recent.push_back((before, 0.0, Bytes(0)));
        }
        let previous = self.recent.back().map_or(0.0, |(_, gpu_seconds, _)| *gpu_seconds);
        let has_worked = measured.gpu_seconds > previous || self.arrived.is_none();
        // It came some time after the last reading.
        let arrived = *self.arrived.get_or_insert(before);
        if entry.is_some() || self.was_present || has_worked {
            measured.seconds = (now - arrived).as_secs_f64();
        }
        self.was_present = entry.is_some();

        let used = entry.map_or(Bytes(0), |entry| entry.used);
        self.recent.push_back((now, measured.gpu_seconds, used));
        while self.recent.get(1).is_some_and(|(then, ..)| now - *then >= SECOND) {
            self.recent.pop_front();
        }
        let (then, gpu_seconds, held) = self.recent[0];
        self.step = self.step.max(used.saturating_sub(held));
        if now - then >= SECOND {
            let share = (measured.gpu_seconds - gpu_seconds) / (now - then).as_secs_f64();
            measured.busiest_share =
                Some(share.min(1.0).max(measured.busiest_share.unwrap_or(0.0)));
        }
        if let Some(entry) = entry {
            measured.seen = Some(entry.tenant.quota);
            measured.limit = entry.tenant.limits.limit().filter(|limit| *limit < Share::WHOLE);
            let is_full = used.0 as f64 >= PREALLOCATED_PART * entry.tenant.quota.0 as f64;
            self.full += u64::from(is_full);
            self.since_full += u64::from(self.full > 0);
        }
    }

    /// A job that preallocates takes most of what it sees, at once, and keeps it.
    fn finish(self) -> Measured {
        let seen = self.measured.seen.unwrap_or(self.measured.card);
        let is_sudden = self.step.0 as f64 >= PREALLOCATED_STEP * seen.0 as f64;
        Measured { preallocates: is_sudden && 2 * self.full > self.since_full, ..self.measured }
    }
}
