//! Following one GPU's tenants from each sample of the table to the next.

use gpufrac_host::snapshot::counter_increase;
use gpufrac_policy::swap::Residence;
use gpufrac_policy::{Bytes, GpuUuid, Share, TenantKey};
use gpufrac_store::usage::{Interval, VERSION};
use gpufrac_table::{Counters, GpuSnapshot, TenantSnapshot, Totals};
use std::collections::BTreeMap;
use std::time::Duration;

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
    /// The slot and PID of each process at the last sample, for the peaks that they leave behind.
    processes: Vec<(usize, u32)>,
}

impl Tracker {
    /// All the GPU time of a table that has appeared since the last sample is news.
    pub fn new(is_new_table: bool) -> Self {
        Self { accounts: is_new_table.then(BTreeMap::new), ..Self::default() }
    }

    /// Carries on with an interval that an earlier daemon saved.
    pub fn resume(&mut self, interval: Interval) {
        if let Ok(key) = u64::from_str_radix(&interval.id, 16) {
            self.open.insert(TenantKey(key), OpenInterval { interval, processes: Vec::new() });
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
        now: SampleTime,
    ) -> Vec<Interval> {
        for open in self.open.values_mut() {
            open.note_peaks(&counters);
            open.processes.clear();
        }
        let (tenants, usable) = table.map_or((&[][..], Bytes(0)), |it| (&it.tenants, it.usable));
        for entry in tenants.iter().filter(|entry| !entry.processes.is_empty()) {
            let open = self.open.entry(entry.tenant.key).or_insert_with(|| begin(gpu, entry, now));
            let pids = entry.processes.iter().map(|process| process.pid);
            open.processes.extend(entry.tenant.members.iter().copied().zip(pids));
            open.note_peaks(&counters);
            extend(&mut open.interval, entry, usable, now);
        }
        let earlier = self.accounts.as_ref().unwrap_or(&counters.accounts);
        for (key, open) in &mut self.open {
            let [before_ns, now_ns] = [earlier, &counters.accounts]
                .map(|accounts| accounts.get(key).map_or(0, |account| account.gpu_time_ns));
            let elapsed = Duration::from_secs_f64(now.elapsed_seconds);
            open.interval.gpu_seconds += counter_increase(before_ns, now_ns, elapsed) as f64 / 1e9;
        }
        self.accounts = Some(counters.accounts);
        let (ended, open): (BTreeMap<_, _>, _) = (std::mem::take(&mut self.open).into_iter())
            .partition(|(_, open)| open.processes.is_empty());
        self.open = open;
        ended.into_values().map(|open| open.interval).collect()
    }
}

fn begin(gpu: GpuUuid, entry: &TenantSnapshot, now: SampleTime) -> OpenInterval {
    let interval = Interval {
        version: VERSION,
        id: format!("{:016x}", entry.tenant.key.0),
        name: entry.tenant.name.to_string(),
        uid: entry.processes[0].owner_uid,
        gpu: gpu.to_string(),
        first_seen_ms: now.unix_ms,
        ..Interval::default()
    };
    OpenInterval { interval, processes: Vec::new() }
}

impl OpenInterval {
    fn note_peaks(&mut self, counters: &Counters) {
        for &(slot, pid) in &self.processes {
            if let Some(slot) = counters.slots.get(slot).filter(|slot| slot.pid == pid) {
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
    interval.held_byte_seconds += set_aside.unwrap_or(used) as f64 * seconds;
    interval.used_byte_seconds += used as f64 * seconds;
}
