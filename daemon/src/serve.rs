//! Keeping a folder's grants published.

use crate::presence::{Presence, daemon_pid, may_grant};
use crate::{Signals, current_uid};
use anyhow::{Result, ensure};
use gpufrac_policy::Grants;
use gpufrac_table::Folder;
use std::fs::{self, Permissions};
use std::time::Duration;

/// How long a deleted table goes without grants. A job that starts then would not find its own.
const UPKEEP_PERIOD: Duration = Duration::from_millis(250);

/// Its grants stay in force after it is dropped, or dies.
pub struct Daemon {
    folder: Folder,
    /// For making the folder again, so that the same users can use it.
    folder_mode: Permissions,
    grants: Grants,
    presence: Presence,
}

impl Daemon {
    /// Becomes the folder's one daemon, and publishes `grants`.
    pub fn start(folder: Folder, grants: Grants) -> Result<Self> {
        let presence = claim(&folder)?;
        folder.publish_grants(&grants)?;
        let folder_mode = fs::metadata(folder.path())?.permissions();
        Ok(Self { folder, folder_mode, grants, presence })
    }

    /// Returns when one of `signals` arrives, or fails when another daemon has taken the folder.
    pub fn serve(mut self, signals: &Signals, log: impl Fn(&str)) -> Result<()> {
        let mut was_failing = false;
        while signals.wait(UPKEEP_PERIOD).is_none() {
            let outcome = self.restore();
            match &outcome {
                Ok(false) => {}
                Ok(true) => log("the grants were deleted or changed, and are published again"),
                Err(_) if self.is_displaced() => return outcome.map(drop),
                Err(_) if was_failing => {}
                Err(error) => log(&format!("{error:#}; trying again until it works")),
            }
            was_failing = outcome.is_err();
        }
        Ok(())
    }

    fn is_displaced(&self) -> bool {
        !self.presence.is_current() && daemon_pid(&self.folder).is_some()
    }

    /// Returns whether the grants had to be published again.
    fn restore(&mut self) -> Result<bool> {
        if !self.presence.is_current() {
            if !self.folder.path().exists() {
                self.folder.create()?;
                fs::set_permissions(self.folder.path(), self.folder_mode.clone())?;
            }
            self.presence = claim(&self.folder)?;
        }
        if self.folder.grants().is_ok_and(|found| found.as_ref() == Some(&self.grants)) {
            return Ok(false);
        }
        self.folder.publish_grants(&self.grants)?;
        Ok(true)
    }
}

fn claim(folder: &Folder) -> Result<Presence> {
    folder.create()?;
    ensure!(
        may_grant(folder, current_uid()),
        "only root and the owner of {:?} can grant there; run as one of them, or set GPUFRAC_DIR \
         to a folder of your own",
        folder.path()
    );
    Presence::claim(folder)
}
