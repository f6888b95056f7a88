//! Keeping the shims' file and the stored ones in step with the records.

use super::Registry;
use crate::admission::check_count;
use gpufrac_api::Kind;
use gpufrac_policy::{GpuUuid, Grant, Grants};
use gpufrac_store::GrantRecord;
use gpufrac_table::DAEMON_GRANTS;
use std::collections::BTreeMap;

impl Registry {
    pub(super) fn publish(&mut self) -> anyhow::Result<()> {
        let claims = self.reclaimed.claims.iter().filter(|claim| self.is_waiting(&claim.name.0));
        let entries: Vec<_> = self.records().chain(claims).flat_map(GrantRecord::grants).collect();
        let siblings = self.siblings(&entries);
        let grants = Grants { reserve: self.config.reserve, entries, siblings };
        check_count(grants.entries.len())?;
        self.folder.publish_grants(&grants)?;
        self.published = self.with_allocations(grants);
        let labelled =
            self.dynamic.iter().chain(&self.allocated).filter(|record| !record.labels.is_empty());
        let labels = labelled.map(|record| (record.name.0.to_string(), record.labels.clone()));
        self.monitor.set_labels(labels.collect());
        self.changes.send_replace(());
        Ok(())
    }

    fn with_allocations(&self, mut grants: Grants) -> Grants {
        grants.add_allocations(self.allocated.iter().flat_map(GrantRecord::grants).collect());
        grants
    }

    /// The compute instances that share memory, where any of it may be set aside. Their shims pay
    /// for looking at each other, so the rest are left out.
    fn siblings(&self, grants: &[Grant]) -> Vec<Vec<GpuUuid>> {
        let mut sets = BTreeMap::<_, Vec<_>>::new();
        for card in self.cards.iter().filter(|card| card.gpu_instance.is_some()) {
            sets.entry((card.index, card.gpu_instance)).or_default().push(card.uuid);
        }
        let sets_aside = |set: &[GpuUuid]| {
            self.config.reserve.0 > 0 || grants.iter().any(|grant| set.contains(&grant.gpu))
        };
        sets.into_values().filter(|set| set.len() > 1 && sets_aside(set)).collect()
    }

    pub fn is_published(&self) -> bool {
        let found = self.folder.grants_in(DAEMON_GRANTS).ok().flatten();
        found.is_some_and(|found| self.with_allocations(found) == self.published)
    }

    pub fn is_stale(&self) -> bool {
        self.is_stale
    }

    /// Writes every file again.
    pub fn rewrite(&mut self) -> anyhow::Result<()> {
        self.is_stale = true;
        self.publish()?;
        self.publish_queue()?;
        gpufrac_store::prepare(&self.store.dir, &self.folder)?;
        [Kind::Set, Kind::Job].into_iter().try_for_each(|it| self.store.save(&self.dynamic, it))?;
        self.is_stale = false;
        Ok(())
    }
}
