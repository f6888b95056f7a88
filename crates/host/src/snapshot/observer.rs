//! Snapshots for a command.

use super::rates::Counters;
use super::recent::{self, Recent};
use super::sampler::{Sample, Sampler};
use super::{Snapshot, processes};
use crate::Nvml;
use anyhow::Result;
use gpufrac_table::Folder;

/// Only reads. Shares received are measured from each snapshot to the next, and for the first
/// from what the daemon read a moment ago, if one is running.
pub struct Observer {
    sampler: Sampler,
    nvml: Result<Nvml>,
    last: Option<Counters>,
}

impl Observer {
    pub fn new(folder: Folder, nvml: Result<Nvml>) -> Self {
        Self { sampler: Sampler::new(folder), nvml, last: None }
    }

    pub fn snapshot(&mut self) -> Result<Snapshot> {
        let recent: Option<Recent> =
            recent::read_published(&self.sampler.folder, recent::FILE_NAME);
        let Sample { mut snapshot, counters, .. } =
            self.sampler.take(Some(&self.nvml), &recent.unwrap_or_default(), self.last.as_ref())?;
        self.last = Some(counters);
        let mut logins = processes::Logins::default();
        snapshot.gpus.iter_mut().for_each(|gpu| processes::add_names(gpu, &mut logins));
        Ok(snapshot)
    }
}
