//! Following one GPU's tenants from each sample of the table to the next.

use super::slurm::Allocated;
use gpufrac_host::snapshot::IDLE_AFTER;
use gpufrac_host::snapshot::counter_increase;
use gpufrac_policy::swap::Residence;
use gpufrac_policy::{Bytes, GpuUuid, Share, TenantKey};
use gpufrac_store::usage::{Interval, VERSION};
use gpufrac_table::{Counters, GpuSnapshot, TenantSnapshot, Totals};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// Intervals end on the hour, so that a report on any span counts what happened within it.
const INTERVAL_MS: u64 = 3_600_000;

#[derive(Clone, Copy)]
pub struct SampleTime {
    pub unix_ms: u64,
    /// Since the sample before, or 0 for the first.
    pub elapsed_seconds: f64,
}

#[derive(Default)]
pub struct Tracker {
    open: BTreeMap<TenantKey, OpenInterval>,
    /// An account outlives an interval, so only its growth counts. `None` before the first sample.
    accounts: Option<BTreeMap<TenantKey, Totals>>,
}

struct OpenInterval {
    interval: Interval,
    /// The peak of each process at the last sample, by its slot and PID. A peak lasts as long as its
    /// process and a little longer, so it belongs to the interval in which it rose.
    peaks: BTreeMap<(usize, u32), Bytes>,
}

impl Tracker {
    /// All the GPU time of a table that has appeared since the last sample is news.
    pub fn new(is_new_table: bool) -> Self {
        Self { accounts: is_new_table.then(BTreeMap::new), ..Self::default() }
    }

    /// Carries on with an interval that an earlier daemon saved.
    pub fn resume(&mut self, interval: Interval) {
        if let Ok(key) = u64::from_str_radix(&interval.id, 16) {
            self.open.insert(TenantKey(key), OpenInterval { interval, peaks: BTreeMap::new() });
        }
    }

    pub fn running(&self) -> impl Iterator<Item = &Interval> {
        self.open.values().map(|open| &open.interval)
    }

    /// Returns the intervals that have ended. With no `table`, all have.
    pub fn record(
        &mut self,
        gpu: GpuUuid,
        table: Option<&GpuSnapshot>,
        counters: Counters,
        jobs: &BTreeMap<TenantKey, Allocated>,
        now: SampleTime,
    ) -> Vec<Interval> {
        let mut ended = Vec::new();
        let (tenants, usable) = table.map_or((&[][..], Bytes(0)), |it| (&it.tenants, it.usable));
        let mut left = std::mem::take(&mut self.open);
        for entry in tenants {
            let job = jobs.get(&entry.tenant.key);
            let first_owner = entry.processes.first().map(|process| process.owner_uid);
            let Some(uid) = job.map(|job| job.uid).or(first_owner) else { continue };
            let open = left.remove(&entry.tenant.key);
            let mut open = open.unwrap_or_else(|| begin(gpu, entry, uid, now));
            ended.extend(open.cut(now));
            open.follow(entry, &counters);
            extend(&mut open.interval, entry, usable, now);
            if let Some(Allocated { job, is_untimed, .. }) = job {
                open.interval.slurm = Some(job.clone());
                open.interval.untimed_seconds +=
                    if *is_untimed { now.elapsed_seconds } else { 0.0 };
            }
            self.open.insert(entry.tenant.key, open);
        }
        left.values_mut().for_each(|open| open.note_peaks(&counters));
        let earlier = self.accounts.as_ref().unwrap_or(&counters.accounts);
        for (key, open) in self.open.iter_mut().chain(&mut left) {
            let [before, after] = [earlier, &counters.accounts]
                .map(|accounts| accounts.get(key).copied().unwrap_or_default());
            let (before_ns, now_ns) = (before.gpu_time_ns, after.gpu_time_ns);
            // A step that came and went between two samples has left its peak only here.
            if open.interval.slurm.is_some() && after.peak > before.peak {
                open.interval.peak_bytes = open.interval.peak_bytes.max(after.peak.0);
            }
            let elapsed = Duration::from_secs_f64(now.elapsed_seconds);
            open.interval.gpu_seconds += counter_increase(before_ns, now_ns, elapsed) as f64 / 1e9;
        }
        self.accounts = Some(counters.accounts);
        ended.extend(left.into_values().map(|open| open.interval));
        ended
    }
}

