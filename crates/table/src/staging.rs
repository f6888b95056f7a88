//! How files get into the folder: whole, or not at all.

use crate::error::{Cause, Error};
use crate::folder::{Folder, check_size_limit};
use std::ffi::{CString, c_char, c_int};
use std::fs::{self, OpenOptions, Permissions};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;
use std::time::Duration;

const PREFIX: &str = ".staged-";
/// Staging takes a millisecond, so a file this old is a killed process's.
const ABANDONED_AFTER: Duration = Duration::from_secs(60);

pub(crate) fn staged_name() -> String {
    // Forked children inherit the hasher's keys, so the PID goes in too.
    format!("{PREFIX}{:016x}", RandomState::new().hash_one(std::process::id()))
}

/// Replaces a file that every user may read. A reader sees the old contents or the new.
pub fn replace_file(path: &Path, contents: &[u8]) -> io::Result<()> {
    check_size_limit(contents.len() as u64)?;
    let staged = path.with_file_name(staged_name());
    // Whatever the umask, nobody else may open it for writing before it has its mode.
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&staged)?;
    (file.write_all(contents))
        .and_then(|()| file.set_permissions(Permissions::from_mode(0o644)))
        .and_then(|()| fs::rename(&staged, path))
        .inspect_err(|_| _ = fs::remove_file(&staged))
}

impl Folder {
    /// Writes `contents` under a temporary name, for `publish` to give it its real one whole.
    ///
    /// Whoever may read or write the folder may do so to the file, within `max_mode`. Writing
    /// every byte makes a full file system an error now instead of a SIGBUS later.
    pub(crate) fn stage(
        &self,
        contents: &mut dyn io::Read,
        max_mode: u32,
        publish: impl FnOnce(&Path) -> io::Result<()>,
    ) -> io::Result<()> {
        self.remove_abandoned();
        let folder = fs::metadata(self.path())?;
        let mode = folder.mode() & max_mode;
        let staged = self.path().join(staged_name());
        let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&staged)?;
        // The mode means the folder's owner and group. Only root can give the file to that owner.
        let _ = fchown(&file, Some(folder.uid()), Some(folder.gid()))
            .or_else(|_| fchown(&file, None, Some(folder.gid())));
        let result = io::copy(contents, &mut file)
            .and_then(|_| file.flush())
            .and_then(|()| file.set_permissions(Permissions::from_mode(mode)))
            .and_then(|()| publish(&staged));
        // After a rename it is already gone.
        let _ = fs::remove_file(&staged);
        result
    }

    fn remove_abandoned(&self) {
        for entry in fs::read_dir(self.path()).into_iter().flatten().flatten() {
            let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
            if entry.file_name().as_bytes().starts_with(PREFIX.as_bytes())
                && age() > Some(ABANDONED_AFTER)
            {
                let _ = fs::remove_file(entry.path());
            }
        }
    }

    pub(crate) fn check_writable(&self) -> Result<(), Error> {
        // SAFETY: the path is a C string.
        self.ask(&mut |path| unsafe {
            libc::faccessat(libc::AT_FDCWD, path, libc::W_OK, libc::AT_EACCESS)
        })
    }

    pub(crate) fn check_room_for(&self, bytes: u64) -> Result<(), Error> {
        self.remove_abandoned();
        // SAFETY: it is all integers.
        let mut found: libc::statvfs = unsafe { std::mem::zeroed() };
        // SAFETY: the path is a C string, and the call writes one `statvfs`.
        self.ask(&mut |path| unsafe { libc::statvfs(path, &raw mut found) })?;
        // A file system with no limit has a size of 0.
        if found.f_blocks > 0 && found.f_bfree.saturating_mul(found.f_frsize) < bytes {
            return Err(Cause::Io(io::Error::from_raw_os_error(libc::ENOSPC)).at(self.path()));
        }
        Ok(())
    }

    /// Makes a system call on the folder's path.
    fn ask(&self, call: &mut dyn FnMut(*const c_char) -> c_int) -> Result<(), Error> {
        let mut ask = || match call(CString::new(self.path().as_os_str().as_bytes())?.as_ptr()) {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        };
        ask().map_err(|error| Cause::Io(error).at(self.path()))
    }
}
