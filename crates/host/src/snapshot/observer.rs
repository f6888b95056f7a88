//! Snapshots for a command.

use super::rates::Counters;
use super::recent::Recent;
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
        self.sampler.recent = Recent::read(&self.sampler.folder).unwrap_or_default();
        let Sample { mut snapshot, counters, .. } =
            self.sampler.take(Some(&self.nvml), self.last.as_ref())?;
        self.last = Some(counters);
        snapshot.gpus.iter_mut().for_each(processes::add_names);
        Ok(snapshot)
    }
}
