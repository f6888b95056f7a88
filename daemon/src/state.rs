//! The folder where the daemon keeps what has to outlive it.

use crate::presence::may_grant;
use crate::{Config, current_uid};
use anyhow::{Context, Result, ensure};
use gpufrac_table::Folder;
use std::ffi::OsString;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

/// Starts the name of whatever the daemon is about to rename into place.
pub(crate) const STAGED: &str = ".daemon-";
const SYSTEM: &str = "/var/lib/gpufrac";
/// In the table's folder: the state folder by default, and a file that says where it is.
pub(crate) const INSIDE: &str = "state";
pub(crate) const POINTER: &str = "state-path";

/// The state folder of `folder`'s daemon, whether or not that is running.
pub fn state_dir(folder: &Folder) -> PathBuf {
    let pointer = folder.path().join(POINTER);
    let is_a_daemons = |found: fs::Metadata| found.is_file() && may_grant(folder, found.uid());
    let read = pointer.symlink_metadata().is_ok_and(is_a_daemons).then(|| fs::read(&pointer));
    if let Some(Ok(path)) = read {
        return OsString::from_vec(path).into();
    }
    let config = is_the_machines(folder).then(|| Config::read(Path::new(Config::DEFAULT_PATH)));
    chosen(&config.and_then(Result::ok).unwrap_or_default(), folder)
}

/// Root's default table. Any other has state of its own, so that two daemons never share theirs.
fn is_the_machines(folder: &Folder) -> bool {
    let is_roots = fs::metadata(folder.path()).map_or(current_uid(), |found| found.uid()) == 0;
    is_roots && folder.path() == Folder::locate(None).path()
}

/// The state folder of a daemon that starts with `config`.
pub fn chosen(config: &Config, folder: &Folder) -> PathBuf {
    let default =
        || if is_the_machines(folder) { SYSTEM.into() } else { folder.path().join(INSIDE) };
    config.state_dir.clone().unwrap_or_else(default)
}

/// Makes `dir` if need be, and says in `folder` where it is.
pub(crate) fn prepare(dir: &Path, folder: &Folder) -> Result<()> {
    let make = || {
        fs::create_dir_all(dir.parent().unwrap_or(dir))?;
        match DirBuilder::new().mode(0o755).create(dir) {
            // Whatever the umask, every user's `usage` has to read it.
            Ok(()) => fs::set_permissions(dir, Permissions::from_mode(0o755))?,
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            Err(error) => return Err(error),
        }
        Ok((dir.symlink_metadata()?, dir.metadata()?))
    };
    let (name, found) =
        make().with_context(|| format!("cannot make {dir:?} (state_dir chooses another)"))?;
    ensure!(
        [0, current_uid()].contains(&name.uid())
            && found.is_dir()
            && found.uid() == current_uid()
            && found.mode() & 0o022 == 0,
        "{dir:?} must be a folder that only the daemon's user can write, or others could forge \
         grants; fix it, or set state_dir to another"
    );
    let pointer = folder.path().join(POINTER);
    replace(&pointer, dir.as_os_str().as_bytes(), Outlives::Daemon)
        .with_context(|| format!("cannot write {pointer:?}"))
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Outlives {
    Daemon,
    /// Waits for the disk.
    PowerCut,
}

/// Readers see the old file or the new one, and a link at `path` is replaced rather than followed.
pub(crate) fn replace(path: &Path, contents: &[u8], outlives: Outlives) -> io::Result<()> {
    let dir = path.parent().unwrap_or(path);
    let mut staged = tempfile::NamedTempFile::with_prefix_in(STAGED, dir)?;
    staged.write_all(contents)?;
    staged.as_file().set_permissions(Permissions::from_mode(0o644))?;
    if outlives == Outlives::Daemon {
        return Ok(staged.persist(path).map(drop)?);
    }
    staged.as_file().sync_all()?;
    staged.persist(path)?;
    File::open(dir)?.sync_all()
}

/// Clears away what a daemon that was killed left half made. The caller is the folder's one daemon.
pub(crate) fn remove_staged(dir: &Path) {
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        if entry.file_name().as_bytes().starts_with(STAGED.as_bytes()) {
            // One that stays does no harm.
            let _ = fs::remove_file(entry.path());
        }
    }
}
