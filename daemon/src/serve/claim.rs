//! Claiming a folder, and claiming it again after it has been deleted.

use crate::current_uid;
use crate::presence::{Presence, daemon_pid, evict_squatters, may_grant};
use anyhow::{Result, ensure};
use gpufrac_table::Folder;
use std::fs::{self, Permissions};

/// The right to serve a folder, which one process has at a time.
pub struct Claim {
    pub(super) folder: Folder,
    /// For making the folder again, so that the same users can use it.
    folder_mode: Permissions,
    pub(super) presence: Presence,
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

    pub(super) fn renew(&mut self) -> Result<()> {
        if !self.folder.path().exists() {
            self.folder.create()?;
            fs::set_permissions(self.folder.path(), self.folder_mode.clone())?;
        }
        *self = Self::new(self.folder.clone())?;
        Ok(())
    }

    pub(super) fn is_lost(&self) -> bool {
        !self.presence.is_current() && daemon_pid(&self.folder).is_some()
    }
}
