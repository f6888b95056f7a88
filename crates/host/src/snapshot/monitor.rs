//! The daemon's snapshots, whose totals run from its start.

use super::sampler::{Sample, Sampler, Tables};
use super::{Labels, Recent, Snapshot};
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
    /// Apart from the sampler, so that a request never waits for a sample.
    recent: Arc<Mutex<Arc<Recent>>>,
}

impl Monitor {
    /// `nvml_dir` is as for [`Nvml::open`].
    pub fn new(folder: Folder, nvml_dir: Option<PathBuf>) -> Self {
        let sampler = Arc::new(Mutex::new(Sampler::new(folder)));
        let monitor = Self { nvml_dir, sampler, recent: Arc::default() };
        // This names the cards. A table that can't be read is for the next scrape to report.
        let _ = monitor.readings();
        monitor
    }

    /// Replaces the labels of all grants, which go by the grant's name.
    pub fn set_labels(&self, labels: BTreeMap<String, Labels>) {
        Arc::make_mut(&mut lock(&self.recent)).labels = labels;
    }

    pub fn recent(&self) -> Arc<Recent> {
        Arc::clone(&lock(&self.recent))
    }

    /// What `gpufrac status` would show now, but with totals since the daemon started, and without
    /// the processes' commands.
    pub fn readings(&self) -> Result<Snapshot> {
        // Not kept open: a handle counts as use of the GPU, and would block a change of MIG mode.
        let nvml = Nvml::open(self.nvml_dir.as_deref());
        Ok(lock(&self.sampler).take(Some(&nvml), &self.recent(), None)?.snapshot)
    }

    /// Reads the table alone, and returns what it read.
    pub fn sample(&self) -> Result<Tables> {
        let sampler = &mut *lock(&self.sampler);
        let Sample { counters, tables, .. } = sampler.take(None, &self.recent(), None)?;
        Arc::make_mut(&mut lock(&self.recent)).push(counters);
        // Without the file, `status` measures for itself.
        let _ = self.recent().publish(&sampler.folder);
        Ok(tables)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
