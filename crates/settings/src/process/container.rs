//! The variables that a container was started with, for its processes that didn't inherit them:
//! an ssh login, a cron job, or a command under `env -i`.
//!
//! They are in the environment of the container's first process, but other users can't read that,
//! and servers such as sshd overwrite it. So that process records them in a file as it loads.

use super::identity::mount_namespace;
use super::procfs;
use super::read::CONTAINER_DIR;
use super::record::{self, Record};
use crate::{Foreign, Level, TenantSetting, Variables};
use gpufrac_table::pid_namespace;
use std::path::PathBuf;

/// The inode that Linux gives the machine's own PID namespace.
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

/// Containers may share one `/dev/shm`.
fn path() -> PathBuf {
    PathBuf::from(format!("{CONTAINER_DIR}/gpufrac-container-{}", mount_namespace()))
}

/// The container's variables, as the outermost level of every tree in it. `None` outside a
/// container, or in one that was given none.
pub(super) fn level() -> Option<Level> {
    let (pid, variables) = recorded().or_else(|| Some((1, of_init()?)))?;
    Some(Level::new(procfs::start_time(pid)?.rotate_left(u32::BITS) ^ mount_namespace(), variables))
}

/// Records the container's variables, if a process that has `own` is the first to know them.
pub(super) fn record(own: &Variables) {
    if !own.is_active() || recorded().is_some() {
        return;
    }
    // A first process that is static, as `--init` is, leaves the job to its child.
    let found = of_init().map(|variables| (1, variables));
    let ours = || is_first(own).then(|| (std::process::id(), own.clone()));
    if let Some((pid, variables)) = found.or_else(ours) {
        // Without the file, the others still read the first process's environment if they may.
        let _ = record::write(&path(), pid, &variables);
    }
}

fn is_inside(pid: u32) -> bool {
    procfs::shares_our_mounts(pid) == Some(true)
}

/// Not if it is only hidden, as other users' processes are on many clusters.
fn is_outside(pid: u32) -> bool {
    procfs::shares_our_mounts(pid) == Some(false)
}

/// Those of process 1, if that is the container's own.
fn of_init() -> Option<Variables> {
    let is_contained = pid_namespace() != HOST_PID_NAMESPACE && is_inside(1);
    let variables = is_contained.then(|| Variables::from_iter(procfs::environment(1)));
    variables.filter(Variables::is_active)
}

/// Whether this process begins a container that has no process 1 of its own. Services have mount
/// namespaces too, so it has to ask for one tenant for each container.
fn is_first(own: &Variables) -> bool {
    let is_auto = || {
        let file = super::read::read_file().ok().and_then(|file| file.tenant);
        let tenant = file.or_else(|| own.get("GPUFRAC_TENANT")?.parse().ok());
        let is_foreign = || Foreign::from_variables(|name| own.get(name).map(Into::into)).is_some();
        tenant.map_or_else(is_foreign, |tenant| tenant == TenantSetting::Auto)
    };
    is_auto() && is_outside(1) && procfs::parent(std::process::id()).is_none_or(is_outside)
}

/// The numbers of namespaces are used again, and on the host any user can leave a record.
fn recorded() -> Option<(u32, Variables)> {
    let Record { pid, text, is_trusted } = record::read(&path())?;
    let could_be_first = is_trusted || pid == 1 || is_outside(1);
    Some((pid, Variables::decode(&text)?)).filter(|_| could_be_first && is_inside(pid))
}
