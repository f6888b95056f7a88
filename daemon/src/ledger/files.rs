//! Keeping the shims' file and the stored ones in step with the records.

use super::Ledger;
use super::record::Record;
use crate::admission::check_count;
use crate::api::Kind;
use gpufrac_policy::Grants;

impl Ledger {
    pub(super) fn publish(&mut self) -> anyhow::Result<()> {
        let entries = self.records().flat_map(Record::grants).collect();
        let grants = Grants { reserve: self.config.reserve, entries };
        check_count(grants.entries.len())?;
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