fn begin(gpu: GpuUuid, entry: &TenantSnapshot, uid: u32, now: SampleTime) -> OpenInterval {
    let interval = Interval {
        version: VERSION,
        id: format!("{:016x}", entry.tenant.key.0),
        name: entry.tenant.name.to_string(),
        uid,
        gpu: gpu.to_string(),
        first_seen_ms: now.unix_ms,
        ..Interval::default()
    };
    OpenInterval { interval, peaks: BTreeMap::new() }
}

impl OpenInterval {
    /// If `now` is in another hour, returns the interval and begins its stay's next.
    fn cut(&mut self, now: SampleTime) -> Option<Interval> {
        let earlier = &self.interval;
        if earlier.first_seen_ms / INTERVAL_MS == now.unix_ms / INTERVAL_MS {
            return None;
        }
        let next = Interval {
            version: VERSION,
            id: earlier.id.clone(),
            name: earlier.name.clone(),
            uid: earlier.uid,
            gpu: earlier.gpu.clone(),
            first_seen_ms: now.unix_ms,
            arrived_ms: Some(earlier.stay_began_ms()),
            ..Interval::default()
        };
        Some(std::mem::replace(&mut self.interval, next))
    }

    /// Notes the peaks of the tenant's processes, and of those that have just left it.
    fn follow(&mut self, entry: &TenantSnapshot, counters: &Counters) {
        let living: BTreeSet<_> = entry.processes.iter().map(|it| (it.member, it.pid)).collect();
        for &process in &living {
            self.peaks.entry(process).or_default();
        }
        self.note_peaks(counters);
        self.peaks.retain(|process, _| living.contains(process));
    }

    fn note_peaks(&mut self, counters: &Counters) {
        for (&(slot, pid), known) in &mut self.peaks {
            if let Some(slot) =
                counters.slots.get(slot).filter(|it| it.pid == pid && it.peak > *known)
            {
                *known = slot.peak;
                self.interval.peak_bytes = self.interval.peak_bytes.max(slot.peak.0);
            }
        }
    }
}

/// An interval gets the whole sampling period in which it began and none of that in which it ends,
/// which is right on average.
fn extend(interval: &mut Interval, entry: &TenantSnapshot, usable: Bytes, now: SampleTime) {
    let (tenant, seconds) = (&entry.tenant, now.elapsed_seconds);
    let quota = tenant.limits.quota(usable).map(|_| tenant.quota.0);
    interval.last_seen_ms = now.unix_ms;
    interval.seconds += seconds;
    interval.share_seconds += tenant.limits.share().map_or(0.0, Share::as_f64) * seconds;
    interval.quota_bytes = interval.quota_bytes.max(quota);
    // Older shims note no peaks.
    interval.peak_bytes = interval.peak_bytes.max(entry.used.0);
    let on_host = entry.processes.iter().filter(|it| it.swap.residence == Residence::SwappedOut);
    let used = entry.used.saturating_sub(on_host.map(|process| process.held).sum()).0;
    let set_aside = quota.filter(|_| !tenant.limits.is_swappable());
    let held = set_aside.unwrap_or(used);
    interval.held_byte_seconds += held as f64 * seconds;
    interval.used_byte_seconds += used as f64 * seconds;
    if let Some(idle) = entry.idle {
        // Others may use the rest of a quota that no grant backs.
        let kept = if tenant.has_granted_memory() { held } else { used };
        let idle = idle.saturating_sub(IDLE_AFTER).as_secs_f64().min(seconds);
        *interval.idle_seconds.get_or_insert(0.0) += if kept > 0 { idle } else { 0.0 };
        interval.idle_byte_seconds += kept as f64 * idle;
    }
}

#[cfg(test)]
mod tests;
