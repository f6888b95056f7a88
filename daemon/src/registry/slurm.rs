//! Following what Slurm's hooks have allocated. Those grants are in force without the daemon, which
//! only shows them, labels them, and grants nothing that would get in their way.

use super::{Registry, Result};
use crate::log;
use gpufrac_api::{Code, Kind};
use gpufrac_host::Card;
use gpufrac_host::snapshot::login;
use gpufrac_policy::TenantName;
use gpufrac_slurm::{Allocation, State};
use gpufrac_store::{GpuGrant, GrantRecord};

fn record(job: &Allocation) -> GrantRecord {
    let gpus = job.grants().map(|grant| GpuGrant::new(grant.gpu, &grant.limits)).collect();
    let record = GrantRecord::new(&job.tenant(), Kind::Slurm, Some(job.uid));
    GrantRecord { labels: job.labels(), gpus, ..record }
}

impl Registry {
    /// A file that can't be read changes nothing. The hooks and `doctor` report it.
    pub(super) fn follow_slurm(&mut self) {
        let Some(state) = State::read(&self.folder).ok().filter(|it| *it != self.slurm) else {
            return;
        };
        let earlier = std::mem::replace(&mut self.slurm, state);
        self.allocated = self.slurm.allocations.iter().map(record).collect();
        self.allocated.retain(|record| !record.gpus.is_empty());
        self.is_stale |= self.publish().is_err();
        for job in earlier.allocations.iter().filter(|it| !self.slurm.allocations.contains(it)) {
            log(format_args!("{}'s job {} ended", login(job.uid), job.tenant()));
        }
        for job in self.slurm.allocations.iter().filter(|it| !earlier.allocations.contains(it)) {
            if let Ok(view) = self.view(&job.tenant()) {
                log(format_args!("{} started {}: {}", login(job.uid), view.name, view.summary()));
            }
        }
    }

    pub(super) fn allocation(&self, name: &TenantName) -> Option<&GrantRecord> {
        self.allocated.iter().find(|record| record.name.0 == *name)
    }

    pub(super) fn check_not_allocated(&self, name: &TenantName) -> Result<()> {
        match self.allocation(name).and(name.slurm_job()) {
            Some(job) => Err(Code::Conflict.because(format!(
                "tenant {name} has what Slurm gave it, until the job ends; `scancel {job}` ends it"
            ))),
            None => Ok(()),
        }
    }

    /// Slurm doesn't know of the daemon's grants, and would hand out the same room again.
    pub(super) fn check_not_slurms(&self, uid: u32, card: &Card) -> Result<()> {
        if self.slurm.manages(&card.id) && !self.config.is_admin(uid) {
            let error = format!("Slurm hands out GPU {}; ask for it with --gres", card.index);
            return Err(Code::Forbidden.because(error));
        }
        Ok(())
    }
}
