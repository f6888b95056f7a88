//! The grants as the API and the commands show them.

use super::{Registry, Result};
use crate::admission::{admit, check_host, limits_on, overflow_of};
use crate::config::GroupConfig;
use crate::{Config, count};
use gpufrac_api::{Code, GrantView, Kind};
use gpufrac_host::Card;
use gpufrac_policy::placement::{swappable_quota, takes_what_is_left};
use gpufrac_policy::{Bytes, Grants, Memory, TenantName};
use gpufrac_store::{GpuGrant, GrantRecord};
use std::path::Path;

/// What `config` would grant on its own: a line for each tenant and GPU, and one for each group.
pub fn preview(config: &Config, cards: &[Card], sysroot: &Path) -> anyhow::Result<Vec<String>> {
    let grants = admit(config, cards)?;
    check_host(overflow_of(config, cards), sysroot)?;
    let mut lines = Vec::new();
    for record in GrantRecord::configured(&grants.entries) {
        let Some(tenant) = config.tenant(&record.name.0) else { continue };
        lines.extend(view_among(&grants, &record, cards).to_string().lines().map(String::from));
        let terms = Vec::from_iter(tenant.terms.describe()).join("; ");
        lines.extend((!terms.is_empty()).then(|| format!("tenant {}: {terms}", tenant.name)));
    }
    lines.extend(config.groups.iter().map(|group| group_line(config, group, &grants, cards)));
    Ok(lines)
}

fn group_line(config: &Config, group: &GroupConfig, grants: &Grants, cards: &[Card]) -> String {
    let GroupConfig { members, tenant, max_memory, max_compute, max_priority } = group;
    let title = match members {
        Some(_) => {
            format!("group {} ({})", tenant.name, count(config.users_of(group).len(), "user"))
        }
        None => "everyone else".into(),
    };
    let grant = |card: &Card| Some(GpuGrant::new(card.uuid, &limits_on(tenant, card)?));
    let gpus = cards.iter().filter_map(grant).collect();
    let own = GrantRecord { gpus, ..GrantRecord::new(&tenant.name, Kind::User, None) };
    let own = tenant.has_amount().then(|| view_among(grants, &own, cards).summary());
    let size = |memory| match memory {
        Memory::Bytes(bytes) => bytes.to_string(),
        Memory::Part(part) => format!("{part} of a GPU's memory"),
    };
    let most = [
        max_memory.map(size),
        max_compute.map(|billionths| format!("{}% of a GPU's time", billionths as f64 / 1e7)),
        max_priority.map(|priority| format!("{priority} priority")),
    ];
    let most = Vec::from_iter(most.into_iter().flatten()).join(", ");
    let most = (!most.is_empty()).then(|| format!("may ask for {most}"));
    let parts = Vec::from_iter(own.into_iter().chain(most).chain(tenant.terms.describe()));
    format!("{title}: {}", if parts.is_empty() { "no bounds".into() } else { parts.join("; ") })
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
        self.records().chain(&self.allocated).map(|record| self.view_of(record)).collect()
    }

    pub fn view(&self, name: &TenantName) -> Result<GrantView> {
        let missing = || Code::NotFound.because(format!("tenant {name} has no grant"));
        self.allocation(name)
            .or(self.find(name))
            .map(|record| self.view_of(record))
            .ok_or_else(missing)
    }

    fn view_of(&self, record: &GrantRecord) -> GrantView {
        let view = view_among(&self.published, record, &self.cards);
        if record.waiting.is_none() {
            return view;
        }
        let queue = &self.queue.0;
        let at = queue.iter().position(|job| job.name == view.name).unwrap_or(queue.len());
        GrantView {
            queue_position: Some(at + 1),
            waiting_because: queue.get(at).map(|job| job.because.clone()),
            waiting_for: queue.get(at).map(|job| job.waiting_for),
            ..view
        }
    }
}
