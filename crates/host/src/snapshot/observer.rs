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
    /// If false, each tenant's largest process is the only one whose command line is read.
    pub every_command_line: bool,
}

impl Observer {
    pub fn new(folder: Folder, nvml: Result<Nvml>) -> Self {
        Self { sampler: Sampler::new(folder), nvml, last: None, every_command_line: true }
    }

    pub fn snapshot(&mut self) -> Result<Snapshot> {
        let recent: Option<Recent> =
            recent::read_published(&self.sampler.folder, recent::FILE_NAME);
        let Sample { mut snapshot, counters, .. } =
            self.sampler.take(Some(&self.nvml), &recent.unwrap_or_default(), self.last.as_ref())?;
        self.last = Some(counters);
        let mut logins = processes::Logins::default();
        snapshot
            .gpus
            .iter_mut()
            .for_each(|gpu| processes::add_names(gpu, &mut logins, self.every_command_line));
        Ok(snapshot)
    }
}
