//! Which of a process's amounts are its tenant's, and which hold only for part of that tenant.

use super::{Layer, LeftOut, Settings};
use crate::mig::Model;
use crate::{Declaration, Gpu, Grants, Limits, MAX_SUBTENANTS, Source, Subtenant};

impl Settings {
    /// What `process` declares on `gpu`: `process` with its tenant's limits and its subtenants.
    pub fn declare(
        &self,
        mut process: Declaration,
        (gpu, model): (Gpu, Option<&Model>),
        grants: &Grants,
    ) -> Result<Declaration, LeftOut> {
        let on = |layer: &Layer, source| layer.limits_on_model(gpu, model, source);
        let grant = grants.covering(&process).find(|grant| grant.gpu == gpu.uuid);
        let is_users = grant.is_some_and(|grant| grant.user().is_some());
        process.limits = on(&self.file, Source::File)?;
        process.fallback = match self.fallback().map(|(layer, source)| on(layer, source)) {
            // A grant may have taken the job to a GPU that its own list leaves out.
            Some(own) if own.is_ok() || grant.is_none() => own?,
            _ => grant.filter(|_| !is_users).map(|grant| grant.limits).unwrap_or_default(),
        };
        // A tenant that the program didn't choose has other programs too.
        let is_imposed = is_users || (self.file.tenant.is_some() && !self.is_contained);
        for (index, (level, layer)) in self.levels.iter().enumerate() {
            let limits = on(layer, Source::Environment)?;
            let is_limited =
                grant.is_some() || process.limits.has_amount() || process.fallback.has_amount();
            let is_inside = index > 0 || is_imposed;
            if !(is_inside && is_limited) {
                process.limits = process.limits.reduced_by(limits);
                // Jobs in a container that has no limits have nothing to share.
                if is_inside && level.job_owner.is_some() && limits.has_amount() {
                    process.key = level.key;
                }
            } else if let Some(last) = process.subtenants.get_mut(MAX_SUBTENANTS - 1) {
                last.limits = last.limits.reduced_by(limits);
            } else if limits != Limits::default() {
                process.subtenants.push(Subtenant { key: level.key, limits });
            }
        }
        Ok(process)
    }
}
