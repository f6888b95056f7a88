//! The steps on this node. Each has a slurmstepd, whose title is such as `slurmstepd: [12.batch]`.

use gpufrac_host::process_tree::status_field;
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

/// This process's parent, and then each one's.
pub fn ancestors() -> impl Iterator<Item = u32> {
    let parent = |pid: &u32| status_field(*pid, "PPid")?.parse().ok();
    std::iter::successors(parent(&std::process::id()), parent)
}

/// The job whose step this process descends from. `None` too where `/proc` hides root's processes.
pub fn enclosing_job() -> Option<u32> {
    ancestors().find_map(|pid| job_of(Process::new(pid.cast_signed()).ok()?))
}
