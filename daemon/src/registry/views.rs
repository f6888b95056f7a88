//! The grants as the API and the commands show them.

use super::{Registry, Result};
use crate::Config;
use crate::admission::admit;
use gpufrac_api::{Code, GrantView};
use gpufrac_host::Card;
use gpufrac_policy::TenantName;
use gpufrac_store::GrantRecord;

/// The grants that `config` would make on its own.
pub fn preview(config: &Config, cards: &[Card]) -> anyhow::Result<Vec<GrantView>> {
    let configured = GrantRecord::configured(&admit(config, cards)?.entries);
    Ok(configured.iter().map(|record| record.view(cards, config.reserve)).collect())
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
        let view = record.view(&self.cards, self.config.reserve);
        if record.waiting.is_none() {
            return view;
        }
        let waiting_because = self.queue.reasons.get(&record.name.0).cloned();
        GrantView { queue_position: position(), waiting_because, ..view }
    }
}
