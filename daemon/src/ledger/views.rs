//! The grants as the API and the commands show them.

use super::record::Record;
use super::store::Store;
use super::{Ledger, Result};
use crate::admission::admit;
use crate::api::{Code, GrantView, Kind};
use crate::tree::{self, Tree};
use crate::{Card, Config};
use gpufrac_policy::{Grant, TenantName};
use std::collections::{HashMap, HashSet};
use std::path::Path;

/// The grants that `config` would make on its own.
pub fn preview(config: &Config, cards: &[Card]) -> anyhow::Result<Vec<GrantView>> {
    let declared = Record::declared(&admit(config, cards)?.entries);
    Ok(declared.iter().map(|record| record.view(cards, config.reserve)).collect())
}

/// The grants that a daemon would take up from `state_dir`.
pub fn stored_grants(state_dir: &Path) -> anyhow::Result<Vec<Grant>> {
    let records = Store { dir: state_dir.into() }.load(|_| {})?;
    Ok(records.iter().flat_map(Record::grants).collect())
}

/// The tenants whose grants a daemon would take up from `state_dir`.
pub fn stored_names(state_dir: &Path) -> HashSet<TenantName> {
    let records = Store { dir: state_dir.into() }.load(|_| {}).unwrap_or_default();
    records.into_iter().map(|record| record.name.0).collect()
}

/// Each tenant in `state_dir`, with its grants. A job that has ended since has none.
pub(crate) fn stored_tenants(state_dir: &Path) -> anyhow::Result<HashMap<TenantName, Vec<Grant>>> {
    let records = Store { dir: state_dir.into() }.load(|_| {})?;
    let tenant = |record: Record| {
        let has_ended = record.kind == Kind::Job
            && !record.trees.iter().any(Tree::is_watched)
            && tree::successors(&record.trees).is_empty();
        (record.name.0.clone(), record.grants().filter(|_| !has_ended).collect())
    };
    Ok(records.into_iter().map(tenant).collect())
}

impl Ledger {
    pub fn views(&self) -> Vec<GrantView> {
        let mut positions = 1..;
        self.records().map(|record| self.view_of(record, || positions.next())).collect()
    }

    pub fn view(&self, name: &TenantName) -> Result<GrantView> {
        let missing = || Code::NotFound.because(format!("tenant {name} has no grant"));
        let mut waiting = self.made.iter().filter(|job| job.waiting.is_some());
        let position = || waiting.position(|job| job.name.0 == *name).map(|at| at + 1);
        self.find(name).map(|record| self.view_of(record, position)).ok_or_else(missing)
    }

    fn view_of(&self, record: &Record, position: impl FnOnce() -> Option<usize>) -> GrantView {
        let view = record.view(&self.cards, self.config.reserve);
        if record.waiting.is_none() {
            return view;
        }
        let waiting_because = self.queue.reasons.get(&record.name.0).cloned();
        GrantView { queue_position: position(), waiting_because, ..view }
    }
}
