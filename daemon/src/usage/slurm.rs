//! Slurm's jobs, as the record counts them.

use gpufrac_host::bin::unmanaged;
use gpufrac_host::nvml::GpuProcess;
use gpufrac_policy::{GpuUuid, Limits, Share, TenantKey};
use gpufrac_slurm::State;
use gpufrac_store::usage::SlurmJob;
use gpufrac_table::{GpuSnapshot, TenantSnapshot};
use std::collections::BTreeMap;

/// What the table doesn't say of a job on one GPU.
pub struct Allocated {
    pub uid: u32,
    pub job: SlurmJob,
    /// Its whole GPU has a process whose work isn't timed.
    pub is_untimed: bool,
}

/// The jobs on `gpu`. One that has the whole GPU is made to hold all of it in `table`.
/// `processes` gives NVML's list for `gpu`, if it can be had.
pub fn allocated_on(
    gpu: GpuUuid,
    table: &mut GpuSnapshot,
    state: &State,
    processes: impl Fn() -> Option<Vec<GpuProcess>>,
) -> BTreeMap<TenantKey, Allocated> {
    let mut found = BTreeMap::new();
    for job in &state.allocations {
        let Some(part) = job.parts.iter().find(|part| part.uuid() == Some(gpu)) else { continue };
        let key = TenantKey::granted(&job.tenant());
        // Nothing is known yet of a job that has only just come, and has no process.
        let newcomers = table.tenants.iter_mut().filter(|it| it.processes.is_empty());
        for entry in newcomers.filter(|entry| entry.tenant.key == key) {
            entry.idle.get_or_insert_default();
        }
        let is_untimed = part.shards.is_none() && hold_whole(table, key, processes());
        let described = SlurmJob { id: job.job, account: job.account.clone(), shards: part.shards };
        found.insert(key, Allocated { uid: job.uid, job: described, is_untimed });
    }
    found
}

/// Processes without the shim, as in a container, are the job's too. Returns whether it has untimed work.
fn hold_whole(table: &mut GpuSnapshot, key: TenantKey, listed: Option<Vec<GpuProcess>>) -> bool {
    let (count, bytes) = unmanaged(listed.as_deref().unwrap_or_default(), &table.tenants);
    let Some(entry) = table.tenants.iter_mut().find(|it| it.tenant.key == key) else {
        return false;
    };
    let TenantSnapshot { tenant, used, idle, .. } = entry;
    let is_untimed = count > 0 || listed.is_none() || !tenant.limits.is_metered();
    tenant.limits = Limits::granted(Share::WHOLE);
    (tenant.grant, tenant.quota) = (Some(tenant.limits), table.card);
    (*used, *idle) = (used.saturating_add(bytes), idle.filter(|_| !is_untimed));
    is_untimed
}
