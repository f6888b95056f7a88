//! Every grant that the daemon has made, from the config and through the API.
//!
//! A change is checked, published to the shims and stored before it is acknowledged. One thread
//! makes them, one at a time, so two requests never get the same room.

mod allowance;
mod ceiling;
mod change;
mod configure;
mod files;
mod follow;
mod jobs;
mod labels;
mod pick;
mod place;
mod room;
mod views;

pub use change::Change;
pub use views::preview;

use crate::{Config, Log};
use anyhow::Context;
use gpufrac_api::{Kind, Refusal};
use gpufrac_host::process_tree::Tree;
use gpufrac_host::snapshot::Monitor;
use gpufrac_host::{Card, Nvml};
use gpufrac_policy::{GpuUuid, Grants, TenantName};
use gpufrac_store::{Record, Store};
use gpufrac_table::Folder;
use std::collections::HashSet;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use tokio::sync::watch;

pub const MAX_GRANTS_PER_USER: usize = 256;
/// Made through the API, by everyone together.
const MAX_RECORDS: usize = 4096;

type Result<T> = std::result::Result<T, Refusal>;

/// As the kernel reports the other end of the socket.
#[derive(Clone, Copy)]
pub struct Caller {
    pub uid: u32,
    /// `None` if it is outside the daemon's PID namespace.
    pub pid: Option<u32>,
}

/// How hard to look for room. Each finds more than the one before, and costs more.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Look {
    /// Finds jobs that have ended and been reaped.
    Glance,
    /// Also reads the table if jobs wait, and so finds users who have left.
    Usual,
    /// Also reads a file in `/proc` for each job.
    Thorough,
}

pub struct Ledger {
    folder: Folder,
    nvml: Nvml,
    cards: Vec<Card>,
    config: Config,
    /// The config's tenants and users.
    declared: Vec<Record>,
    /// Oldest first, which is the order of the queue. One stands in for a declared namesake.
    made: Vec<Record>,
    store: Store,
    published: Grants,
    /// The files may lag behind the records, since writing them failed.
    is_stale: bool,
    queue: jobs::Queue,
    picks: pick::Picks,
    monitor: Option<Monitor>,
    changes: watch::Sender<()>,
    log: Log,
}

#[derive(Clone)]
pub struct Shared(Arc<Mutex<Ledger>>);

impl Shared {
    pub fn lock(&self) -> MutexGuard<'_, Ledger> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// With ended jobs gone and waiting ones served, so that a request sees the room that there is.
    pub fn settled(&self) -> MutexGuard<'_, Ledger> {
        let mut ledger = self.lock();
        ledger.settle(Look::Thorough);
        ledger
    }
}

impl Ledger {
    /// Takes up the grants in `state_dir`, and publishes them with the config's.
    pub fn open(
        folder: Folder,
        nvml: Nvml,
        config: Config,
        state_dir: &Path,
        log: Log,
    ) -> anyhow::Result<Shared> {
        [state_dir, folder.path()].into_iter().for_each(gpufrac_host::files::remove_staged);
        let store = Store { dir: state_dir.into() };
        let mut ledger = Self {
            published: folder.grants().ok().flatten().unwrap_or_default(),
            folder,
            cards: nvml.cards()?,
            nvml,
            config: Config::default(),
            declared: Vec::new(),
            made: store.load(log)?,
            store,
            is_stale: false,
            queue: jobs::Queue::default(),
            picks: pick::Picks::new(),
            monitor: None,
            changes: watch::Sender::new(()),
            log,
        };
        ledger.drop_ended(Tree::is_watched);
        ledger.configure(config).with_context(|| {
            format!("the config does not fit beside the grants stored in {state_dir:?}")
        })?;
        Ok(Shared(Arc::new(Mutex::new(ledger))))
    }

    fn made_names(&self) -> HashSet<&TenantName> {
        self.made.iter().map(|record| &record.name.0).collect()
    }

    fn records(&self) -> impl Iterator<Item = &Record> {
        let made = if self.declared.is_empty() { HashSet::new() } else { self.made_names() };
        self.declared.iter().filter(move |it| !made.contains(&it.name.0)).chain(&self.made)
    }

    fn find(&self, name: &TenantName) -> Option<&Record> {
        self.made.iter().chain(&self.declared).find(|record| record.name.0 == *name)
    }

    fn card(&self, uuid: GpuUuid) -> Option<&Card> {
        self.cards.iter().find(|card| card.uuid == uuid)
    }

    /// Changes whenever the grants are published.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// Drops the jobs that have ended, and starts those that then fit.
    pub fn settle(&mut self, look: Look) {
        let is_watched =
            if look == Look::Thorough { Tree::is_watched } else { Tree::seems_watched };
        let has_changed = self.drop_ended(is_watched);
        if has_changed {
            self.is_stale |= self.publish().and(self.store.save(&self.made, Kind::Job)).is_err();
        }
        if has_changed || look != Look::Glance {
            self.advance_queue();
        }
    }
}
