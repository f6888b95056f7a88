//! Who has a grant on which device, for a change of MIG layout that could take the device away.

use crate::{GrantRecord, Store, state_dir};
use anyhow::Result;
use gpufrac_api::Kind;
use gpufrac_host::mig::Granted;
use gpufrac_host::process_tree::{self, ProcessTree};
use gpufrac_policy::{Grant, TenantName};
use gpufrac_table::Folder;
use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// Those from `set` and from running jobs. A daemon that starts makes the config's anew.
pub fn stored_granted(state_dir: &Path) -> Result<Granted> {
    Ok(Granted::of(stored_tenants(state_dir)?.into_values().flatten()))
}

/// The config's tenants too. The groups' users are left out, since they get every device.
pub fn all_granted(folder: &Folder) -> Result<Granted> {
    let dir = state_dir(folder);
    let is_a_daemons = dir.metadata().is_ok_and(|found| folder.may_grant(found.uid()));
    // Read first, so that a job that ends meanwhile isn't taken for one of the config's.
    let stored = if is_a_daemons { stored_tenants(&dir)? } else { Default::default() };
    let mut grants = folder.grants()?.unwrap_or_default().entries;
    grants.retain(|grant| grant.user().is_none() && !stored.contains_key(&grant.name));
    Ok(Granted::of(grants.into_iter().chain(stored.into_values().flatten())))
}

/// Each tenant in `state_dir`, with its grants. A job that has ended since has none.
fn stored_tenants(state_dir: &Path) -> Result<HashMap<TenantName, Vec<Grant>>> {
    let records = Store { dir: state_dir.into() }.load(|_| {})?;
    let tenant = |record: GrantRecord| {
        let has_ended = record.kind == Kind::Job
            && !record.trees.iter().any(ProcessTree::is_alive)
            && process_tree::successors(&record.trees).is_empty();
        (record.name.0.clone(), record.grants().filter(|_| !has_ended).collect())
    };
    Ok(records.into_iter().map(tenant).collect())
}
