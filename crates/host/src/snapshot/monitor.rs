//! The daemon's snapshots, whose totals run from its start.

use super::recent::Recent;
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
pub struct Monitor(Arc<Shared>);

struct Shared {
    nvml_dir: Option<PathBuf>,
    state: Mutex<State>,
}

struct State {
    sampler: Sampler,
    recent: Recent,
}

impl Monitor {
    /// `nvml_dir` is as for [`Nvml::open`].
    pub fn new(folder: Folder, nvml_dir: Option<PathBuf>) -> Self {
        let state = State { sampler: Sampler::new(folder), recent: Recent::default() };
        let monitor = Self(Arc::new(Shared { nvml_dir, state: Mutex::new(state) }));
        // This names the cards. A table that can't be read is for the next scrape to report.
        let _ = monitor.readings();
        monitor
    }

    /// Replaces the labels of all grants, which go by the grant's name.
    pub fn set_labels(&self, labels: BTreeMap<String, Labels>) {
        let mut state = self.lock();
        state.sampler.labels.clone_from(&labels);
        state.recent.labels = labels;
    }

    /// What `gpufrac status` would show now, but with totals since the daemon started, and without
    /// the processes' commands.
    pub fn readings(&self) -> Result<Snapshot> {
        // Not kept open: a handle counts as use of the GPU, and would block a change of MIG mode.
        let nvml = Nvml::open(self.0.nvml_dir.as_deref());
        let State { sampler, recent } = &mut *self.lock();
        sampler.baseline = recent.baseline().cloned();
        Ok(sampler.take(Some(&nvml))?.snapshot)
    }

    /// Reads the table alone, and returns what it read.
    pub fn sample(&self) -> Result<Tables> {
        let State { sampler, recent } = &mut *self.lock();
        sampler.baseline = recent.baseline().cloned();
        let Sample { counters, tables, .. } = sampler.take(None)?;
        recent.push(counters);
        // Without the file, `status` measures for itself.
        let _ = recent.write(&sampler.folder);
        Ok(tables)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
