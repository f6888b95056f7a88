//! Following one GPU's tenants from each look at the table to the next.

use gpufrac_host::snapshot::rise;
use gpufrac_policy::{Bytes, GpuUuid, Share, TenantKey};
use gpufrac_store::usage::{Stay, VERSION};
use gpufrac_table::{GpuSnapshot, TenantSnapshot, Totals, Traces};
use std::collections::BTreeMap;
use std::time::Duration;

#[derive(Clone, Copy)]
pub struct Moment {
    pub unix_ms: u64,
    /// Since the look before, or 0 for the first.
    pub elapsed_seconds: f64,
}

#[derive(Default)]
pub struct Tracker {
    open: BTreeMap<TenantKey, Open>,
    /// An account outlives a stay, so only its growth counts. `None` before the first look.
    accounts: Option<BTreeMap<TenantKey, Totals>>,
}

struct Open {
    stay: Stay,
    /// The slot and PID of each process at the last look, for the peaks that they leave behind.
    processes: Vec<(usize, u32)>,
}

impl Tracker {
    /// For a table that has appeared since the last look, so that all its GPU time is news.
    pub fn of_new_table() -> Self {
        Self { accounts: Some(BTreeMap::new()), ..Self::default() }
    }

    /// Carries on with a stay that an earlier daemon saved.
    pub fn resume(&mut self, stay: Stay) {
        if let Ok(key) = u64::from_str_radix(&stay.id, 16) {
            self.open.insert(TenantKey(key), Open { stay, processes: Vec::new() });
        }
    }

    pub fn running(&self) -> impl Iterator<Item = &Stay> {
        self.open.values().map(|open| &open.stay)
    }

    /// Returns the stays that have ended. With no `table`, all have.
    pub fn look(
        &mut self,
        gpu: GpuUuid,
        table: Option<&GpuSnapshot>,
        traces: Traces,
        now: Moment,
    ) -> Vec<Stay> {
        for open in self.open.values_mut() {
            open.note_peaks(&traces);
            open.processes.clear();
        }
        let (tenants, usable) = table.map_or((&[][..], Bytes(0)), |it| (&it.tenants, it.usable));
        for entry in tenants.iter().filter(|entry| !entry.processes.is_empty()) {
            let open = self.open.entry(entry.tenant.key).or_insert_with(|| begin(gpu, entry, now));
            let pids = entry.processes.iter().map(|process| process.pid);
            open.processes.extend(entry.tenant.members.iter().copied().zip(pids));
            open.note_peaks(&traces);
            extend(&mut open.stay, entry, usable, now);
        }
        let earlier = self.accounts.as_ref().unwrap_or(&traces.accounts);
        for (key, open) in &mut self.open {
            let [before_ns, now_ns] = [earlier, &traces.accounts]
                .map(|accounts| accounts.get(key).map_or(0, |account| account.gpu_time_ns));
            let elapsed = Duration::from_secs_f64(now.elapsed_seconds);
            open.stay.gpu_seconds += rise(before_ns, now_ns, elapsed) as f64 / 1e9;
        }
        self.accounts = Some(traces.accounts);
        let (ended, open): (BTreeMap<_, _>, _) = (std::mem::take(&mut self.open).into_iter())
            .partition(|(_, open)| open.processes.is_empty());
        self.open = open;
        ended.into_values().map(|open| open.stay).collect()
    }
}

fn begin(gpu: GpuUuid, entry: &TenantSnapshot, now: Moment) -> Open {
    let stay = Stay {
        version: VERSION,
        id: format!("{:016x}", entry.tenant.key.0),
        name: entry.tenant.name.to_string(),
        uid: entry.processes[0].owner_uid,
        gpu: gpu.to_string(),
        first_seen_ms: now.unix_ms,
        ..Stay::default()
    };
    Open { stay, processes: Vec::new() }
}

impl Open {
    fn note_peaks(&mut self, traces: &Traces) {
        for &(slot, pid) in &self.processes {
            if let Some(slot) = traces.slots.get(slot).filter(|slot| slot.pid == pid) {
                self.stay.peak_bytes = self.stay.peak_bytes.max(slot.peak.0);
            }
        }
    }
}

/// A stay gets the whole interval in which it began and none of that in which it ends, which is
/// right on average.
fn extend(stay: &mut Stay, entry: &TenantSnapshot, usable: Bytes, now: Moment) {
    let (tenant, seconds) = (&entry.tenant, now.elapsed_seconds);
    let quota = tenant.limits.quota(usable).map(|_| tenant.quota.0);
    stay.last_seen_ms = now.unix_ms;
    stay.seconds += seconds;
    stay.share_seconds += tenant.limits.share().map_or(0.0, Share::as_f64) * seconds;
    stay.quota_bytes = stay.quota_bytes.max(quota);
    // Older shims note no peaks.
    stay.peak_bytes = stay.peak_bytes.max(entry.used.0);
    stay.held_byte_seconds += quota.unwrap_or(entry.used.0) as f64 * seconds;
    stay.used_byte_seconds += entry.used.0 as f64 * seconds;
}
