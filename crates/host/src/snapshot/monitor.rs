//! The daemon's snapshots, whose totals run from its start.

use super::sampler::{Sample, Sampler, Tables};
use super::{Labels, Snapshot};
use crate::Nvml;
use anyhow::Result;
use gpufrac_table::Folder;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// The daemon's sampling thread keeps it up to date between scrapes.
#[derive(Clone)]
pub struct Monitor {
    nvml_dir: Option<PathBuf>,
    sampler: Arc<Mutex<Sampler>>,
}

impl Monitor {
    /// `nvml_dir` is as for [`Nvml::open`].
    pub fn new(folder: Folder, nvml_dir: Option<PathBuf>) -> Self {
        let monitor = Self { nvml_dir, sampler: Arc::new(Mutex::new(Sampler::new(folder))) };
        // This names the cards. A table that can't be read is for the next scrape to report.
        let _ = monitor.readings();
        monitor
    }

    /// Replaces the labels of all grants, which go by the grant's name.
    pub fn set_labels(&self, labels: BTreeMap<String, Labels>) {
        self.lock().recent.labels = labels;
    }

    /// What `gpufrac status` would show now, but with totals since the daemon started, and without
    /// the processes' commands.
    pub fn readings(&self) -> Result<Snapshot> {
        // Not kept open: a handle counts as use of the GPU, and would block a change of MIG mode.
        let nvml = Nvml::open(self.nvml_dir.as_deref());
        Ok(self.lock().take(Some(&nvml), None)?.snapshot)
    }

    /// Reads the table alone, and returns what it read.
    pub fn sample(&self) -> Result<Tables> {
        let sampler = &mut *self.lock();
        let Sample { counters, tables, .. } = sampler.take(None, None)?;
        // Without the file, `status` measures for itself.
        let _ = sampler.recent.publish(counters, &sampler.folder);
        Ok(tables)
    }

    fn lock(&self) -> MutexGuard<'_, Sampler> {
        self.sampler.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
