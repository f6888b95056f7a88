//! What the daemon last read, kept in the folder so that `status` has no interval to wait for.

use super::Labels;
use super::rates::Mark;
use crate::files::{self, Outlives};
use anyhow::Result;
use gpufrac_api::daemon_pid;
use gpufrac_table::{Folder, now_ns};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::time::Duration;

pub const FILE_NAME: &str = "recent.json";
const MOST_BYTES: u64 = 64 << 20;
/// Over less, a few turns more or fewer would show.
const LEAST_AGE: Duration = Duration::from_millis(500);
/// An older mark is a stopped daemon's, and would pass off a long average as the present.
const MOST_AGE: Duration = Duration::from_secs(10);

#[derive(Default, Serialize, Deserialize)]
pub struct Recent {
    /// The last two, newest first.
    marks: Vec<Mark>,
    /// By the grant's name.
    pub labels: BTreeMap<String, Labels>,
}

impl Recent {
    /// `None` unless the folder's daemon is running and wrote it.
    pub fn read(folder: &Folder) -> Option<Self> {
        daemon_pid(folder)?;
        let file = (File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK))
            .open(folder.path().join(FILE_NAME))
            .ok()?;
        file.metadata().ok().filter(|found| found.is_file() && folder.may_grant(found.uid()))?;
        serde_json::from_str(&io::read_to_string(file.take(MOST_BYTES)).ok()?).ok()
    }

    pub fn write(&self, folder: &Folder) -> Result<()> {
        let path = folder.path().join(FILE_NAME);
        Ok(files::replace(&path, &serde_json::to_vec(self)?, Outlives::Daemon)?)
    }

    pub fn push(&mut self, mark: Mark) {
        self.marks.truncate(1);
        self.marks.insert(0, mark);
    }

    /// The best one to measure the present from.
    pub fn mark(&self) -> Option<&Mark> {
        let now = now_ns();
        let ripe = self.marks.iter().find(|mark| mark.age(now) >= LEAST_AGE);
        ripe.or(self.marks.last()).filter(|mark| mark.age(now) <= MOST_AGE)
    }
}
