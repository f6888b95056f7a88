//! Locking a folder, and locking it again after it has been deleted.

use anyhow::{Result, ensure};
use gpufrac_api::{DaemonLock, LOCK_FILE, SOCKET, daemon_pid};
use gpufrac_host::files::move_foreign;
use gpufrac_host::snapshot::{RECENT_FILE, queue};
use gpufrac_store::{STATE_DIR, STATE_PATH_FILE};
use gpufrac_table::{DAEMON_GRANTS, Folder, current_uid};
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};

/// The right to serve a folder, which one process has at a time.
pub struct FolderLock {
    pub(super) folder: Folder,
    /// For making the folder again, so that the same users can use it.
    folder_mode: Permissions,
    lock: DaemonLock,
}

impl FolderLock {
    /// Fails where no table would fit, too.
    pub fn acquire(folder: Folder) -> Result<Self> {
        let acquired = Self::new(folder)?;
        acquired.folder.check_room()?;
        Ok(acquired)
    }

    fn new(folder: Folder) -> Result<Self> {
        folder.create()?;
        ensure!(
            folder.may_grant(current_uid()),
            "only root and the owner of {:?} can grant there; run as one of them, or set \
             GPUFRAC_DIR to a folder of your own",
            folder.path()
        );
        move_foreign_files(&folder)?;
        let lock = DaemonLock::acquire(&folder)?;
        Ok(Self { folder_mode: fs::metadata(folder.path())?.permissions(), folder, lock })
    }

    /// Locks the folder again if need be. Returns whether it was still ours.
    pub(super) fn renew(&mut self) -> Result<bool> {
        // Before the check, so that it can't be the mode of a new folder.
        let found = fs::metadata(self.folder.path());
        if self.lock.is_current() {
            self.folder_mode = found.map_or(self.folder_mode.clone(), |found| found.permissions());
            return Ok(true);
        }
        self.lock = Self::new(self.folder.clone())?.lock;
        // A job, or a write of our own, may have been the first to make it, with the umask's mode.
        let mut options = File::options();
        options.read(true).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW);
        if let Ok(made) = options.open(self.folder.path())
            && made.metadata()?.uid() == current_uid()
        {
            made.set_permissions(self.folder_mode.clone())?;
        }
        Ok(false)
    }

    pub(super) fn is_lost(&self) -> bool {
        !self.lock.is_current() && daemon_pid(&self.folder).is_some()
    }
}

pub(super) fn move_foreign_files(folder: &Folder) -> Result<()> {
    let published = [DAEMON_GRANTS, RECENT_FILE, queue::FILE_NAME];
    move_foreign(
        folder,
        &[&[LOCK_FILE, SOCKET, STATE_DIR, STATE_PATH_FILE][..], &published].concat(),
    )
}
