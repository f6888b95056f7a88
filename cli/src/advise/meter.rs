//! Reading what the job's tenant uses of each GPU from the table.

use super::limit::Limit;
use anyhow::Result;
use gpufrac_host::Card;
use gpufrac_host::snapshot::counter_increase;
use gpufrac_policy::{
    Bytes, Declaration, Gpu, GpuUuid, Grants, Mode, Share, Source, TenantKey, TenantName,
};
use gpufrac_settings::{Settings, identify};
use gpufrac_table::{Counters, Folder, GpuSnapshot, RefusalCause, Totals};
use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

const SECOND: Duration = Duration::from_secs(1);
/// JAX takes 75% of what it sees, vLLM about 90% and TensorFlow nearly all.
const PREALLOCATED_PART: f64 = 0.7;
/// vLLM's cache comes after its weights, so the part taken at once can be much less.
const PREALLOCATED_STEP: f64 = 0.3;
/// More GPU time than a job can have queued when it is refused.
const CARRIED_ON_SECONDS: f64 = 0.25;

/// What the job did on one GPU.
#[derive(Clone, Debug, Default)]
pub struct Measured {
    pub card: Bytes,
    /// What a fraction is a part of.
    pub usable: Bytes,
    /// What `--memory` comes to here.
    pub asked: Option<Bytes>,
    /// The size of the GPU that it saw.
    pub seen: Option<Limit>,
    pub refusals: Refusals,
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

#[derive(Clone, Debug, Default)]
pub struct Refusals {
    pub count: u64,
    pub last: Option<LastRefusal>,
    /// The job's GPU time as of the last.
    gpu_seconds: f64,
}

#[derive(Clone, Debug)]
pub struct LastRefusal {
    /// 0 if only the driver knew.
    pub requested: Bytes,
    pub used: Bytes,
    pub limit: Limit,
}

impl Measured {
    pub fn seen_bytes(&self) -> Bytes {
        self.seen.as_ref().map_or(self.card, |seen| seen.bytes)
    }

    /// It did most of its work after its last refusal, as a framework does that tries a large
    /// request and settles for less. Exiting with 0 shows nothing: scripts catch the error.
    pub fn has_carried_on(&self) -> bool {
        let before = self.refusals.gpu_seconds;
        self.gpu_seconds - before > before.max(CARRIED_ON_SECONDS)
    }
}

pub struct Meter<'a> {
    folder: &'a Folder,
    settings: &'a Settings,
    cards: &'a [Card],
    grants: Grants,
    /// Who the job's processes say that they are.
    identity: Declaration,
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

impl<'a> Meter<'a> {
    /// Call it before the job starts, with the job's settings.
    pub fn new(folder: &'a Folder, settings: &'a Settings, cards: &'a [Card]) -> Result<Self> {
        let (grants, identity) = (folder.grants()?.unwrap_or_default(), identify(settings));
        let (gpus, last_read) = (BTreeMap::new(), Instant::now());
        let mut meter = Self { folder, settings, cards, grants, identity, gpus, last_read };
        for gpu in folder.gpus()? {
            let Some(ours) = meter.declaration_on(gpu) else { continue };
            let first = folder.counters(gpu)?;
            let table = folder.snapshot(gpu, None, &meter.grants, Some(&ours))?;
            let entry = table.tenants.into_iter().next();
            let joined = entry.filter(|it| !it.processes.is_empty()).map(|it| it.tenant.name);
            let (accounts, measured) =
                (first.accounts.clone(), Measured { joined, ..Measured::default() });
            meter.gpus.insert(gpu, Gauge { first, accounts, measured, ..Gauge::default() });
        }
        Ok(meter)
    }

    fn gpu(&self, uuid: GpuUuid) -> Gpu {
        let card = self.cards.iter().find(|card| card.uuid == uuid);
        card.map_or(Gpu { uuid, index: None }, Card::gpu)
    }

    /// `None` if the job may not use `gpu`.
    fn declaration_on(&self, gpu: GpuUuid) -> Option<Declaration> {
        self.settings.declare(self.identity.clone(), (self.gpu(gpu), None), &self.grants).ok()
    }

