//! A job that starts as root and goes on as another user, as many entry points do.

use super::SHIM;
use crate::text::say;
use anyhow::{Result, bail};
use gpufrac_bundle::Bundle;
use gpufrac_table::current_uid;
use rustix::thread::{CapabilitySet, capability_is_in_ambient_set};
use std::hash::{DefaultHasher, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Anybody else needs a set-user-ID program such as `sudo`, which drops `LD_PRELOAD` in any case.
fn may_change_user() -> bool {
    let is_capable = capability_is_in_ambient_set(CapabilitySet::SETUID) == Ok(true);
    // Root of a namespace that has one user has nobody to become. `procfs` has no reader for this.
    let is_alone = std::fs::read_to_string("/proc/self/uid_map")
        .is_ok_and(|map| map.split_whitespace().skip(2).eq(["1"]));
    !is_alone && (current_uid() == 0 || is_capable)
}

/// Whether every user can read this file, or enter this folder.
fn is_open_to_all(path: &Path) -> bool {
    let is_open = |step: &Path| {
        step.metadata().is_ok_and(|found| {
            let needed = if found.is_dir() { 0o111 } else { 0o444 };
            found.mode() & needed == needed
        })
    };
    path.canonicalize().is_ok_and(|real| real.ancestors().chain(path.ancestors()).all(is_open))
}

/// `shim`, or a copy if the job might become a user who can't read it. The loader would pass over
/// it then, and run the program unlimited.
pub fn readable(shim: PathBuf) -> PathBuf {
    if !may_change_user() || is_open_to_all(&shim) {
        return shim;
    }
    copy(&shim).unwrap_or_else(|error| {
        say(format_args!(
            "other users can't read {shim:?}, so the job will run unlimited if it changes user; \
             install gpufrac where they can ({error:#})"
        ));
        shim
    })
}

/// One for each build, which later runs use again.
fn copy(shim: &Path) -> Result<PathBuf> {
    let (bytes, mut hasher) = (std::fs::read(shim)?, DefaultHasher::new());
    hasher.write(&bytes);
    let (id, uid) = (format!("{:016x}", hasher.finish()), current_uid());
    let bundle = Bundle { id: &id, files: &[(SHIM, &bytes)] };
    // Temporary folders come last, since they may be cleaned while the job runs.
    let temporary = ["/dev/shm", "/tmp"].map(|dir| format!("{dir}/gpufrac-lib-{uid}"));
    let mut problems = Vec::new();
    for parent in ["/var/cache/gpufrac".into()].into_iter().chain(temporary) {
        match bundle.unpack_in(parent.as_ref(), uid).map(|dir| dir.join(SHIM)) {
            Ok(copy) if is_open_to_all(&copy) => return Ok(copy),
            Ok(copy) => problems.push(format!("{copy:?} is closed to them too")),
            Err(problem) => problems.push(format!("{problem:#}")),
        }
    }
    bail!("no copy could be made: {}", problems.join("; "))
}
