//! Replacing the daemon's files whole.

use anyhow::Context;
use gpufrac_table::Folder;
use std::fs::{self, File, Permissions};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

/// Starts the name of whatever the daemon is about to rename into place.
pub const STAGED: &str = ".daemon-";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Durability {
    Daemon,
    /// Waits for the disk.
    PowerCut,
}

/// Readers see the old file or the new one, and a link at `path` is replaced rather than followed.
pub fn replace(path: &Path, contents: &[u8], durability: Durability) -> io::Result<()> {
    let dir = path.parent().unwrap_or(path);
    let mut staged = tempfile::NamedTempFile::with_prefix_in(STAGED, dir)?;
    staged.write_all(contents)?;
    staged.as_file().set_permissions(Permissions::from_mode(0o644))?;
    if durability == Durability::Daemon {
        return Ok(staged.persist(path).map(drop)?);
    }
    staged.as_file().sync_all()?;
    staged.persist(path)?;
    File::open(dir)?.sync_all()
}

/// In a folder that all may write, anyone could have left something under one of these names. It is
/// moved rather than removed, since it may be a folder with anything in it.
pub fn move_foreign(folder: &Folder, names: &[&str]) -> anyhow::Result<()> {
    for name in names {
        let path = folder.path().join(name);
        if fs::symlink_metadata(&path).is_ok_and(|found| !folder.may_grant(found.uid())) {
            let aside = format!("{name}.foreign-{:016x}", RandomState::new().hash_one(name));
            fs::rename(&path, folder.path().join(aside))
                .with_context(|| format!("cannot move away {path:?}, which is another user's"))?;
        }
    }
    Ok(())
}

/// Clears away what a daemon that was killed left half made. The caller is the folder's one daemon.
pub fn remove_staged(dir: &Path) {
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        if entry.file_name().as_bytes().starts_with(STAGED.as_bytes()) {
            // One that stays does no harm.
            let _ = fs::remove_file(entry.path());
        }
    }
}
