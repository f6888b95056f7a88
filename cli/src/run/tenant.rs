//! Which tenant a job runs as, and what holds it.

use crate::text::say;
use anyhow::{Result, bail, ensure};
use gpufrac_policy::{GpuUuid, Scope, TenantName};
use gpufrac_settings::{FILE, Layer, Settings, TenantSetting, declared_tenant};
use gpufrac_table::{Folder, current_uid};
use std::ffi::OsStr;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;

pub struct Tenant {
    pub name: TenantName,
    /// The value of `GPUFRAC_TENANT`.
    pub variable: String,
    /// Empty if it has no grant.
    pub granted_gpus: Vec<GpuUuid>,
    /// The job stays inside the limits of the program that started it.
    pub is_nested: bool,
}

impl Tenant {
    /// The amounts of its grant, if it has one by now.
    pub fn granted_amounts(&self, folder: &Folder) -> Option<Layer> {
        let grants = folder.grants().ok()??;
        let name =
            grants.tenant_for(current_uid(), Some(&self.name)).filter(|it| **it == self.name)?;
        Some(Layer::of_grants(grants.entries.iter().filter(|grant| grant.name == *name)))
    }
}

/// Fails if the job names a tenant and nothing would limit it.
pub fn resolve(
    settings: &Settings,
    folder: &Folder,
    program: &OsStr,
    is_nested: bool,
) -> Result<Tenant> {
    if let Some(job) = settings.job_without_gpus() {
        bail!("Slurm job {job} has no GPU here; ask for one with --gres");
    }
    let asked = settings.environment.tenant.as_ref();
    ensure!(
        asked.is_none() || settings.job.is_some() || asked == settings.tenant(),
        "{FILE} sets the tenant of every process here, so no other can be named"
    );
    let grants = folder.grants()?;
    let is_limited = is_nested
        || [&settings.file, &settings.environment].iter().any(|it| it.has_limit_or_fallback());
    // A user with a tenant of their own is never unlimited, and asks for more with an amount.
    let own_tenant = || {
        let asks_for_more = settings.environment.has_limit() && !is_nested;
        let name = &settings.user.as_ref().filter(|_| !asks_for_more)?.name;
        let theirs = grants.iter().flat_map(|it| &it.entries).filter(|grant| grant.name == *name);
        let granted_gpus = theirs.map(|grant| grant.gpu).collect();
        Some(Tenant { name: name.clone(), variable: name.to_string(), granted_gpus, is_nested })
    };
    let (name, variable) = match declared_tenant(settings) {
        Some((_, name)) if settings.tenant() == Some(&TenantSetting::Auto) => (name, "auto".into()),
        Some((_, name)) => (name.clone(), name.to_string()),
        None => {
            if let Some(own) = own_tenant() {
                return Ok(own);
            }
            let name = make_up_name(program);
            if !is_limited {
                say(format_args!("{name} has no limit; --fraction, --memory or --tenant sets one"));
            }
            // A name would make its processes one tenant.
            let variable =
                if settings.scope() == Scope::Tree { name.to_string() } else { "".into() };
            return Ok(Tenant { variable, name, granted_gpus: Vec::new(), is_nested });
        }
    };
    let entries = grants.iter().flat_map(|grants| &grants.entries);
    let (ours, others): (Vec<_>, Vec<_>) = (entries.filter(|grant| grant.name == name))
        .partition(|grant| grant.owner_uid.is_none_or(|owner| owner == current_uid()));
    if let Some(own) = own_tenant().filter(|_| ours.is_empty()) {
        say(format_args!("you have no grant named {name}, so this runs as {}", own.name));
        return Ok(own);
    }
    if ours.is_empty() && !is_limited {
        let path = folder.path();
        let why = match (others.first().and_then(|grant| grant.owner_uid), &grants) {
            (Some(owner), _) => format!("its grant is for user {owner} only"),
            (None, Some(_)) => format!("the grants in {path:?} don't name it"),
            (None, None) => format!("no daemon has published grants in {path:?}"),
        };
        bail!("tenant {name} would run unlimited: {why}; give a limit such as --fraction 0.2");
    }
    let granted_gpus = ours.iter().map(|grant| grant.gpu).collect();
    Ok(Tenant { name, variable, granted_gpus, is_nested })
}

/// Such as `python3-5f0c9a1e`. A PID would repeat between containers, and merge their budgets.
pub fn make_up_name(program: &OsStr) -> TenantName {
    const SHOWN_CHARACTERS: usize = 9;
    let file = Path::new(program).file_stem().unwrap_or_default().to_string_lossy();
    let stem: String = file.chars().take(SHOWN_CHARACTERS).collect();
    let unique = RandomState::new().hash_one(std::process::id()) >> 32;
    TenantName::lossy(&format!("{stem}-{unique:08x}"))
}
