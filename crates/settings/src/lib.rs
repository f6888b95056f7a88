//! The `GPUFRAC_*` settings, from the settings file and the environment.
//!
//! Parsing is pure. Only `process` looks at the machine, to find what holds for the caller.

mod declare;
mod file;
mod foreign;
mod layer;
mod misspelt;
mod process;
#[cfg(test)]
mod tests;
mod tree;
mod variables;

pub use foreign::{Foreign, HAMI_DIR};
pub use gpufrac_policy::SETTINGS_FILE as FILE;
pub use layer::{BadSetting, Layer, TenantSetting, VARIABLES};
pub use process::*;
pub use tree::{Level, TREE, Tree};
pub use variables::{AMOUNTS, FALLBACK, SWAP, Variables};

use gpufrac_policy::{
    Gpu, GpuSelector, Limits, LogLevel, Scope, Source, Swap, TenantKey, TenantName,
};
use std::iter::once;
use std::path::{Path, PathBuf};

/// A process's own settings: everything but its grant.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    pub file: Layer,
    /// The amounts of the innermost of its levels, and the rest from the outermost.
    pub environment: Layer,
    /// The levels of its [`Tree`], each with what its variables add to its parent's.
    pub levels: Vec<(Level, Layer)>,
    /// How many of the levels a command's caller has from its ancestors or its container.
    pub inherited_levels: usize,
    /// The first level is its container's.
    pub is_contained: bool,
    pub user: Option<UserTenant>,
    pub job: Option<SlurmJob>,
    /// Somebody has published grants in its folder.
    pub has_grants: bool,
    /// The machine's folder, if a daemon has published grants there and not in the process's own.
    pub granting_dir: Option<PathBuf>,
    /// HAMi's or KAI's are among its variables.
    pub has_foreign_variables: bool,
    /// What the tenant `auto` means beside another tool's variables.
    pub foreign_scope: Option<ForeignScope>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ForeignScope {
    /// The processes that name this file, in which HAMi would keep their state.
    Cache(PathBuf),
    /// The processes of a batch job, such as `slurm-101`.
    Job(String),
    /// Neither is set.
    Unstated,
}

/// The tenant that a daemon keeps for the process's user.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UserTenant {
    pub name: TenantName,
    /// The daemon's folder, which the process can't swap for another.
    pub dir: PathBuf,
}

/// The Slurm job that the process is in. No setting takes it out of that job's tenant.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SlurmJob {
    pub id: u32,
    tenant: TenantSetting,
    /// Whose grant it has. `None` if it has none, and so may use no GPU.
    pub owner_uid: Option<u32>,
    dir: PathBuf,
}

/// A per-GPU list in this source leaves the GPU out, so it can't be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LeftOut(pub Source);

/// What one source's variables say, with other tools' filled in.
fn read(lookup: impl Fn(&str) -> Option<String>) -> Result<(Layer, Option<Foreign>), BadSetting> {
    let (mut layer, foreign) = (Layer::from_variables(&lookup)?, Foreign::from_variables(lookup));
    foreign.iter().try_for_each(|foreign| foreign.fill(&mut layer))?;
    Ok((layer, foreign))
}

