//! Which tenant a process's settings put it in.

use crate::folder::{file_id, user};
use gpufrac_policy::settings::{Settings, TenantSetting};
use gpufrac_policy::{TenantKey, TenantName};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// The tenant that this process, or a program that it starts, declares. `None` if it names none.
pub fn declared_tenant(settings: &Settings) -> Option<(TenantKey, TenantName)> {
    Some(match settings.tenant()? {
        TenantSetting::Named(name) => (TenantKey::named(user(), name), name.clone()),
        TenantSetting::Auto => {
            let host_name = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
            let name = TenantName::lossy(&host_name);
            let namespace = fs::metadata("/proc/self/ns/mnt").map_or(0, |found| found.ino());
            let cache = settings.shared_cache.as_deref().and_then(cache_key);
            (cache.unwrap_or(TenantKey::container(namespace, &name)), name)
        }
    })
}

/// Tells files apart as HAMi would by opening them: one path is another file in each container.
fn cache_key(cache: &Path) -> Option<TenantKey> {
    let folder = fs::metadata(cache.parent()?).ok()?;
    Some(TenantKey::file(file_id(&folder), cache.file_name()?.as_bytes()))
}
