//! What the daemon last read, kept in the folder so that `status` has no interval to wait for.

use super::Labels;
use super::rates::{Activity, Counters, idle_time};
use crate::files::{self, Durability};
use anyhow::Result;
use gpufrac_api::daemon_pid;
use gpufrac_policy::GpuUuid;
use gpufrac_table::{Folder, TenantSnapshot, now_ns, open_file};
use serde::de::DeserializeOwned;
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

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Recent {
    /// The last two, newest first.
    #[serde(rename = "marks")]
    history: Vec<Counters>,
    /// By the grant's name.
    pub labels: BTreeMap<String, Labels>,
}

/// `None` unless the folder's daemon is running and wrote the file of that `name`.
pub(super) fn read_published<T: DeserializeOwned>(folder: &Folder, name: &str) -> Option<T> {
    daemon_pid(folder)?;
    let file = open_file(&folder.path().join(name), false).ok()?;
    file.metadata().ok().filter(|found| found.is_file() && folder.may_grant(found.uid()))?;
    serde_json::from_str(&io::read_to_string(file.take(MAX_FILE_BYTES)).ok()?).ok()
}

impl Recent {
    pub(super) fn push(&mut self, counters: Counters) {
        self.history.truncate(1);
        self.history.insert(0, counters);
    }

    pub(super) fn publish(&self, folder: &Folder) -> Result<()> {
        let path = folder.path().join(FILE_NAME);
        Ok(files::replace(&path, &serde_json::to_vec(self)?, Durability::Daemon)?)
    }

    /// The best counters to measure the present from.
    pub(super) fn baseline(&self) -> Option<&Counters> {
        let now = now_ns();
        let old_enough = self.history.iter().find(|it| it.age(now) >= MIN_AGE);
        old_enough.or(self.history.last()).filter(|it| it.age(now) <= MAX_AGE)
    }

    /// Of each of `tenants`, which have just been read from `gpu`'s table.
    pub fn activity(&self, gpu: GpuUuid, tenants: &[TenantSnapshot]) -> Vec<Activity> {
        let (gpu, baseline) = (gpu.to_string(), self.baseline());
        let activity = |entry: &TenantSnapshot| {
            let rates = match &self.history[..] {
                [now, then] => now.rates(then, &gpu, entry.tenant.key),
                _ => None,
            };
            let received = rates.filter(|_| entry.tenant.limits.is_metered()).map(|it| it.received);
            Activity { received, idle: idle_time(baseline, &gpu, entry) }
        };
        tenants.iter().map(activity).collect()
    }
}
