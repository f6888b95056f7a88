//! A tenant's GPU, as seen by a process that need not have joined it. Looking takes no slot.

use super::tenancy::Tenancy;
use crate::driver::AnyDevice;
use crate::lock;
use crate::memory::MemoryInfo;
use gpufrac_policy::{Bytes, GpuUuid, Mode, Roster};
use gpufrac_table::{ProcessSnapshot, TenantSnapshot};
use std::collections::BTreeMap;
use std::ffi::c_uint;
use std::sync::Mutex;
use std::time::{Duration, Instant};

pub struct TenantView {
    pub uuid: GpuUuid,
    pub info: MemoryInfo,
    /// The tenant's processes whose PIDs mean something to this one.
    pub processes: Vec<ProcessSnapshot>,
    pub gpu_time_ns: u64,
}

impl TenantView {
    /// `card` is the GPU's memory as CUDA reports it. Failing that it is what the table says, and
    /// failing that what `handle` does. `None` in `observe` mode.
    pub fn new(
        tenancy: &Tenancy,
        uuid: GpuUuid,
        card: Option<Bytes>,
        handle: AnyDevice,
    ) -> Option<Self> {
        let folder = tenancy.folder_of(uuid);
        let grants = folder.grants().ok().flatten().unwrap_or_default();
        let ours = tenancy.declaration_on(uuid, handle, &grants);
        let look = |card| folder.snapshot(uuid, card, &grants, ours.as_ref()).ok();
        let mut snapshot = look(card);
        let mut card = snapshot.as_ref().map(|it| it.card).filter(|card| card.0 > 0).or(card);
        if card.is_none() {
            card = handle.card();
            snapshot = look(card);
        }
        let card = card.unwrap_or_default();
        let empty = |total, free| {
            let info = MemoryInfo { total, used: Bytes(0), free, is_swappable: false };
            Self { uuid, info, processes: Vec::new(), gpu_time_ns: 0 }
        };
        // A GPU that the tenant may not use keeps its size, which tools divide by, and has no room.
        let Some(ours) = &ours else { return Some(empty(card, Bytes(0))) };
        let Some(snapshot) = snapshot else {
            // The table can't be read, which never means unlimited.
            let roster = Roster::new(uuid, card, &grants, [(0, ours)]);
            let quota = roster.budgets(roster.tenant_of(0)?, ours).first()?.quota;
            return Some(empty(quota, quota));
        };

        let TenantSnapshot { tenant, used, gpu_time_ns, processes, .. } =
            snapshot.tenants.first()?;
        let free = snapshot.free.unwrap_or_default();
        let is_swappable = tenant.limits.is_swappable();
        (tenant.limits.mode() == Mode::Enforce).then(|| Self {
            uuid,
            info: MemoryInfo { total: tenant.quota, used: *used, free, is_swappable },
            processes: processes.iter().filter(|it| it.shares_pid_namespace).cloned().collect(),
            gpu_time_ns: *gpu_time_ns,
        })
    }

    pub fn has(&self, pid: u32) -> bool {
        self.processes.iter().any(|process| process.pid == pid)
    }
}

/// GPU time is billed in lumps, so a rate over less than this would be noise.
const MIN_RATE_PERIOD: Duration = Duration::from_millis(200);

/// The rate of a tenant's metered GPU time, from one query to the next.
struct GpuTimeRate {
    since: Instant,
    gpu_time_ns: u64,
    /// `None` until there has been time to measure it.
    percent: Option<c_uint>,
}

#[derive(Default)]
pub struct GpuTimeRates(Mutex<BTreeMap<GpuUuid, GpuTimeRate>>);

impl GpuTimeRates {
    /// Every query calls it, so that the rate is a recent one. An error is how long until there is one.
    pub fn percent(&self, view: &TenantView) -> Result<c_uint, Duration> {
        let (now, gpu_time_ns) = (Instant::now(), view.gpu_time_ns);
        let mut rates = lock(&self.0);
        let first = GpuTimeRate { since: now, gpu_time_ns, percent: None };
        let rate = rates.entry(view.uuid).or_insert(first);
        let elapsed = now - rate.since;
        if elapsed >= MIN_RATE_PERIOD {
            let used_ns = u128::from(gpu_time_ns.saturating_sub(rate.gpu_time_ns));
            let percent = (used_ns * 100 / elapsed.as_nanos()).min(100).try_into().ok();
            *rate = GpuTimeRate { since: now, gpu_time_ns, percent };
        }
        rate.percent.ok_or(MIN_RATE_PERIOD.saturating_sub(elapsed))
    }
}
