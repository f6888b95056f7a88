//! Snapshots for a command.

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
    has_sampled: bool,
}

impl Observer {
    pub fn new(folder: Folder, nvml: Result<Nvml>) -> Self {
        Self { sampler: Sampler::new(folder), nvml, has_sampled: false }
    }

    pub fn snapshot(&mut self) -> Result<Snapshot> {
        let recent = Recent::read(&self.sampler.folder).unwrap_or_default();
        if !self.has_sampled {
            self.sampler.baseline = recent.baseline().cloned();
        }
        self.sampler.labels = recent.labels;
        let Sample { mut snapshot, counters, .. } = self.sampler.take(Some(&self.nvml))?;
        (self.sampler.baseline, self.has_sampled) = (Some(counters), true);
        snapshot.gpus.iter_mut().for_each(processes::add_names);
        Ok(snapshot)
    }
}
