//! Which tenant a process's settings put it in.

use super::procfs;
use super::tag::own_tag;
use crate::{ForeignScope, Settings, TenantSetting};
use gpufrac_policy::{Declaration, Scope, TenantKey, TenantName};
use gpufrac_table::{current_uid, file_id};
use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// Who this process is. Its limits differ by GPU, and are left empty.
pub fn identify(settings: &Settings) -> Declaration {
    let pid = std::process::id();
    let declared = declared_tenant(settings);
    let is_named = declared.is_some();
    let (key, name) = declared.unwrap_or_else(|| {
        let command = procfs::read(pid, "comm").unwrap_or_default();
        // Random, since PIDs repeat between containers and over time.
        let alone = || TenantKey(RandomState::new().hash_one((pid, std::time::Instant::now())));
        let key = program_key(settings).filter(|_| settings.scope() == Scope::Tree);
        (key.unwrap_or_else(alone), TenantName::lossy(&format!("{}-{pid}", command.trim())))
    });
    Declaration { is_named, ..Declaration::new(key, name, owner(settings), pid) }
}

/// The user whose tenants and grants this process may be in.
fn owner(settings: &Settings) -> u32 {
    let own = || if settings.is_roots_job() { 0 } else { current_uid() };
    settings.job.as_ref().and_then(|job| job.owner_uid).unwrap_or_else(own)
}

/// The settings file limits service managers and login servers too, whose descendants aren't one
/// program.
fn program_key(settings: &Settings) -> Option<TenantKey> {
    let by_file = || Some(TenantKey::tree(own_tag()?, &session()));
    settings.program().or_else(|| by_file().filter(|_| settings.file.is_active()))
}

/// Differs between users, services, logins and cron jobs.
fn session() -> String {
    let read = |file| procfs::read(std::process::id(), file).unwrap_or_default();
    format!("{} {} {}", current_uid(), read("sessionid"), read("cgroup"))
}

/// The tenant that this process, or a program that it starts, declares. `None` if it names none.
pub fn declared_tenant(settings: &Settings) -> Option<(TenantKey, TenantName)> {
    if let TenantSetting::Named(name) = settings.tenant()? {
        return Some((TenantKey::named(owner(settings), name), name.clone()));
    }
    let host_name = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    let name = TenantName::lossy(&host_name);
    let container = TenantKey::container(mount_namespace(), &name);
    let is_contained = settings.is_contained || settings.file.tenant.is_some();
    // On a host, HAMi's variables are given to one user's jobs and not to the whole machine.
    let by_amounts = || {
        let (_, amounts) = settings.levels.first().filter(|_| !is_contained)?;
        Some(TenantKey::tree(container.0, &format!("{} {}", session(), amounts.to_fallback())))
    };
    let part = settings.limited_part();
    let key = match &settings.foreign_scope {
        Some(ForeignScope::Cache(file)) => cache_key(file).or_else(by_amounts),
        // Programs that are given the same amounts in a container that has none share them.
        _ if part.is_some() => part.map(|(level, amounts)| match level.job_owner {
            Some(_) => level.key,
            None => TenantKey::tree(container.0, &amounts.to_fallback()),
        }),
        Some(ForeignScope::Job(job)) if settings.file.tenant.is_none() => {
            let name = TenantName::lossy(job);
            return Some((TenantKey::named(current_uid(), &name), name));
        }
        Some(_) => by_amounts(),
        None => None,
    };
    Some((key.unwrap_or(container), name))
}

pub(super) fn mount_namespace() -> u64 {
    fs::metadata("/proc/self/ns/mnt").map_or(0, |found| found.ino())
}

/// Tells files apart as HAMi would by opening them: one path may be another file in each container,
/// and one file may be mounted at several. HAMi would make a missing file, which we don't.
fn cache_key(cache: &Path) -> Option<TenantKey> {
    if let Ok(file) = fs::metadata(cache) {
        return Some(TenantKey::file(file_id(&file), b""));
    }
    let folder = fs::metadata(cache.parent()?).ok()?;
    Some(TenantKey::file(file_id(&folder), cache.file_name()?.as_bytes()))
}
