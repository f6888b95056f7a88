//! What the daemon last read, kept in the folder so that `status` has no interval to wait for.

use super::Labels;
use super::rates::Counters;
use crate::files::{self, Durability};
use anyhow::Result;
use gpufrac_api::daemon_pid;
use gpufrac_table::{Folder, now_ns, open_file};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

pub const FILE_NAME: &str = "recent.json";
const MAX_FILE_BYTES: u64 = 64 << 20;
/// Over less, a few leases more or fewer would show.
const MIN_AGE: Duration = Duration::from_millis(500);
/// Older counters are a stopped daemon's, and would pass off a long average as the present.
const MAX_AGE: Duration = Duration::from_secs(10);

#[derive(Default, Serialize, Deserialize)]
pub struct Recent {
    /// The last two, newest first.
    #[serde(rename = "marks")]
    history: Vec<Counters>,
    /// By the grant's name.
    pub labels: BTreeMap<String, Labels>,
}

impl Recent {
    /// `None` unless the folder's daemon is running and wrote it.
    pub fn read(folder: &Folder) -> Option<Self> {
        daemon_pid(folder)?;
        let file = open_file(&folder.path().join(FILE_NAME), false).ok()?;
        file.metadata().ok().filter(|found| found.is_file() && folder.may_grant(found.uid()))?;
        serde_json::from_str(&io::read_to_string(file.take(MAX_FILE_BYTES)).ok()?).ok()
    }

    /// Adds the newest counters, and writes the file.
    pub fn publish(&mut self, counters: Counters, folder: &Folder) -> Result<()> {
        self.history.truncate(1);
        self.history.insert(0, counters);
        let path = folder.path().join(FILE_NAME);
        Ok(files::replace(&path, &serde_json::to_vec(self)?, Durability::Daemon)?)
    }

    /// The best counters to measure the present from.
    pub fn baseline(&self) -> Option<&Counters> {
        let now = now_ns();
        let old_enough = self.history.iter().find(|it| it.age(now) >= MIN_AGE);
        old_enough.or(self.history.last()).filter(|it| it.age(now) <= MAX_AGE)
    }
}