    /// A table that can't be read just now must not end the job, so it is passed over.
    pub fn read(&mut self) {
        let (before, now) = (self.last_read, Instant::now());
        self.last_read = now;
        if let Ok(Some(grants)) = self.folder.grants() {
            self.grants = grants;
        }
        for gpu in self.folder.gpus().unwrap_or_default() {
            let Some(ours) = self.declaration_on(gpu) else { continue };
            let Ok(counters) = self.folder.counters(gpu) else { continue };
            let flag = self.settings.environment.limits_on(self.gpu(gpu), Source::Environment);
            let grant = self.grants.on(gpu).holding(&ours);
            let tenant = grant.map_or(ours.key, |grant| TenantKey::granted(&grant.name));
            let gauge = self.gpus.entry(gpu).or_default();
            gauge.note_peak(&counters, ours.key);
            // In a tenant that has other programs, the job is a subtenant with its own account.
            let account = ours.subtenants.last().map_or(tenant, |subtenant| subtenant.key);
            let refused = gauge.new_refusals(&counters, account);
            if gauge.measured.peak.0 > 0 || refused.refusals > 0 {
                let Ok(table) = self.folder.snapshot(gpu, None, &self.grants, Some(&ours)) else {
                    continue;
                };
                let asked = flag.ok().and_then(|limits| limits.quota(table.usable));
                gauge.measured.asked = asked.map(|quota| quota.value);
                gauge.note_time(&counters, tenant, now - before);
                gauge.note_limits(&table, &refused);
                gauge.note_presence(&table, before, now);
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

    /// What `account` has, with only the refusals since the last reading counted.
    fn new_refusals(&self, counters: &Counters, account: TenantKey) -> Totals {
        let now = counters.accounts.get(&account).copied().unwrap_or_default();
        let before = self.accounts.get(&account).map_or(0, |before| before.refusals);
        // An account that was lost and opened again starts from 0.
        Totals { refusals: now.refusals.checked_sub(before).unwrap_or(now.refusals), ..now }
    }

    /// The job's tenant is the first in `table`, even once the job has gone.
    fn note_limits(&mut self, table: &GpuSnapshot, refused: &Totals) {
        let (measured, tenant) = (&mut self.measured, &table.tenants[0].tenant);
        (measured.card, measured.usable) = (table.card, table.usable);
        measured.limit = tenant.limits.limit().filter(|limit| *limit < Share::WHOLE);
        let limit = |met| Limit::new(met, &tenant.name, measured.asked, table.usable);
        let set = tenant.limits.quota(table.usable).filter(|set| set.value == tenant.quota);
        let cause = set.map_or(RefusalCause::Grants, |set| RefusalCause::Quota(set.source));
        measured.seen = Some(limit((cause, tenant.quota)));

        let is_real = tenant.limits.mode() == Mode::Enforce
            || refused.last_refusal.is_some_and(|it| it.cause == RefusalCause::Card);
        if refused.refusals > 0 && is_real {
            let last = refused.last_refusal.map(|it| LastRefusal {
                requested: it.requested,
                used: it.used,
                limit: limit((it.cause, it.limit)),
            });
            let count = measured.refusals.count.saturating_add(refused.refusals);
            measured.refusals = Refusals { count, last, gpu_seconds: measured.gpu_seconds };
        }
    }

    fn note_presence(&mut self, table: &GpuSnapshot, before: Instant, now: Instant) {
        let entry = table.tenants.first().filter(|entry| !entry.processes.is_empty());
        let measured = &mut self.measured;
        if self.arrived.is_none() {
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
            let is_full = used.0 as f64 >= PREALLOCATED_PART * entry.tenant.quota.0 as f64;
            self.full += u64::from(is_full);
            self.since_full += u64::from(self.full > 0);
        }
    }

    /// A job that preallocates takes most of what it sees, at once, and keeps it.
    fn finish(self) -> Measured {
        let seen = self.measured.seen_bytes();
        let is_sudden = self.step.0 as f64 >= PREALLOCATED_STEP * seen.0 as f64;
        Measured { preallocates: is_sudden && 2 * self.full > self.since_full, ..self.measured }
    }
}