impl Settings {
    /// For a process in `tree`, whose own environment `lookup` reads.
    pub fn new(
        file: Layer,
        tree: Tree,
        lookup: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, BadSetting> {
        let (own, _) = read(lookup)?;
        let mut settings = Self { file, ..Self::default() };
        for level in tree.0 {
            let parent = settings.levels.last().map(|(parent, _)| &parent.variables);
            let (layer, foreign) = read(|name| level.variables.own(name, parent).map(Into::into))?;
            settings.has_foreign_variables |= foreign.is_some();
            let is_placed = settings.levels.first().is_some_and(|(_, root)| root.is_active());
            if let Some(foreign) = foreign.filter(|_| !is_placed) {
                let (cache, job) = (foreign.shared_cache(), level.variables.batch_job());
                let scope = cache.map(ForeignScope::Cache).or(job.map(ForeignScope::Job));
                settings.foreign_scope = Some(scope.unwrap_or(ForeignScope::Unstated));
            }
            settings.levels.push((level, layer));
        }
        settings.inherited_levels = settings.levels.len();
        let root = settings.levels.first().map_or(&own, |(_, layer)| layer).clone();
        let innermost = match settings.levels.last() {
            Some((level, _)) => read(|name| level.variables.get(name).map(Into::into))?.0,
            None => own.clone(),
        };
        let scope = own.scope.or(root.scope);
        let is_apart = settings.file.scope.or(scope) == Some(Scope::Process);
        let implied = settings.foreign_scope.as_ref().filter(|_| !is_apart);
        settings.environment = Layer {
            tenant: own.tenant.or(root.tenant).or(implied.map(|_| TenantSetting::Auto)),
            scope,
            dir: own.dir.or(root.dir),
            log: own.log,
            sysroot: own.sysroot,
            swap: root.swap,
            fallback: root.fallback,
            ..innermost
        };
        Ok(settings)
    }

    /// Whether anything asks for a tenant or a limit. A process with neither is only kept out of
    /// what is granted.
    pub fn is_limited(&self) -> bool {
        self.user.is_some()
            || self.job.is_some()
            || self.layers().any(|(layer, _)| layer.is_active())
    }

    /// False if the shim has nothing to do.
    pub fn is_active(&self) -> bool {
        self.has_grants || self.granting_dir.is_some() || self.is_limited()
    }

    /// The file, each level, and last the environment, which may have been changed since.
    fn layers(&self) -> impl Iterator<Item = (&Layer, Source)> {
        let enclosing = self.levels.iter().take(self.inherited_levels);
        let variables = enclosing.map(|(_, layer)| layer).chain([&self.environment]);
        once((&self.file, Source::File)).chain(variables.map(|it| (it, Source::Environment)))
    }

    /// The amounts that hold while no grant does.
    pub fn fallback(&self) -> Option<(&Layer, Source)> {
        let file = self.file.fallback.as_deref().map(|layer| (layer, Source::File));
        file.or(self.environment.fallback.as_deref().map(|layer| (layer, Source::Environment)))
    }

    /// Whether any source sets an amount, even if only for when no grant does.
    pub fn has_limit(&self) -> bool {
        self.layers().chain(self.fallback()).any(|(layer, _)| layer.has_limit())
    }

    /// The process's Slurm job, if that has no GPU on this machine.
    pub fn job_without_gpus(&self) -> Option<u32> {
        self.job.as_ref().filter(|job| job.owner_uid.is_none()).map(|job| job.id)
    }

    pub fn scope(&self) -> Scope {
        self.file.scope.or(self.environment.scope).unwrap_or_default()
    }

    /// Whether the process is in a job that root gave amounts, whichever user it has become since.
    pub fn is_roots_job(&self) -> bool {
        self.levels.first().is_some_and(|(level, layer)| {
            level.job_owner == Some(0) && layer.has_limit_or_fallback()
        })
    }

    /// The key of the program that the process is part of, if that was given variables.
    pub fn program(&self) -> Option<TenantKey> {
        self.levels.first().map(|(level, _)| level.key)
    }

    pub fn tenant(&self) -> Option<&TenantSetting> {
        let jobs = self.job.as_ref().map(|job| &job.tenant);
        jobs.or(self.file.tenant.as_ref()).or(self.environment.tenant.as_ref())
    }

    pub fn dir(&self) -> Option<&Path> {
        let users = self.user.as_ref().map(|user| user.dir.as_path());
        let jobs = self.job.as_ref().map(|job| job.dir.as_path());
        jobs.or(users).or(self.file.dir.as_deref()).or(self.environment.dir.as_deref())
    }

    /// Logging grants nothing, so whoever starts the process may choose it.
    pub fn log(&self) -> LogLevel {
        self.environment.log.or(self.file.log).unwrap_or_default()
    }

    /// The folder that stands for `/` when the host's memory is read.
    pub fn sysroot(&self) -> &Path {
        let chosen = self.file.sysroot.as_deref().or(self.environment.sysroot.as_deref());
        chosen.unwrap_or(Path::new("/"))
    }

    /// Whether any source asks for swapping, even one that another overrules.
    pub fn may_swap(&self) -> bool {
        self.layers().chain(self.fallback()).any(|(layer, _)| layer.swap == Some(Swap::On))
    }

    /// Every GPU that a list names.
    pub fn selectors(&self) -> impl Iterator<Item = GpuSelector> {
        self.layers().chain(self.fallback()).flat_map(|(layer, _)| layer.selectors())
    }

    /// Whether any list names a GPU by its `nvidia-smi` index.
    pub fn uses_indices(&self) -> bool {
        self.selectors().any(|selector| matches!(selector, GpuSelector::Index(_)))
    }

    pub fn has_profile(&self) -> bool {
        self.layers().chain(self.fallback()).any(|(layer, _)| layer.profile.is_some())
    }

    /// All that holds for the process whatever its grant, on a GPU of no known model, where a bare
    /// profile stands for its nominal size.
    pub fn limits_on(&self, gpu: Gpu) -> Result<Limits, LeftOut> {
        let limits = self.layers().try_fold(Limits::default(), |limits, (layer, source)| {
            Ok(limits.reduced_by(layer.limits_on(gpu, source)?))
        })?;
        Ok(Limits { swap: self.swap(), ..limits })
    }
}
