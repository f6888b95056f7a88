//! Whether a file is fit to be loaded into every program of a machine, root's included.

use super::list::{FILE, SEPARATORS};
use crate::libraries::{SHIM, check_loader_path, this_program};
use anyhow::{Context, Result, ensure};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

pub fn check(path: &Path) -> Result<()> {
    check_loader_path(path, FILE, &format!("{SEPARATORS}#"))?;
    ensure!(path.ends_with(SHIM), "{path:?} must be named {SHIM}, so that `disable` can find it");
    ensure!(path.is_absolute(), "{path:?} is not a whole path; run `gpufrac preload enable`");
    let real = path.canonicalize().with_context(|| format!("cannot use {path:?}"))?;
    // First, so that root never runs code that someone else could have put there.
    for step in real.ancestors().chain(path.ancestors()) {
        if let Some(fault) = fault(step)? {
            anyhow::bail!(
                "{step:?} {fault}; use a copy: `install -m 644 {real:?} /usr/local/lib/`, then \
                 `gpufrac preload enable --library /usr/local/lib/{SHIM}`"
            );
        }
    }
    check_loads(path)
}

fn fault(path: &Path) -> Result<Option<&'static str>> {
    let found = path.metadata().with_context(|| format!("cannot look at {path:?}"))?;
    // In a sticky folder, only root can replace what root owns.
    let is_sticky = found.is_dir() && found.mode() & libc::S_ISVTX != 0;
    let open_to_all = if found.is_dir() { 0o111 } else { 0o444 };
    Ok(if found.uid() != 0 || (found.mode() & 0o022 != 0 && !is_sticky) {
        Some("can be changed by users other than root, who could then run code as root")
    } else if found.mode() & open_to_all != open_to_all {
        Some("is closed to some users, whose programs would run unlimited")
    } else {
        None
    })
}

/// The loader says so on stderr when it passes over a preload, and a damaged one can crash.
fn check_loads(path: &Path) -> Result<()> {
    let mut trial = Command::new(this_program()?);
    trial.arg("--version").env("LD_PRELOAD", path).env("LD_BIND_NOW", "1");
    let outcome = trial.output().context("cannot start a process to check the library")?;
    // The loader may be complaining of someone else's entry.
    let stderr = String::from_utf8_lossy(&outcome.stderr);
    let complaint = stderr.lines().find(|line| line.contains(&*path.to_string_lossy()));
    ensure!(
        outcome.status.success() && complaint.is_none(),
        "{path:?} does not load ({}); install it again",
        complaint.unwrap_or("it crashes")
    );
    Ok(())
}
