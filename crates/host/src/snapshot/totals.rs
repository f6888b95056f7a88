//! Totals that only rise. The table's own start again when it is deleted, or when an idle tenant's
//! account goes to a newcomer.

use super::{GpuStatus, TenantStatus, TenantSwap, counter_increase};
use gpufrac_policy::TenantKey;
use gpufrac_table::{GpuSnapshot, Totals};
use std::collections::BTreeMap;
use std::time::Duration;

/// Long enough for Prometheus, at its default of one scrape a minute, to see the final totals.
const LINGER_NS: u64 = 120_000_000_000;
const MAX_DEPARTED: usize = 256;

/// One GPU's.
#[derive(Default)]
pub struct MonotonicTotals(BTreeMap<TenantKey, Entry>);

#[derive(Default)]
struct Entry {
    /// One for each field of [`Totals`].
    counters: [Counter; 6],
    /// Who it was, for when it has left.
    identity: TenantStatus,
    seen_at_ns: u64,
}

#[derive(Clone, Copy, Default)]
struct Counter {
    last_read: u64,
    total: u64,
}

impl Counter {
    fn read(&mut self, value: u64, elapsed: Duration) {
        let increase = counter_increase(self.last_read, value, elapsed);
        *self = Self { last_read: value, total: self.total.saturating_add(increase) };
    }
}

impl Entry {
    fn read(&mut self, totals: Totals, now_ns: u64) {
        let Totals { gpu_time_ns, throttled_ns, refusals, swap_outs, swap_ins, swap_ns, .. } =
            totals;
        // A newcomer's account can be as old as the clock.
        let elapsed = Duration::from_nanos(now_ns.saturating_sub(self.seen_at_ns));
        let values = [gpu_time_ns, throttled_ns, refusals, swap_outs, swap_ins, swap_ns];
        for (counter, value) in self.counters.iter_mut().zip(values) {
            counter.read(value, elapsed);
        }
    }

    fn total_up(&self, tenant: &mut TenantStatus) {
        let [gpu_ns, throttled_ns, refusals, swap_outs, swap_ins, swap_ns] =
            self.counters.map(|counter| counter.total);
        tenant.gpu_seconds = gpu_ns as f64 / 1e9;
        tenant.throttled_seconds = throttled_ns as f64 / 1e9;
        tenant.refusals = refusals;
        let has_swapped = TenantSwap { on_card_bytes: tenant.used_bytes, ..<_>::default() };
        let swap = tenant.swap.or((swap_outs > 0).then_some(has_swapped));
        let swap_seconds = swap_ns as f64 / 1e9;
        tenant.swap = swap.map(|swap| TenantSwap { swap_outs, swap_ins, swap_seconds, ..swap });
    }
}

impl MonotonicTotals {
    /// Gives `gpu`'s tenants, which are `table`'s in order, their totals, and lists the departed.
    pub fn accumulate(&mut self, gpu: &mut GpuStatus, table: &GpuSnapshot, now_ns: u64) {
        for (tenant, read) in gpu.tenants.iter_mut().zip(&table.tenants) {
            let entry = self.0.entry(read.tenant.key).or_default();
            entry.read(table.accounts.get(&read.tenant.key).copied().unwrap_or_default(), now_ns);
            entry.total_up(tenant);
            entry.seen_at_ns = now_ns;
            entry.identity = TenantStatus {
                id: tenant.id.clone(),
                name: tenant.name.clone(),
                user: tenant.user.clone(),
                is_granted: tenant.is_granted,
                labels: tenant.labels.clone(),
                swap: tenant.swap.map(|_| TenantSwap::default()),
                ..TenantStatus::default()
            };
        }
        let mut departed: Vec<_> = self.0.iter_mut().filter(|e| e.1.seen_at_ns < now_ns).collect();
        departed.sort_by_key(|(_, entry)| now_ns - entry.seen_at_ns);
        let mut forgotten = Vec::new();
        for (rank, (key, entry)) in departed.into_iter().enumerate() {
            if rank >= MAX_DEPARTED || now_ns - entry.seen_at_ns > LINGER_NS {
                forgotten.push(*key);
                continue;
            }
            entry.read(table.accounts.get(key).copied().unwrap_or_default(), now_ns);
            let mut tenant = entry.identity.clone();
            entry.total_up(&mut tenant);
            gpu.departed.push(tenant);
        }
        for key in forgotten {
            self.0.remove(&key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_total_goes_on_rising_through_a_fresh_start_and_a_stray_write() {
        const GARBAGE: u64 = u64::MAX / 3;
        let mut counter = Counter::default();
        let totals = [5, 8, 2, GARBAGE, GARBAGE + 7, 1].map(|value| {
            counter.read(value, Duration::from_secs(2));
            counter.total
        });
        assert_eq!(totals, [5, 8, 10, 10, 17, 18]);
    }
}
