//! Which Slurm job a process is in. No variable has a say, since the job's user sets those.
//!
//! Its cgroup tells, where Slurm makes one that is named for the job. Otherwise its *job tag* does: a
//! number in the hard `RLIMIT_LOCKS`, which the task prolog sets and every descendant inherits. It is
//! above every [process tag](super::tag), so a process can have both.

use super::procfs;
use super::tag::own_limit;
use crate::{SlurmJob, TenantSetting};
use gpufrac_policy::TenantName;
use gpufrac_table::{Folder, SLURM_GRANTS, current_uid};
use std::io;

/// The low half of a tag is the job's id, and the high half says what kind of job it is.
const LIMITED: u64 = 1 << 28;
const WHOLE: u64 = LIMITED + 1;

/// What a job's processes may use where they find no grant, as in a container that has no table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobKind {
    /// No GPU.
    Limited,
    /// What they could outside a job, since it has whole GPUs.
    Whole,
}

/// Puts the process `pid` and its later descendants in the job.
pub fn tag_slurm_task(pid: u32, job: u32, kind: JobKind) -> io::Result<()> {
    let tag = if kind == JobKind::Whole { WHOLE } else { LIMITED } << u32::BITS | u64::from(job);
    let limit = libc::rlimit { rlim_cur: tag, rlim_max: tag };
    // SAFETY: it reads one `rlimit`, and is asked for none.
    let status = unsafe {
        libc::prlimit(pid.cast_signed(), libc::RLIMIT_LOCKS, &raw const limit, std::ptr::null_mut())
    };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn by_tag() -> Option<(u32, JobKind)> {
    let tag = own_limit().rlim_max;
    let id = (tag & u64::from(u32::MAX)).try_into().ok()?;
    match tag >> u32::BITS {
        LIMITED => Some((id, JobKind::Limited)),
        WHOLE => Some((id, JobKind::Whole)),
        _ => None,
    }
}

/// `cgroups` is as in `/proc/PID/cgroup`. Only Slurm can make a cgroup right under one of its own.
fn by_cgroup(cgroups: &str) -> Option<u32> {
    cgroups.lines().find_map(|line| {
        let mut names = line.split('/').skip(1).skip_while(|name| *name == "system.slice");
        names
            .next()
            .filter(|name| name.starts_with("slurm") || name.ends_with("slurmstepd.scope"))?;
        names.find(|name| !name.starts_with("uid_"))?.strip_prefix("job_")?.parse().ok()
    })
}

/// `folder` is the machine's.
pub(super) fn own_job(folder: &Folder) -> Option<SlurmJob> {
    let grants = folder.grants_in(SLURM_GRANTS).ok().flatten().filter(|_| folder.is_shared());
    let job = |id, owner_uid| SlurmJob {
        id,
        tenant: TenantSetting::Named(TenantName::of_slurm_job(id)),
        owner_uid,
        dir: folder.path().into(),
    };
    let granted = |id| {
        let grant = grants.as_ref()?.entries.iter().find(|it| it.name.slurm_job() == Some(id))?;
        Some(job(id, grant.owner_uid))
    };
    let in_cgroup = || granted(by_cgroup(&procfs::read(std::process::id(), "cgroup")?)?);
    grants.as_ref().and_then(|_| in_cgroup()).or_else(|| {
        let (id, kind) = by_tag()?;
        // Anyone can take a lower tag. A container may show its user as root.
        let own =
            granted(id).filter(|it| current_uid() == 0 || it.owner_uid == Some(current_uid()));
        own.or_else(|| (kind == JobKind::Limited).then(|| job(id, None)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_slurms_own_cgroups_name_a_job() {
        let cases = [
            ("0::/system.slice/slurmstepd.scope/job_12/step_0/user/task_0", Some(12)),
            ("0::/system.slice/n1_slurmstepd.scope/job_12/step_extern/user/job_7", Some(12)),
            ("7:pids:/\n6:freezer:/slurm_n1/uid_1000/job_12/step_batch", Some(12)),
            ("0::/system.slice/slurmstepd.scope/system", None),
            ("0::/user.slice/user-1000.slice/user@1000.service/slurm/job_12", None),
        ];
        for (cgroups, job) in cases {
            assert_eq!(by_cgroup(cgroups), job, "{cgroups}");
        }
    }
}
