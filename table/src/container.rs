//! The variables that a container was started with, for its processes that didn't inherit them:
//! an ssh login, a cron job, or a command under `env -i`.
//!
//! They are in the environment of the container's first process, but other users can't read that,
//! and servers such as sshd overwrite it. So that process records them in a file as it loads.

use crate::folder::{self, user};
use crate::identity::mount_namespace;
use crate::mapping::pid_namespace;
use crate::procfs;
use crate::settings::CONTAINER_DIR;
use gpufrac_policy::settings::{Foreign, Level, TenantSetting, Variables};
use std::fs::{self, OpenOptions, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;

/// The inode that Linux gives the machine's own PID namespace.
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;
const MAX_RECORD_BYTES: u64 = 64 * 1024;

/// Containers may share one `/dev/shm`.
fn path() -> PathBuf {
    PathBuf::from(format!("{CONTAINER_DIR}/gpufrac-container-{}", mount_namespace()))
}

/// The container's variables, as the outermost level of every tree in it. `None` outside a
/// container, or in one that was given none.
pub(crate) fn level() -> Option<Level> {
    let (pid, variables) = recorded().or_else(|| Some((1, of_init()?)))?;
    Some(Level::new(procfs::start_time(pid)?.rotate_left(u32::BITS) ^ mount_namespace(), variables))
}

/// Records the container's variables, if a process that has `own` is the first to know them.
pub(crate) fn record(own: &Variables) {
    if !own.is_active() || recorded().is_some() {
        return;
    }
    // A first process that is static, as `--init` is, leaves the job to its child.
    let found = of_init().map(|variables| (1, variables));
    if let Some((pid, variables)) =
        found.or_else(|| is_first(own).then(|| (std::process::id(), own.clone())))
    {
        // Without the file, the others still read the first process's environment if they may.
        let _ = write(pid, &variables);
    }
}

/// Those of process 1, if that is the container's own.
fn of_init() -> Option<Variables> {
    let is_contained = pid_namespace() != HOST_PID_NAMESPACE && procfs::shares_our_mounts(1);
    let variables = is_contained.then(|| Variables::from_iter(procfs::environment(1)));
    variables.filter(Variables::is_active)
}

/// Whether this process begins a container that has no process 1 of its own. Services have mount
/// namespaces too, so it has to ask for one tenant for each container.
fn is_first(own: &Variables) -> bool {
    let is_auto = || {
        let file = crate::settings::read_file().ok().and_then(|file| file.tenant);
        let tenant = file.or_else(|| own.get("GPUFRAC_TENANT")?.parse().ok());
        let is_foreign = || Foreign::from_variables(|name| own.get(name).map(Into::into)).is_some();
        tenant.map_or_else(is_foreign, |tenant| tenant == TenantSetting::Auto)
    };
    !procfs::shares_our_mounts(1)
        && !procfs::parent(std::process::id()).is_some_and(procfs::shares_our_mounts)
        && is_auto()
}

/// The first process's PID, its start time and its variables, with spaces between them.
fn write(pid: u32, variables: &Variables) -> io::Result<()> {
    let started = procfs::start_time(pid).ok_or(io::ErrorKind::NotFound)?;
    let text = format!("{pid} {started} {variables}");
    folder::check_size_limit(text.len() as u64)?;
    let staged = path().with_extension(std::process::id().to_string());
    let mut file = OpenOptions::new().write(true).create_new(true).open(&staged)?;
    (file.write_all(text.as_bytes()))
        .and_then(|()| file.set_permissions(Permissions::from_mode(0o644)))
        .and_then(|()| fs::rename(&staged, path()))
        .or_else(|_| fs::remove_file(&staged))
}

/// A record counts while its process lives, since the numbers of namespaces are used again.
fn recorded() -> Option<(u32, Variables)> {
    let file = folder::open(&path(), false).ok()?;
    let writer = file.metadata().ok()?.uid();
    let text = io::read_to_string(file.take(MAX_RECORD_BYTES)).ok()?;
    let mut fields = text.splitn(3, ' ');
    let (pid, started) = (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
    // Anyone can write in that folder, on the host too.
    let owner = fs::metadata(format!("/proc/{pid}")).ok()?.uid();
    let could_be_first = pid == 1 || !procfs::shares_our_mounts(1);
    let is_trusted = [0, user()].contains(&writer) || (writer == owner && could_be_first);
    let is_current = procfs::start_time(pid) == Some(started) && procfs::shares_our_mounts(pid);
    Some((pid, Variables::decode(fields.next()?)?)).filter(|_| is_trusted && is_current)
}
