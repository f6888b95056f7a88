//! Claiming a folder, and claiming it again after it has been deleted.

use crate::current_uid;
use crate::presence::{Presence, daemon_pid, evict_squatters, may_grant};
use anyhow::{Result, ensure};
use gpufrac_table::Folder;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};

/// The right to serve a folder, which one process has at a time.
pub struct Claim {
    pub(super) folder: Folder,
    /// For making the folder again, so that the same users can use it.
    folder_mode: Permissions,
    presence: Presence,
}

impl Claim {
    /// Fails where no table would fit, too.
    pub fn take(folder: Folder) -> Result<Self> {
        let claim = Self::new(folder)?;
        claim.folder.check_room()?;
        Ok(claim)
    }

    fn new(folder: Folder) -> Result<Self> {
        folder.create()?;
        ensure!(
            may_grant(&folder, current_uid()),
            "only root and the owner of {:?} can grant there; run as one of them, or set \
             GPUFRAC_DIR to a folder of your own",
            folder.path()
        );
        evict_squatters(&folder)?;
        let presence = Presence::claim(&folder)?;
        Ok(Self { folder_mode: fs::metadata(folder.path())?.permissions(), folder, presence })
    }

    /// Claims the folder again if need be. Returns whether it was still ours.
    pub(super) fn keep(&mut self) -> Result<bool> {
        // Before the check, so that it can't be the mode of a new folder.
        let found = fs::metadata(self.folder.path());
        if self.presence.is_current() {
            self.folder_mode = found.map_or(self.folder_mode.clone(), |found| found.permissions());
            return Ok(true);
        }
        self.presence = Self::new(self.folder.clone())?.presence;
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
        !self.presence.is_current() && daemon_pid(&self.folder).is_some()
    }
}
