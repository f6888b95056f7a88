//! Which of a process's amounts are its tenant's, and which hold only for part of that tenant.

use crate::{Layer, LeftOut, Level, Settings, TenantSetting};
use gpufrac_policy::mig::Model;
use gpufrac_policy::{
    Declaration, Gpu, Grants, Limits, MAX_SUBTENANTS, Mode, Source, Sourced, Subtenant, Swap,
    is_whole_gpu,
};

impl Settings {
    /// The outermost level with a limit, if that lies inside a tenant that has none. Its amounts
    /// aren't meant for the tenant's other programs.
    pub fn limited_part(&self) -> Option<&(Level, Layer)> {
        let index = self.levels.iter().position(|(_, layer)| layer.has_limit())?;
        let is_unlimited = !self.file.has_limit() && self.fallback().is_none();
        Some(&self.levels[index])
            .filter(|_| is_unlimited && (index > 0 || self.is_in_files_tenant()))
    }

    /// Whether the file put the process in a tenant that was there before its first level.
    fn is_in_files_tenant(&self) -> bool {
        self.file.tenant.is_some() && !self.is_contained
    }

    /// Swapping is the whole tenant's, so only the file or a level that begins a tenant sets it.
    pub(super) fn swap(&self) -> Option<Sourced<Swap>> {
        // In a container that has no limits, a program that has some is a tenant of its own.
        let apart = self.limited_part().filter(|_| self.tenant() == Some(&TenantSetting::Auto));
        let own = self.environment.swap.or(apart.and_then(|(_, layer)| layer.swap));
        let file = self.file.swap.map(|swap| Sourced::new(swap, Source::File));
        file.or(own.map(|swap| Sourced::new(swap, Source::Environment)))
    }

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
        let is_imposed = is_users || self.is_in_files_tenant() || self.job.is_some();
        for (index, (level, layer)) in self.levels.iter().enumerate() {
            let limits = Limits { swap: None, ..on(layer, Source::Environment)? };
            let is_limited =
                grant.is_some() || process.limits.has_amount() || process.fallback.has_amount();
            let is_inside = index > 0 || is_imposed;
            if !(is_inside && is_limited) {
                process.limits = process.limits.reduced_by(limits);
            } else if let Some(last) = process.subtenants.get_mut(MAX_SUBTENANTS - 1) {
                last.limits = last.limits.reduced_by(limits);
            } else if limits != Limits::default() {
                process.subtenants.push(Subtenant { key: level.key, limits });
            }
        }
        // A Slurm job that has whole GPUs is only measured, unless its user divides them.
        if grants.covering(&process).any(|grant| is_whole_gpu(&grant.name, &grant.limits)) {
            let unlimited = (!self.has_limit()).then_some(Mode::Observe);
            let mode = self.environment.mode.filter(|_| !self.file.has_limit()).or(unlimited);
            let mode = mode.map(|mode| Sourced::new(mode, Source::Environment));
            process.limits.mode = process.limits.mode.or(mode);
        }
        // The table has no word for a fallback's, and neighbours have to agree on who is swappable.
        process.limits.swap = self.swap().or(process.fallback.swap.take());
        Ok(process)
    }
}
