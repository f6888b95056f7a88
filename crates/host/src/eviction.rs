//! Ending a tenant's processes: SIGTERM, and after a grace period SIGKILL.
//!
//! The caller may be root, and any user can write any PID in the table. So a process is signalled
//! only if the kernel agrees that it is the tenant's: it has that GPU's live file mapped, or carries
//! the job's process tag, and it belongs to the right user. It is then known by its start time, and
//! signalled through a pidfd, so a later process with its PID is never hit.

use crate::process_tree::{ProcessTree, all_pids, inner_pid, start_time, status_field};
use crate::snapshot::login;
use gpufrac_api::{ApiError, Code};
use gpufrac_policy::{GpuUuid, Grants, TenantName};
use gpufrac_settings::tag_of;
use gpufrac_table::{Folder, ProcessSnapshot};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};
use std::{fs, io};

/// Time to save a checkpoint, unless the caller gives another.
pub const DEFAULT_GRACE: Duration = Duration::from_secs(10);
pub const MAX_GRACE: Duration = Duration::from_secs(3600);

/// Whom to end.
#[derive(Clone, Default)]
pub struct Target {
    /// As the table lists them.
    pub members: Vec<(GpuUuid, ProcessSnapshot)>,
    /// A job's. All their processes are ended, on a GPU or not.
    pub trees: Vec<ProcessTree>,
    /// Other users' processes are spared.
    pub owner_uid: Option<u32>,
}

impl Target {
    /// The processes on GPUs of the tenant called `name`. With a `user`, only theirs.
    pub fn find(
        folder: &Folder,
        grants: &Grants,
        name: &TenantName,
        user: Option<u32>,
    ) -> Result<Self, ApiError> {
        let (mut members, mut keys, mut strangers) = (Vec::new(), BTreeSet::new(), Vec::new());
        let mut is_granted = false;
        for gpu in folder.gpus().map_err(|error| Code::Failed.because(error))? {
            let tenants = folder.snapshot(gpu, None, grants, None).map(|table| table.tenants);
            for entry in tenants.into_iter().flatten().filter(|it| it.tenant.name == *name) {
                for process in entry.processes {
                    if user.is_some_and(|user| user != process.owner_uid) {
                        strangers.push(process.owner_uid);
                    } else {
                        is_granted |= entry.tenant.grant.is_some();
                        keys.insert(entry.tenant.key);
                        members.push((gpu, process));
                    }
                }
            }
        }
        let users: BTreeSet<_> = members.iter().map(|(_, process)| process.owner_uid).collect();
        if keys.len() > 1 && users.len() > 1 {
            let users = Vec::from_iter(users.into_iter().map(login)).join(", ");
            let error = format!("several users have a tenant {name}: {users}; choose with --user");
            return Err(Code::Conflict.because(error));
        }
        if let Some(other) = strangers.first().filter(|_| members.is_empty()) {
            return Err(Code::Forbidden.because(format!(
                "the processes of tenant {name} are {}'s, and a user may end only their own",
                login(*other)
            )));
        }
        let grant = grants.entries.iter().find(|grant| is_granted && grant.name == *name);
        let owner_uid = user.or(grant.and_then(|grant| grant.owner_uid));
        Ok(Self { members, trees: Vec::new(), owner_uid })
    }

    fn may_end(&self, process: Victim) -> bool {
        // Root's jobs may change user.
        let owner = self.owner_uid.filter(|owner| *owner != 0);
        process.pid != std::process::id() && owner.is_none_or(|owner| owner == process.uid)
    }

    fn tagged(&self) -> impl Iterator<Item = Victim> {
        let tree_of =
            |pid| tag_of(pid).and_then(|tag| self.trees.iter().find(|it| it.tag == Some(tag)));
        let pids = (!self.trees.is_empty()).then(all_pids).into_iter().flatten();
        // The tag is read again once the process is pinned down by its start time.
        let found = pids.filter(move |pid| tree_of(*pid).is_some()).filter_map(Victim::of);
        let found = found.filter(move |process| {
            tree_of(process.pid).is_some_and(|tree| tree.uid == 0 || tree.uid == process.uid)
        });
        let watched = self.trees.iter().filter_map(|tree| {
            Victim::of(tree.pid).filter(|process| process.started == tree.started)
        });
        found.chain(watched).filter(|process| self.may_end(*process))
    }

