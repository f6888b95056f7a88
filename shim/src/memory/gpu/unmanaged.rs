//! Noticing unmanaged processes: those on the GPU that are not in the table, and so never wait.

use crate::driver::nvml::ProcessInfo;
use crate::gpu::Gpu;
use crate::lock;
use gpufrac_policy::swap::{Process, Residence};
use gpufrac_table::Folder;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

#[derive(Default)]
pub struct Unmanaged {
    are_present: AtomicBool,
    has_warned: AtomicBool,
    /// The PIDs that the table couldn't account for at the last look.
    suspects: Mutex<Vec<u32>>,
}

impl Unmanaged {
    pub fn are_present(&self) -> bool {
        self.are_present.load(Relaxed)
    }

    /// A process must be unaccounted for twice running, since a tenant that is exiting may leave the
    /// table before it leaves NVML's list. One that is starting joins before it has a context.
    pub fn look(&self, gpu: &Gpu, listed: &[ProcessInfo], are_pids_ours: bool) {
        let mut suspects: Vec<_> = listed.iter().map(|process| process.pid).collect();
        // Members whose PIDs can't be compared with NVML's may each be any one of its entries.
        let mut unmatched_members = 0;
        for pid in gpu.member.pids() {
            match pid.filter(|_| are_pids_ours) {
                Some(pid) => {
                    let index = suspects.iter().position(|&suspect| suspect == pid);
                    _ = index.map(|index| suspects.swap_remove(index));
                }
                None => unmatched_members += 1,
            }
        }
        if suspects.len() <= unmatched_members {
            suspects.clear();
        }
        let is_on_trial = |it: &Process| it.status.residence == Residence::OnTrial;
        if gpu.has_swapping()
            && gpu.member.with_card(|card, _| card.processes.iter().any(is_on_trial))
        {
            suspects.clear();
        }
        suspects.retain(|&pid| !(are_pids_ours && is_harmless(pid)));
        let earlier = std::mem::replace(&mut *lock(&self.suspects), suspects.clone());
        let lasting = suspects.iter().filter(|pid| earlier.contains(pid)).count();
        let count = lasting.saturating_sub(unmatched_members);
        self.are_present.store(count > 0, Relaxed);

        let snapshot = gpu.member.roster_snapshot();
        let tenant = snapshot.tenant();
        if count > 0
            && !gpu.is_under_mps
            && tenant.limits.share().is_some()
            && !self.has_warned.swap(true, Relaxed)
        {
            let owner = |pid| fs::metadata(format!("/proc/{pid}")).ok().filter(|_| are_pids_ours);
            let others = gpu.folder.other_private_folders();
            let users: Vec<_> = others.iter().map(|(user, _)| *user).collect();
            let is_theirs =
                |pid| owner(pid).map_or(!users.is_empty(), |it| users.contains(&it.uid()));
            let otherwise = if suspects.iter().any(is_theirs) {
                format!(
                    "in another user's private folder; to share one folder, \
                     run `sudo install -d -m 1777 {}`, and restart the jobs",
                    Folder::SYSTEM
                )
            } else {
                "with another GPUFRAC_DIR".into()
            };
            log!(
                Warn,
                "tenant {}'s compute share can't be guaranteed on {}: {count} {} there outside \
                 gpufrac, or {otherwise}",
                tenant.name,
                gpu.id,
                if count == 1 { "process runs" } else { "processes run" },
            );
        }
    }
}

/// A process that is exiting has no command line, and MPS's server only runs its clients' work.
fn is_harmless(pid: u32) -> bool {
    fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| {
        let program = line.split(|&byte| byte == 0).next().unwrap_or_default();
        line.is_empty() || program.ends_with(b"nvidia-cuda-mps-server")
    })
}
