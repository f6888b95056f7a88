//! Shares, as the increase in the table's counters between two moments.

use gpufrac_policy::TenantKey;
use gpufrac_table::{GpuSnapshot, TenantSnapshot, now_ns};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Duration;

/// How far one of the table's counters has risen in `elapsed`. One that has fallen was started
/// afresh. A leap that no tenant could make is a stray write, and would spoil a total for good.
pub fn counter_increase(before: u64, now: u64, elapsed: Duration) -> u64 {
    /// Work is billed once it has ended, so a kernel of days can arrive at once.
    const MAX_KERNEL_TIME: Duration = Duration::from_secs(30 * 86_400);
    /// A tenant's processes may all wait at once.
    const MAX_WAITERS: u128 = 1024;
    let max_ns = elapsed.as_nanos() * MAX_WAITERS + MAX_KERNEL_TIME.as_nanos();
    let increase = now.checked_sub(before).unwrap_or(now);
    if u128::from(increase) <= max_ns { increase } else { 0 }
}

/// Every tenant's counters, on a clock that all processes share.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Counters {
    pub at_ns: u64,
    /// By UUID.
    gpus: BTreeMap<String, GpuCounters>,
}

#[derive(Clone, Serialize, Deserialize)]
struct GpuCounters {
    /// NVML can take a while between one GPU and the next.
    at_ns: u64,
    /// GPU time and time throttled, by the tenant's key.
    tenants_ns: BTreeMap<u64, (u64, u64)>,
}

#[derive(Clone, Copy)]
pub struct Rates {
    pub received: f64,
    pub throttled: f64,
}

impl Counters {
    pub fn at(at_ns: u64) -> Self {
        Self { at_ns, gpus: BTreeMap::new() }
    }

    pub fn age(&self, now_ns: u64) -> Duration {
        Duration::from_nanos(now_ns.saturating_sub(self.at_ns))
    }

    /// Takes in a `table` that has just been read.
    pub fn insert(&mut self, gpu: &str, table: &GpuSnapshot) {
        let counters = |t: &TenantSnapshot| (t.tenant.key.0, (t.gpu_time_ns, t.throttled_ns));
        let tenants_ns = table.tenants.iter().map(counters).collect();
        self.gpus.insert(gpu.to_string(), GpuCounters { at_ns: now_ns(), tenants_ns });
    }

    /// A tenant that came after `since` has none.
    pub fn rates(&self, since: &Self, gpu: &str, tenant: TenantKey) -> Option<Rates> {
        let (now, then) = (self.gpus.get(gpu)?, since.gpus.get(gpu)?);
        let elapsed_ns = now.at_ns.checked_sub(then.at_ns).filter(|ns| *ns > 0)?;
        // Work is billed in batches, so a short interval can hold more than its length.
        let rate = |now_ns: u64, then_ns: u64| {
            Some((now_ns.checked_sub(then_ns)? as f64 / elapsed_ns as f64).min(1.0))
        };
        let (now, then) = (now.tenants_ns.get(&tenant.0)?, then.tenants_ns.get(&tenant.0)?);
        Some(Rates { received: rate(now.0, then.0)?, throttled: rate(now.1, then.1)? })
    }
}
