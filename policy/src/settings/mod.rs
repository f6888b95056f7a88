//! The `GPUFRAC_*` settings, from the settings file and the environment.

mod file;
mod foreign;
mod layer;
#[cfg(test)]
mod tests;

pub use foreign::{Foreign, HAMI_DIR};
pub use layer::{BadSetting, Layer, TenantSetting, VARIABLES};

use crate::mig::Model;
use crate::{Gpu, GpuSelector, Limits, LogLevel, Source, TenantName};
use std::path::{Path, PathBuf};

/// Settings that a process can't shed by clearing its environment.
pub const FILE: &str = "/etc/gpufrac/env";

/// A process's own settings: everything but its grant.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    pub file: Layer,
    pub environment: Layer,
    pub user: Option<UserTenant>,
    /// HAMi's file for a tenant's state. Where it is set, `auto` is one tenant for each such file.
    pub shared_cache: Option<PathBuf>,
}

/// The tenant that a daemon keeps for the process's user.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UserTenant {
    pub name: TenantName,
    /// The daemon's folder, which the process can't swap for another.
    pub dir: PathBuf,
}

/// A per-GPU list in this source leaves the GPU out, so it can't be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LeftOut(pub Source);

impl Settings {
    /// False if nothing asks for a tenant or a limit, so that the shim has nothing to do.
    pub fn is_active(&self) -> bool {
        self.user.is_some() || self.file.is_active() || self.environment.is_active()
    }

    pub fn tenant(&self) -> Option<&TenantSetting> {
        self.file.tenant.as_ref().or(self.environment.tenant.as_ref())
    }

    pub fn dir(&self) -> Option<&Path> {
        let users = self.user.as_ref().map(|user| user.dir.as_path());
        users.or(self.file.dir.as_deref()).or(self.environment.dir.as_deref())
    }

    /// Logging grants nothing, so whoever starts the process may choose it.
    pub fn log(&self) -> LogLevel {
        self.environment.log.or(self.file.log).unwrap_or_default()
    }

    /// Whether any list names a GPU by its `nvidia-smi` index.
    pub fn uses_indices(&self) -> bool {
        let mut selectors = self.file.selectors().chain(self.environment.selectors());
        selectors.any(|selector| matches!(selector, GpuSelector::Index(_)))
    }

    /// On a GPU of no known model, where a bare profile stands for its nominal size.
    pub fn limits_on(&self, gpu: Gpu) -> Result<Limits, LeftOut> {
        self.limits_on_model(gpu, None)
    }

    pub fn limits_on_model(&self, gpu: Gpu, model: Option<&Model>) -> Result<Limits, LeftOut> {
        let file = self.file.limits_on_model(gpu, model, Source::File)?;
        Ok(file.reduced_by(self.environment.limits_on_model(gpu, model, Source::Environment)?))
    }

    pub fn has_profile(&self) -> bool {
        self.file.profile.is_some() || self.environment.profile.is_some()
    }
}
