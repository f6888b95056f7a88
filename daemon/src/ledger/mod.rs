//! Every grant that the daemon has made, from the config and through the API.
//!
//! A change is checked, published to the shims and stored before it is acknowledged. One thread
//! makes them, one at a time, so two requests never get the same room.

mod allowance;
mod change;
mod jobs;
mod labels;
mod pick;
mod place;
mod record;
mod room;
mod store;

pub use change::Change;
pub use place::{is_among, is_named_by};

use crate::admission::{self, admit};
use crate::api::{Code, GrantView, Kind, Refusal, Request};
use crate::snapshot::Monitor;
use crate::tree::Tree;
use crate::{Card, Config, Log, Nvml};
use anyhow::Context;
use gpufrac_policy::{GpuSelector, GpuUuid, Grants, TenantName};
use gpufrac_table::Folder;
use record::Record;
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
    store: store::Store,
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

/// The grants that `config` would make on its own.
pub fn preview(config: &Config, cards: &[Card]) -> anyhow::Result<Vec<GrantView>> {
    let declared = Record::declared(&admit(config, cards)?.entries);
    Ok(declared.iter().map(|record| record.view(cards, config.reserve)).collect())
}

/// The tenants whose grants a daemon would take up from `state_dir`.
pub fn stored_names(state_dir: &Path) -> HashSet<TenantName> {
    let records = store::Store { dir: state_dir.into() }.load(|_| {}).unwrap_or_default();
    records.into_iter().map(|record| record.name.0).collect()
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
        let store = store::Store { dir: state_dir.into() };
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

    /// Puts `config` in force, or changes nothing.
    pub fn configure(&mut self, config: Config) -> anyhow::Result<()> {
        let cards = self.nvml.cards()?;
        let declared = Record::declared(&admit(&config, &cards)?.entries);
        // Only an administrator's `set` stands in for a tenant of the config.
        let (displaced, made): (Vec<_>, _) = self.made.iter().cloned().partition(|record| {
            let is_by_admin = record.creator_uid.is_some_and(|uid| config.is_admin(uid));
            !(record.kind == Kind::Set && is_by_admin)
                && declared.iter().any(|other| other.name == record.name)
        });
        let mut other = (config, cards, declared, made);
        let mut swap = |ledger: &mut Self| {
            std::mem::swap(&mut ledger.config, &mut other.0);
            std::mem::swap(&mut ledger.cards, &mut other.1);
            std::mem::swap(&mut ledger.declared, &mut other.2);
            std::mem::swap(&mut ledger.made, &mut other.3);
        };
        swap(self);
        self.check_capacity().and_then(|()| self.publish()).inspect_err(|_| swap(self))?;
        for record in &displaced {
            (self.log)(&format!("the config's tenant {} replaces a user's grant", record.name.0));
            self.is_stale = true;
        }
        Ok(())
    }

    /// Follows MIG devices as they come and go. Listing them also lets go of a GPU whose mode is
    /// waiting to change.
    pub fn refresh_cards(&mut self) {
        let Some(cards) = self.nvml.cards().ok().filter(|cards| *cards != self.cards) else {
            return;
        };
        (self.log)(&format!("the GPUs are now {}", admission::list(&cards)));
        self.cards = cards;
        if let Err(error) = self.configure(self.config.clone()) {
            (self.log)(&format!(
                "the config does not fit them, so its grants stay as they were: {error:#}"
            ));
        }
    }

    /// A request may name a MIG device that was made a moment ago.
    fn look_for_new_cards(&mut self, request: &Request) {
        let is_known = |gpu: GpuSelector| self.cards.iter().any(|card| gpu.matches(card.gpu()));
        if !request.gpu.iter().all(|gpu| is_known(gpu.0)) {
            self.refresh_cards();
        }
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Follows people joining and leaving the config's groups.
    pub fn refresh_members(&mut self) -> anyhow::Result<()> {
        let mut config = self.config.clone();
        config.refresh_members();
        if config == self.config { Ok(()) } else { self.configure(config) }
    }

    /// Fails if the grants that are always set aside come to more than a card has.
    fn check_capacity(&self) -> anyhow::Result<()> {
        let requests_on = |card: &Card| -> Vec<_> {
            let named = self.records().filter(|record| !record.is_a_users_own());
            let requests = named.filter_map(|record| {
                let (name, limits) = (&record.name.0, record.on(card.uuid)?.limits());
                let tenant = self.config.tenants.iter().find(|tenant| tenant.name == *name);
                let line = tenant.filter(|_| record.kind == Kind::Config).map(|it| it.line);
                Some(admission::Request { name, line, limits })
            });
            requests.collect()
        };
        self.cards.iter().try_for_each(|card| {
            admission::check_card(card, self.config.reserve, &requests_on(card))?;
            admission::check_siblings(card, &self.cards, self.config.reserve, requests_on)
        })
    }

    fn records(&self) -> impl Iterator<Item = &Record> {
        let made: HashSet<_> = self.made.iter().map(|record| &record.name.0).collect();
        self.declared.iter().filter(move |it| !made.contains(&it.name.0)).chain(&self.made)
    }

    fn find(&self, name: &TenantName) -> Option<&Record> {
        self.made.iter().chain(&self.declared).find(|record| record.name.0 == *name)
    }

    fn card(&self, uuid: GpuUuid) -> Option<&Card> {
        self.cards.iter().find(|card| card.uuid == uuid)
    }

    pub fn views(&self) -> Vec<GrantView> {
        self.records().map(|record| self.view_of(record)).collect()
    }

    pub fn view(&self, name: &TenantName) -> Result<GrantView> {
        let missing = || Code::NotFound.because(format!("tenant {name} has no grant"));
        self.find(name).map(|record| self.view_of(record)).ok_or_else(missing)
    }

    fn view_of(&self, record: &Record) -> GrantView {
        let view = record.view(&self.cards, self.config.reserve);
        if record.waiting.is_none() {
            return view;
        }
        let mut waiting = self.made.iter().filter(|job| job.waiting.is_some());
        GrantView {
            queue_position: waiting.position(|job| job.name == record.name).map(|at| at + 1),
            waiting_because: self.queue.reasons.get(&record.name.0).cloned(),
            ..view
        }
    }

    /// The config's tenants whose amounts there are not the ones in force.
    pub fn overridden(&self) -> impl Iterator<Item = &TenantName> {
        let is_made = |name: &&TenantName| self.made.iter().any(|record| record.name.0 == **name);
        self.declared.iter().map(|record| &record.name.0).filter(is_made)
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

    fn publish(&mut self) -> anyhow::Result<()> {
        let entries = self.records().flat_map(Record::grants).collect();
        let grants = Grants { reserve: self.config.reserve, entries };
        self.folder.publish_grants(&grants)?;
        self.published = grants;
        self.share_labels();
        self.changes.send_replace(());
        Ok(())
    }

    pub fn is_published(&self) -> bool {
        self.folder.grants().is_ok_and(|found| found.as_ref() == Some(&self.published))
    }

    pub fn is_stale(&self) -> bool {
        self.is_stale
    }

    /// Writes every file again.
    pub fn rewrite(&mut self) -> anyhow::Result<()> {
        self.is_stale = true;
        self.publish()?;
        crate::state::prepare(&self.store.dir, &self.folder)?;
        [Kind::Set, Kind::Job].into_iter().try_for_each(|it| self.store.save(&self.made, it))?;
        self.is_stale = false;
        Ok(())
    }
}
