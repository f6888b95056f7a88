//! Following a job's process tree from outside it.
//!
//! A child can leave its parent and its session, close its descriptors and overwrite its
//! environment, and an unprivileged `run` can't make a cgroup. But it inherits resource limits,
//! which anyone can read. So `run` gives its job a random *process tag* in one of them. The daemon
//! watches one process, and when that ends looks for another with the same tag.

use gpufrac_settings::tag_of;
use procfs::FromRead;
use procfs::process::Stat;
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};
use serde::{Deserialize, Serialize};
use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::unix::fs::MetadataExt;

/// Each lists only the processes that are new since the last, so two are usually enough.
const MAX_SEARCH_ROUNDS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ProcessTree {
    pub uid: u32,
    /// The process that is watched.
    pub pid: u32,
    /// In clock ticks since boot. Tells it from a later process with its PID.
    pub started: u64,
    #[serde(rename = "mark")]
    pub tag: Option<u64>,
}

/// The value of a line of `/proc/PID/status`, such as `PPid`. `procfs` rejects the whole file if the
/// process's name isn't UTF-8.
pub fn status_field(pid: u32, name: &str) -> Option<String> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    status.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().into()))
}

/// The PID that a process in a container knows itself by. `None` for one in our own namespace.
pub(crate) fn inner_pid(pid: u32) -> Option<u32> {
    status_field(pid, "NSpid")?.split_whitespace().skip(1).last()?.parse().ok()
}

/// `procfs` would open every process, and hide the PIDs of those that have just exited.
pub(crate) fn all_pids() -> impl Iterator<Item = u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// `None` once it has ended, even if nobody has reaped it.
pub(crate) fn start_time(pid: u32) -> Option<u64> {
    let stat = Stat::from_file(format!("/proc/{pid}/stat")).ok()?;
    // A process whose first thread has exited looks like a zombie too.
    (!matches!((stat.state, stat.num_threads), ('Z' | 'X', 0 | 1))).then_some(stat.starttime)
}

impl ProcessTree {
    pub fn of(pid: u32, uid: u32) -> Option<Self> {
        Some(Self { uid, pid, started: start_time(pid)?, tag: tag_of(pid) })
    }

    /// Costs next to nothing, and takes a zombie or a reused PID for the watched process.
    pub fn pid_exists(&self) -> bool {
        let pid = self.pid.try_into().ok().and_then(Pid::from_raw);
        pid.is_some_and(|pid| test_kill_process(pid) != Err(Errno::SRCH))
    }

    pub fn is_alive(&self) -> bool {
        start_time(self.pid) == Some(self.started)
    }

    /// Whether the watched process is stopped, as by Ctrl-Z or a debugger.
    pub fn is_stopped(&self) -> bool {
        let stat = Stat::from_file(format!("/proc/{}/stat", self.pid));
        stat.is_ok_and(|stat| matches!(stat.state, 'T' | 't'))
    }
}

/// For each of `trees` that has a process left, the tree with that one watched, by tag.
pub fn successors(trees: &[ProcessTree]) -> HashMap<u64, ProcessTree> {
    let mut wanted: HashMap<_, _> = trees.iter().filter_map(|it| Some((it.tag?, it))).collect();
    let (mut found, mut seen) = (HashMap::new(), HashSet::new());
    // A process may fork and exit between the listing and our look at it.
    for _ in 0..MAX_SEARCH_ROUNDS {
        let seen_before = seen.len();
        let pids = (!wanted.is_empty()).then(all_pids).into_iter().flatten();
        for pid in pids.filter(|pid| seen.insert(*pid)) {
            let Some((&tag, &&tree)) = tag_of(pid).and_then(|it| wanted.get_key_value(&it)) else {
                continue;
            };
            // Another user could copy the tag. Root owns the entry of a set-user-ID process.
            let is_theirs = |owner| tree.uid == 0 || owner == 0 || owner == tree.uid;
            if fs::metadata(format!("/proc/{pid}")).is_ok_and(|found| is_theirs(found.uid()))
                && let Some(started) = start_time(pid)
            {
                found.insert(tag, ProcessTree { pid, started, ..tree });
                wanted.remove(&tag);
            }
        }
        if seen.len() == seen_before {
            break;
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn no_command_name_moves_the_start_time(
            command in proptest::string::bytes_regex(r"(?-u)[() :\nZ1\xff]{0,15}").unwrap(),
        ) {
            let thread = rustix::thread::gettid().as_raw_pid().cast_unsigned();
            let read = || (start_time(thread).unwrap(), status_field(thread, "PPid").unwrap());
            let before = read();
            rustix::thread::set_name(&std::ffi::CString::new(command).unwrap()).unwrap();
            assert_eq!(read(), before);
        }
    }
}
