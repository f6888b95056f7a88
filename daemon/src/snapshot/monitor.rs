//! The daemon's standing watch on the table.

use super::recent::Recent;
use super::sampler::Sampler;
use super::{Labels, Snapshot};
use crate::Nvml;
use anyhow::{Context, Result};
use gpufrac_table::Folder;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// A pass over 1,024 processes takes a few milliseconds, and the daemon has 1% of a core.
const PERIOD: Duration = Duration::from_secs(2);

/// Reads the table every two seconds, on a thread of its own, until the last clone is dropped.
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
    pub fn start(folder: Folder, nvml_dir: Option<PathBuf>) -> Result<Self> {
        let state = State { sampler: Sampler::new(folder), recent: Recent::default() };
        let monitor = Self(Arc::new(Shared { nvml_dir, state: Mutex::new(state) }));
        // This names the cards. A table that can't be read is for the next scrape to report.
        let _ = monitor.readings();
        monitor.sample();
        let shared = Arc::downgrade(&monitor.0);
        let watch = move || {
            loop {
                std::thread::sleep(PERIOD);
                let Some(shared) = shared.upgrade() else { return };
                Self(shared).sample();
            }
        };
        let thread = std::thread::Builder::new().name("monitor".into());
        thread.spawn(watch).context("cannot start the monitor's thread")?;
        Ok(monitor)
    }

    /// Replaces the labels of all grants, which go by the grant's name.
    pub fn set_labels(&self, labels: BTreeMap<String, Labels>) {
        let mut state = self.lock();
        state.sampler.labels.clone_from(&labels);
        state.recent.labels = labels;
    }

    /// What `gpufrac status` would show now, but with totals since the daemon started, and without
    /// the processes' commands.
    pub(crate) fn readings(&self) -> Result<Snapshot> {
        // Not kept open: a handle counts as use of the GPU, and would block a change of MIG mode.
        let nvml = Nvml::open(self.0.nvml_dir.as_deref());
        let State { sampler, recent } = &mut *self.lock();
        sampler.since = recent.mark().cloned();
        Ok(sampler.take(Some(&nvml))?.0)
    }

    fn sample(&self) {
        let State { sampler, recent } = &mut *self.lock();
        sampler.since = recent.mark().cloned();
        let Ok((_, mark)) = sampler.take(None) else { return };
        recent.push(mark);
        // Without the file, `status` measures for itself.
        let _ = recent.write(&sampler.folder);
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
