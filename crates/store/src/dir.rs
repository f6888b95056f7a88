//! The folder where the daemon keeps what has to outlive it.

use anyhow::{Context, Result, ensure};
use gpufrac_host::files::{Durability, replace};
use gpufrac_table::{Folder, current_uid};
use std::ffi::OsString;
use std::fs::{self, DirBuilder, Permissions};
use std::io::ErrorKind;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

pub const CONFIG_PATH: &str = "/etc/gpufrac/daemon.toml";
const SYSTEM: &str = "/var/lib/gpufrac";
/// The default state folder of any table but the machine's, in the table's folder.
pub const STATE_DIR: &str = "state";
/// A file in the table's folder that says where the state folder is.
pub const STATE_PATH_FILE: &str = "state-path";

/// The state folder of `folder`'s daemon, whether or not that is running.
pub fn state_dir(folder: &Folder) -> PathBuf {
    let path_file = folder.path().join(STATE_PATH_FILE);
    let is_a_daemons = |found: fs::Metadata| found.is_file() && folder.may_grant(found.uid());
    let read = path_file.symlink_metadata().is_ok_and(is_a_daemons).then(|| fs::read(&path_file));
    if let Some(Ok(path)) = read {
        return OsString::from_vec(path).into();
    }
    let config = is_the_machines(folder).then(|| fs::read_to_string(CONFIG_PATH).ok()).flatten();
    choose_state_dir(config.and_then(|text| configured(&text)).as_deref(), folder)
}

/// The config's `state_dir`, if the daemon would take it. Judging the other keys is for the daemon.
fn configured(text: &str) -> Option<PathBuf> {
    let config = toml::de::DeTable::parse(text).ok()?.into_inner();
    Some(PathBuf::from(config.get("state_dir")?.get_ref().as_str()?)).filter(|it| it.is_absolute())
}

/// Root's default table. Any other has state of its own, so that two daemons never share theirs.
fn is_the_machines(folder: &Folder) -> bool {
    let is_roots = fs::metadata(folder.path()).map_or(current_uid(), |found| found.uid()) == 0;
    is_roots && folder.path() == Folder::locate(None).path()
}

/// The state folder of a daemon whose config has this `state_dir`.
pub fn choose_state_dir(configured: Option<&Path>, folder: &Folder) -> PathBuf {
    let default =
        || if is_the_machines(folder) { SYSTEM.into() } else { folder.path().join(STATE_DIR) };
    configured.map_or_else(default, Path::to_owned)
}

/// Makes `dir` if need be, and says in `folder` where it is.
pub fn prepare(dir: &Path, folder: &Folder) -> Result<()> {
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
    let path_file = folder.path().join(STATE_PATH_FILE);
    replace(&path_file, dir.as_os_str().as_bytes(), Durability::Daemon)
        .with_context(|| format!("cannot write {path_file:?}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn state_dir_reads_as_the_daemon_reads_it() {
        let text = "\u{feff}state_dir = '/a b '\r\ngroups.a.max_memory = 18446744073709551615\r\n";
        assert_eq!(configured(text), Some("/a b ".into()));
        for text in ["state_dir = 'a'", "[tenants.a]\nstate_dir = '/a'"] {
            assert_eq!(configured(text), None, "{text}");
        }
    }
}
