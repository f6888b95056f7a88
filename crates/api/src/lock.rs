//! One daemon per folder: it holds a lock on a file there, which the kernel drops when it dies.
//!
//! The lock is as many bytes long as the daemon's PID, so the file is never written and can't go
//! stale.

use anyhow::{Context, Result, bail};
use gpufrac_table::{Folder, file_id};
use std::ffi::c_int;
use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::PathBuf;

pub const LOCK_FILE: &str = "daemon.lock";

pub struct DaemonLock {
    file: File,
    path: PathBuf,
}

fn lock_path(folder: &Folder) -> PathBuf {
    folder.path().join(LOCK_FILE)
}

fn is_a_daemons(folder: &Folder, found: &Metadata) -> bool {
    found.is_file() && found.nlink() == 1 && folder.may_grant(found.uid())
}

fn open(folder: &Folder, write: bool) -> io::Result<File> {
    (File::options().read(true).write(write).create(write).mode(0o600))
        .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
        .open(lock_path(folder))
}

/// An open-file-description lock, which rustix lacks: its locks go when any descriptor is closed.
pub fn ofd_lock(
    file: &File,
    command: c_int,
    kind: c_int,
    start: i64,
    len: i64,
) -> io::Result<libc::flock> {
    let l_type = kind.try_into().map_err(io::Error::other)?;
    let mut lock = libc::flock { l_type, l_whence: 0, l_start: start, l_len: len, l_pid: 0 };
    // SAFETY: the descriptor is open, and both commands take one `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(lock),
    }
}

/// The PID of the folder's daemon, in its own namespace, if one is running. Takes no lock.
pub fn daemon_pid(folder: &Folder) -> Option<u32> {
    let file = open(folder, false).ok()?;
    file.metadata().ok().filter(|found| is_a_daemons(folder, found))?;
    let found = ofd_lock(&file, libc::F_OFD_GETLK, libc::F_RDLCK, 0, 1).ok()?;
    (c_int::from(found.l_type) == libc::F_WRLCK).then_some(found.l_len.try_into().ok()?)
}

impl DaemonLock {
    pub fn acquire(folder: &Folder) -> Result<Self> {
        let path = lock_path(folder);
        // A hard link to a file of root's looks like ours by its owner.
        if fs::symlink_metadata(&path).is_ok_and(|found| !is_a_daemons(folder, &found)) {
            fs::remove_file(&path).with_context(|| format!("cannot remove {path:?}"))?;
        }
        let acquire = || {
            let file = open(folder, true)?;
            ofd_lock(&file, libc::F_OFD_SETLK, libc::F_WRLCK, 0, std::process::id().into())?;
            // Whatever the umask, every user's `status` has to open it.
            file.set_permissions(Permissions::from_mode(0o644))?;
            io::Result::Ok(file)
        };
        // Whoever can read the file can put a read lock on it, and must not keep the daemon out.
        let acquired = acquire().or_else(|error| {
            if error.kind() != io::ErrorKind::WouldBlock || daemon_pid(folder).is_some() {
                return Err(error);
            }
            fs::remove_file(&path).and_then(|()| acquire())
        });
        match acquired.map_err(|error| (error, daemon_pid(folder))) {
            Ok(file) => Ok(Self { file, path }),
            Err((_, Some(pid))) => bail!(
                "a daemon (PID {pid}) already serves {:?}; stop it, or set GPUFRAC_DIR to another folder",
                folder.path()
            ),
            Err((error, None)) => Err(error).with_context(|| format!("cannot lock {path:?}")),
        }
    }

    /// False once the file has been deleted or replaced.
    pub fn is_current(&self) -> bool {
        let id = |found: io::Result<Metadata>| found.ok().map(|found| file_id(&found));
        id(fs::symlink_metadata(&self.path)) == id(self.file.metadata())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_under_the_locks_name_is_replaced_and_its_target_left_alone() {
        let dir = tempfile::tempdir().unwrap();
        let (folder, target) = (Folder::locate(Some(dir.path())), dir.path().join("target"));
        std::os::unix::fs::symlink(&target, lock_path(&folder)).unwrap();
        assert_eq!(daemon_pid(&folder), None);
        let lock = DaemonLock::acquire(&folder).unwrap();
        assert_eq!(daemon_pid(&folder), Some(std::process::id()));
        assert!(lock.is_current() && !target.exists());
    }

    #[test]
    fn a_readers_lock_does_not_keep_the_daemon_out_and_a_daemons_does() {
        let dir = tempfile::tempdir().unwrap();
        let folder = Folder::locate(Some(dir.path()));
        fs::write(lock_path(&folder), "").unwrap();
        let reader = open(&folder, false).unwrap();
        ofd_lock(&reader, libc::F_OFD_SETLK, libc::F_RDLCK, 0, 0).unwrap();
        let lock = DaemonLock::acquire(&folder).unwrap();
        assert!(DaemonLock::acquire(&folder).is_err() && lock.is_current());
    }
}
