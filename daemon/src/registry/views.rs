//! The grants as the API and the commands show them.

use super::{Registry, Result};
use crate::Config;
use crate::admission::{admit, check_host, overflow_of};
use gpufrac_api::{Code, GrantView};
use gpufrac_host::Card;
use gpufrac_policy::placement::{swappable_quota, takes_what_is_left};
use gpufrac_policy::{Bytes, Grants, TenantName};
use gpufrac_store::GrantRecord;
use std::path::Path;

/// The grants that `config` would make on its own.
pub fn preview(config: &Config, cards: &[Card], sysroot: &Path) -> anyhow::Result<Vec<GrantView>> {
    let grants = admit(config, cards)?;
    check_host(overflow_of(config, cards), sysroot)?;
    let configured = GrantRecord::configured(&grants.entries);
    Ok(configured.iter().map(|record| view_among(&grants, record, cards)).collect())
}

/// A quota that is the most possible is shown as what the other `grants` make it.
fn view_among(grants: &Grants, record: &GrantRecord, cards: &[Card]) -> GrantView {
    let mut view = record.view(cards, grants.reserve);
    for (shown, grant) in view.gpus.iter_mut().zip(&record.gpus) {
        let limits = grant.limits();
        if let Some(usable) = shown.memory_bytes.filter(|_| takes_what_is_left(&limits)).map(Bytes)
        {
            let left = usable.saturating_sub(grants.on(grant.gpu.0).named_memory(usable));
            shown.memory_bytes = swappable_quota(&limits, usable, left).map(|quota| quota.0);
        }
    }
    view
}

impl Registry {
    pub fn views(&self) -> Vec<GrantView> {
        let mut positions = 1..;
        self.records().map(|record| self.view_of(record, || positions.next())).collect()
    }

    pub fn view(&self, name: &TenantName) -> Result<GrantView> {
        let missing = || Code::NotFound.because(format!("tenant {name} has no grant"));
        let mut waiting = self.dynamic.iter().filter(|job| job.waiting.is_some());
        let position = || waiting.position(|job| job.name.0 == *name).map(|at| at + 1);
        self.find(name).map(|record| self.view_of(record, position)).ok_or_else(missing)
    }

    fn view_of(&self, record: &GrantRecord, position: impl FnOnce() -> Option<usize>) -> GrantView {
        let view = view_among(&self.published, record, &self.cards);
        if record.waiting.is_none() {
            return view;
        }
        let waiting_because = self.queue.reasons.get(&record.name.0).cloned();
        GrantView { queue_position: position(), waiting_because, ..view }
    }
}
