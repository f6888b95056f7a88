//! Every grant that the daemon has made, from the config and through the API.
//!
//! A change is checked, published to the shims and stored before it is acknowledged. One thread
//! makes them, one at a time, so two requests never get the same room.

mod allowance;
mod bins;
mod ceiling;
mod change;
mod configure;
mod evict;
mod files;
mod follow;
mod jobs;
mod labels;
mod pick;
mod place;
mod queue;
mod reclaim;
mod slurm;
mod views;

pub use views::preview;

use crate::{Config, log};
use anyhow::Context;
use gpufrac_api::{ApiError, Kind};
use gpufrac_host::process_tree::ProcessTree;
use gpufrac_host::snapshot::Monitor;
use gpufrac_host::{Card, Nvml};
use gpufrac_policy::{GpuUuid, Grants, TenantName};
use gpufrac_store::{GrantRecord, Store};
use gpufrac_table::Folder;
use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use tokio::sync::watch;

pub const MAX_GRANTS_PER_USER: usize = 256;
/// Made through the API, by everyone together.
const MAX_RECORDS: usize = 4096;

type Result<T> = std::result::Result<T, ApiError>;

/// As the kernel reports the other end of the socket.
#[derive(Clone, Copy)]
pub struct Caller {
    pub uid: u32,
    /// `None` if it is outside the daemon's PID namespace.
    pub pid: Option<u32>,
}

/// How far to scan for freed capacity. Each finds more than the one before, and costs more.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scan {
    /// Finds jobs that have ended and been reaped.
    Quick,
    /// Also reads the table if jobs wait, and so finds users who have left.
    Normal,
    /// Also reads a file in `/proc` for each job.
    Full,
}

pub struct Registry {
    folder: Folder,
    nvml: Nvml,
    cards: Vec<Card>,
    /// Stands for `/` when the host's memory is read.
    sysroot: PathBuf,
    config: Config,
    /// The config's tenants and users.
    configured: Vec<GrantRecord>,
    /// Made through the API. Oldest first. One overrides a configured grant of the same name.
    dynamic: Vec<GrantRecord>,
    slurm: gpufrac_slurm::State,
    /// Slurm's jobs. One hides any other grant of its name.
    allocated: Vec<GrantRecord>,
    store: Store,
    /// With those of Slurm's jobs.
    published: Grants,
    /// The files may lag behind the records, since writing them failed.
    is_stale: bool,
    queue: queue::Queue,
    evictions: Vec<evict::Pending>,
    reclaimed: reclaim::Memory,
    picks: pick::Picks,
    monitor: Monitor,
    /// Changes whenever the grants are published.
    pub changes: watch::Sender<()>,
}

#[derive(Clone)]
pub struct Shared(Arc<Mutex<Registry>>);

impl Shared {
    pub fn lock(&self) -> MutexGuard<'_, Registry> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// With ended jobs gone and waiting ones served, so that a request sees the room that there is.
    pub fn reconciled(&self) -> MutexGuard<'_, Registry> {
        let mut registry = self.lock();
        registry.reconcile(Scan::Full);
        registry
    }
}

impl Registry {
    /// Takes up the grants in `state_dir`, and publishes them with the config's. `monitor` is kept
    /// told of their labels.
    pub fn open(
        folder: Folder,
        nvml: Nvml,
        config: Config,
        state_dir: &Path,
        sysroot: &Path,
        monitor: Monitor,
    ) -> anyhow::Result<Shared> {
        gpufrac_store::prepare(state_dir, &folder)?;
        [state_dir, folder.path()].into_iter().for_each(gpufrac_host::files::remove_staged);
        let store = Store { dir: state_dir.into() };
        let mut registry = Self {
            published: folder.grants().ok().flatten().unwrap_or_default(),
            folder,
            cards: nvml.cards()?,
            nvml,
            sysroot: sysroot.into(),
            config: Config::default(),
            configured: Vec::new(),
            dynamic: store.load(|line| log(line))?,
            slurm: gpufrac_slurm::State::default(),
            allocated: Vec::new(),
            store,
            is_stale: false,
            queue: queue::Queue::default(),
            evictions: Vec::new(),
            reclaimed: reclaim::Memory::default(),
            picks: pick::Picks::new(),
            monitor,
            changes: watch::Sender::new(()),
        };
        registry.drop_ended(ProcessTree::is_alive);
        registry.configure(config).with_context(|| {
            format!("the config does not fit beside the grants stored in {state_dir:?}")
        })?;
        for job in registry.dynamic.iter_mut().filter(|record| record.kind == Kind::Job) {
            job.since_ms.get_or_insert_with(gpufrac_table::now_ms);
        }
        registry.follow_slurm();
        registry.publish_queue()?;
        registry.advance_queue();
        Ok(Shared(Arc::new(Mutex::new(registry))))
    }

    fn dynamic_names(&self) -> HashSet<&TenantName> {
        self.dynamic.iter().map(|record| &record.name.0).collect()
    }

    fn records(&self) -> impl Iterator<Item = &GrantRecord> {
        let names = if self.configured.is_empty() { HashSet::new() } else { self.dynamic_names() };
        self.configured.iter().filter(move |it| !names.contains(&it.name.0)).chain(&self.dynamic)
    }

    fn find(&self, name: &TenantName) -> Option<&GrantRecord> {
        self.dynamic.iter().chain(&self.configured).find(|record| record.name.0 == *name)
    }

    fn card(&self, uuid: GpuUuid) -> Option<&Card> {
        self.cards.iter().find(|card| card.uuid == uuid)
    }

    /// Drops the jobs that have ended, and starts those that then fit.
    pub fn reconcile(&mut self, scan: Scan) {
        self.follow_slurm();
        let is_alive =
            if scan == Scan::Full { ProcessTree::is_alive } else { ProcessTree::pid_exists };
        let has_changed = self.drop_ended(is_alive);
        if has_changed {
            self.is_stale |= self.publish().and(self.store.save(&self.dynamic, Kind::Job)).is_err();
        }
        if has_changed || scan != Scan::Quick {
            self.advance_queue();
        }
    }

    /// The daemon's periodic work.
    pub fn tick(&mut self, scan: Scan) {
        // A job that has just been ended must be gone before anyone else is, for the same room.
        let scan = if self.advance_evictions() { Scan::Full } else { scan };
        self.reconcile(scan);
        if scan != Scan::Quick {
            self.reclaim();
        }
    }
}
