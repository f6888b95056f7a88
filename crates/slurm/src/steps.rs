//! The steps on this node. Each has a slurmstepd, whose title is such as `slurmstepd: [12.batch]`.

use gpufrac_settings::ancestors;
use procfs::process::Process;
use std::collections::HashSet;

fn job_of(process: Process) -> Option<u32> {
    let title = process.cmdline().ok()?;
    let job = title.first()?.strip_prefix("slurmstepd: [")?.split('.').next()?.parse().ok();
    // Anyone can take such a title.
    job.filter(|_| process.status().is_ok_and(|status| status.ruid == 0))
}

pub fn running_jobs() -> HashSet<u32> {
    procfs::process::all_processes().into_iter().flatten().flatten().filter_map(job_of).collect()
}

/// The job whose step this process descends from. `None` too where `/proc` hides root's processes.
pub fn enclosing_job() -> Option<u32> {
    ancestors().find_map(|pid| job_of(Process::new(pid.cast_signed()).ok()?))
}
