//! Shares and idle times, from the table's counters at two moments.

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
    /// By the tenant's key.
    tenants: BTreeMap<u64, TenantCounters>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct TenantCounters {
    gpu_time_ns: u64,
    throttled_ns: u64,
    used_bytes: u64,
    /// When it last had work, or was first seen. It is handed from one reading to the next, since
    /// the table forgets a tenant's processes.
    active_at_ns: u64,
}

#[derive(Clone, Copy)]
pub struct Rates {
    pub received: f64,
    pub throttled: f64,
}

/// What a tenant has lately done on one GPU.
#[derive(Clone, Copy, Default)]
pub struct Activity {
    pub received: Option<f64>,
    pub idle: Option<Duration>,
}

impl Counters {
    pub fn at(at_ns: u64) -> Self {
        Self { at_ns, gpus: BTreeMap::new() }
    }

    pub fn age(&self, now_ns: u64) -> Duration {
        Duration::from_nanos(now_ns.saturating_sub(self.at_ns))
    }

    fn of(&self, gpu: &str, tenant: TenantKey) -> Option<(u64, TenantCounters)> {
        let gpu = self.gpus.get(gpu)?;
        Some((gpu.at_ns, *gpu.tenants.get(&tenant.0)?))
    }

    /// Takes in a `table` that has just been read.
    pub fn insert(&mut self, gpu: &str, table: &GpuSnapshot, earlier: Option<&Self>) {
        let at_ns = now_ns();
        let counters = |entry: &TenantSnapshot| {
            let idle = idle_time(earlier, gpu, entry).unwrap_or_default();
            let active_at_ns = at_ns.saturating_sub(idle.as_nanos().try_into().unwrap_or(0));
            let TenantSnapshot { gpu_time_ns, throttled_ns, used, .. } = *entry;
            (
                entry.tenant.key.0,
                TenantCounters { gpu_time_ns, throttled_ns, used_bytes: used.0, active_at_ns },
            )
        };
        let tenants = table.tenants.iter().map(counters).collect();
        self.gpus.insert(gpu.to_string(), GpuCounters { at_ns, tenants });
    }

    /// A tenant that came after `since` has none.
    pub fn rates(&self, since: &Self, gpu: &str, tenant: TenantKey) -> Option<Rates> {
        let ((now_ns, now), (then_ns, then)) = (self.of(gpu, tenant)?, since.of(gpu, tenant)?);
        let elapsed_ns = now_ns.checked_sub(then_ns).filter(|ns| *ns > 0)?;
        // Work is billed in batches, so a short interval can hold more than its length.
        let rate = |now_ns: u64, then_ns: u64| {
            Some((now_ns.checked_sub(then_ns)? as f64 / elapsed_ns as f64).min(1.0))
        };
        Some(Rates {
            received: rate(now.gpu_time_ns, then.gpu_time_ns)?,
            throttled: rate(now.throttled_ns, then.throttled_ns)?,
        })
    }
}

/// The table's figure for `entry`, less whatever work an `earlier` reading shows that it has missed.
pub fn idle_time(
    earlier: Option<&Counters>,
    gpu: &str,
    entry: &TenantSnapshot,
) -> Option<Duration> {
    let seen = earlier.and_then(|it| it.of(gpu, entry.tenant.key)).map(|(then_ns, then)| {
        // Loading a model launches no kernel.
        let has_worked = then.gpu_time_ns != entry.gpu_time_ns || entry.used.0 > then.used_bytes;
        let active_at_ns = if has_worked { then_ns } else { then.active_at_ns };
        Duration::from_nanos(now_ns().saturating_sub(active_at_ns))
    });
    if entry.processes.is_empty() {
        seen.filter(|_| entry.tenant.limits.is_metered())
    } else {
        entry.idle.map(|idle| seen.map_or(idle, |seen| seen.min(idle)))
    }
}
