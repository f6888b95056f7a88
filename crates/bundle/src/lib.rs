//! The shim and the simulated driver as bytes in the binary, since `cargo install` copies no
//! libraries. A build of the whole workspace makes them as files, and carries none.

#[cfg(test)]
mod tests;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{Mode, StatVfsMountFlags, statvfs};
use std::fs::{self, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use tempfile::NamedTempFile;

pub static BUNDLE: Bundle<'static> = include!(concat!(env!("OUT_DIR"), "/bundle.rs"));

/// Whatever the umask: a job may go on as another user.
const MODE: u32 = 0o755;

pub struct Bundle<'a> {
    /// Changes with the contents, so that an upgrade leaves the files of running jobs alone.
    pub id: &'a str,
    pub files: &'a [(&'a str, &'a [u8])],
}

impl Bundle<'_> {
    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    /// The folder of the files, under `lib/gpufrac` in the first of `prefixes` that is fit for it.
    /// Only root, this user and `trusted_uid` may be able to replace them there.
    pub fn unpack(&self, prefixes: &[PathBuf], trusted_uid: u32) -> Result<PathBuf> {
        let mut problems = Vec::new();
        for prefix in prefixes {
            match self.unpack_in(&prefix.join("lib/gpufrac"), trusted_uid) {
                Ok(dir) => return Ok(dir),
                Err(problem) => problems.push(format!("{problem:#}")),
            }
        }
        bail!("cannot unpack the libraries: {}", problems.join("; "))
    }

    /// The same in a folder of its own directly under `parent`.
    pub fn unpack_in(&self, parent: &Path, trusted_uid: u32) -> Result<PathBuf> {
        let trusted = [0, rustix::process::geteuid().as_raw(), trusted_uid];
        let dir = make_dir(&parent.join(self.id), &trusted)?;
        ensure!(!is_noexec(&dir)?, "{dir:?} is on a file system that is mounted noexec");
        for (name, bytes) in self.files {
            let path = dir.join(name);
            let is_whole = fs::symlink_metadata(&path).is_ok_and(|found| {
                found.len() == bytes.len() as u64
                    && trusted.contains(&found.uid())
                    && found.mode() & 0o022 == 0
            });
            if !is_whole {
                write(&dir, &path, bytes).with_context(|| format!("cannot write {path:?}"))?;
            }
        }
        Ok(dir)
    }
}

/// Returns its real path. Nothing is made inside a folder that has not been checked.
fn make_dir(dir: &Path, trusted: &[u32]) -> Result<PathBuf> {
    if let Some(parent) = dir.parent().filter(|_| !dir.exists()) {
        make_dir(parent, trusted)?;
        match fs::DirBuilder::new().mode(MODE).create(dir) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            made => (made.and_then(|()| fs::set_permissions(dir, Permissions::from_mode(MODE))))
                .with_context(|| format!("cannot make {dir:?}"))?,
        }
    }
    let dir = dir.canonicalize().with_context(|| format!("cannot use {dir:?}"))?;
    for folder in dir.ancestors() {
        let found = fs::metadata(folder)?;
        // A folder's group is its owner's choice, and on many systems holds only that owner.
        let is_open = found.mode() & 0o002 != 0 && found.mode() & Mode::SVTX.bits() == 0;
        ensure!(trusted.contains(&found.uid()) && !is_open, "other users can change {folder:?}");
    }
    Ok(dir)
}

fn is_noexec(dir: &Path) -> io::Result<bool> {
    Ok(statvfs(dir)?.f_flag.contains(StatVfsMountFlags::NOEXEC))
}

/// By rename, so that no process ever maps half a library.
fn write(dir: &Path, path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = NamedTempFile::new_in(dir)?;
    file.write_all(bytes)?;
    file.as_file().set_permissions(Permissions::from_mode(MODE))?;
    file.as_file().sync_data()?;
    file.persist(path)?;
    Ok(())
}
