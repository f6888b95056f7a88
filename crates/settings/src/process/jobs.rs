//! The tree of a job that `gpufrac run` started, for its processes that have lost their
//! environment with no ancestor to read it from, as under `env -i` or `su -`.

use super::{procfs, record};
use crate::Tree;
use gpufrac_table::{Folder, pid_namespace};
use std::fs;

/// A record's name goes on with its PID.
fn prefix() -> String {
    format!("job-{}-", pid_namespace())
}

/// A large machine has thousands to test, and this is much quicker than a look at `/proc`.
fn has_ended(pid: &str) -> bool {
    let Some(pid) = pid.parse().ok().filter(|pid| *pid > 0) else { return true };
    // SAFETY: it takes integers, and signal 0 is never sent.
    let is_missing = unsafe { libc::kill(pid, 0) } != 0;
    is_missing && std::io::Error::last_os_error().raw_os_error() == Some(libc::ESRCH)
}

/// Records that this process is about to become a job, and removes the records of those that
/// have ended. A job that can't write the folder has only its environment.
pub fn record_job(folder: &Folder, tree: &Tree) {
    let prefix = prefix();
    for entry in fs::read_dir(folder.path()).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let pid = name.to_str().and_then(|name| name.strip_prefix(&prefix));
        if pid.is_some_and(has_ended) {
            let _ = fs::remove_file(entry.path());
        }
    }
    let pid = std::process::id();
    let _ = record::write(&folder.path().join(format!("{prefix}{pid}")), pid, tree);
}

/// The tree of the nearest job among this process and its ancestors.
pub(super) fn enclosing_job(folder: &Folder) -> Option<Tree> {
    let prefix = prefix();
    let mut line = std::iter::once(std::process::id()).chain(procfs::ancestors());
    line.find_map(|pid| {
        let record = record::read(&folder.path().join(format!("{prefix}{pid}")))?;
        (record.pid == pid).then(|| Tree::decode(&record.text))
    })?
}