    fn on_gpus(&self, folder: &Folder) -> io::Result<Vec<Victim>> {
        let has_contained = self.members.iter().any(|(_, member)| !member.shares_pid_namespace);
        let contained = has_contained.then(all_pids).into_iter().flatten().filter_map(|pid| {
            let namespace = fs::metadata(format!("/proc/{pid}/ns/pid")).ok()?.ino();
            Some(((namespace, inner_pid(pid)?), pid))
        });
        let (contained, mut found): (Vec<_>, _) = (contained.collect(), Vec::new());
        for (gpu, member) in &self.members {
            // A container's users may have other numbers outside it.
            let process = if member.shares_pid_namespace {
                Victim::of(member.pid).filter(|process| process.has_user(member.owner_uid))
            } else {
                let known = contained.iter().find(|it| it.0 == (member.pid_namespace, member.pid));
                known.and_then(|(_, pid)| Victim::of(*pid))
            };
            if let Some(process) = process.filter(|process| self.may_end(*process))
                && process.has_mapped(fs::metadata(folder.live_path(*gpu))?.ino())?
            {
                found.push(process);
            }
        }
        Ok(found)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Victim {
    pid: u32,
    started: u64,
    /// Its real user, and its effective one.
    uid: u32,
    effective_uid: u32,
}

impl Victim {
    /// Whatever is read of `pid` after this is this process's, or else it can't be signalled.
    fn of(pid: u32) -> Option<Self> {
        let (started, uids) = (start_time(pid)?, status_field(pid, "Uid")?);
        let mut uids = uids.split_whitespace().map(|uid| uid.parse().ok());
        Some(Self { pid, started, uid: uids.next()??, effective_uid: uids.next()?? })
    }

    fn has_user(self, uid: u32) -> bool {
        // It may have joined the table as root, and changed user since.
        [0, self.uid, self.effective_uid].contains(&uid)
    }

    fn is_alive(&self) -> bool {
        start_time(self.pid) == Some(self.started)
    }

    /// The device is left out, since overlay file systems report another one here.
    fn has_mapped(self, inode: u64) -> io::Result<bool> {
        // The first thread may have exited, and then has no mappings.
        for task in fs::read_dir(format!("/proc/{}/task", self.pid)).into_iter().flatten().flatten()
        {
            let maps = match fs::read(task.path().join("maps")) {
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                    return Err(self.failure(error));
                }
                maps => String::from_utf8_lossy(&maps.unwrap_or_default()).into_owned(),
            };
            if !maps.is_empty() {
                let inode = inode.to_string();
                let mut live = maps.lines().filter(|line| line.ends_with("live"));
                return Ok(live.any(|line| line.split_whitespace().nth(4) == Some(&inode)));
            }
        }
        Ok(false)
    }

    fn signal(self, signal: Signal) -> io::Result<()> {
        let Some(pid) = Pid::from_raw(self.pid.cast_signed()) else { return Ok(()) };
        // Checked after the pidfd is open, which then stands for this process and no other.
        let sent = pidfd_open(pid, PidfdFlags::empty()).and_then(|pidfd| {
            if self.is_alive() { pidfd_send_signal(pidfd, signal) } else { Ok(()) }
        });
        match sent {
            Err(error) if error != Errno::SRCH && self.is_alive() => {
                Err(self.failure(error.into()))
            }
            _ => Ok(()),
        }
    }

    fn failure(self, error: io::Error) -> io::Error {
        let (pid, user) = (self.pid, login(self.uid));
        io::Error::new(error.kind(), format!("cannot end process {pid} of user {user}: {error}"))
    }
}

/// Processes that have been told to end.
pub struct Eviction {
    target: Target,
    left: BTreeSet<Victim>,
    kill_at: Instant,
}

impl Eviction {
    /// Sends SIGTERM. It signals nobody unless it may signal everyone.
    pub fn start(folder: &Folder, target: Target, grace: Duration) -> io::Result<Self> {
        let left: BTreeSet<_> =
            target.on_gpus(folder)?.into_iter().chain(target.tagged()).collect();
        // A stopped process can't act on SIGTERM. Continuing it also tests our right to signal it.
        for signal in [Signal::CONT, Signal::TERM] {
            left.iter().try_for_each(|process| process.signal(signal))?;
        }
        Ok(Self { target, left, kill_at: Instant::now() + grace })
    }

    /// Ends the grace period no later than `grace` from now.
    pub fn hasten(&mut self, grace: Duration) {
        self.kill_at = self.kill_at.min(Instant::now() + grace);
    }

    pub fn pids(&self) -> Vec<u32> {
        self.left.iter().map(|process| process.pid).collect()
    }

    /// To be called until it has no [`Self::pids`]. Returns whether it sent SIGKILL.
    ///
    /// A job's later processes get no SIGTERM, since they may be saving its work.
    pub fn advance(&mut self) -> io::Result<bool> {
        let is_due = Instant::now() >= self.kill_at;
        self.left.retain(Victim::is_alive);
        if is_due || self.left.is_empty() {
            self.left.extend(self.target.tagged());
        }
        let due = self.left.iter().filter(|_| is_due);
        let outcomes: Vec<_> = due.map(|process| process.signal(Signal::KILL)).collect();
        let has_killed = !outcomes.is_empty();
        outcomes.into_iter().collect::<io::Result<()>>().map(|()| has_killed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::process::ExitStatusExt;
    use std::process::{Command, Stdio};

    #[test]
    fn a_later_process_with_the_same_pid_is_not_signalled() {
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let process = Victim::of(child.id()).unwrap();
        Victim { started: process.started - 1, ..process }.signal(Signal::KILL).unwrap();
        process.signal(Signal::TERM).unwrap();
        let _input = child.stdin.take();
        assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGTERM));
    }
}
