//! The tenants that a change of layout could leave without a device, whether or not a daemon runs.

use super::MigGpu;
use crate::ledger::stored_tenants;
use crate::presence::may_grant;
use crate::state::state_dir;
use anyhow::Result;
use gpufrac_policy::{GpuUuid, Grant, TenantName};
use gpufrac_table::Folder;
use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// Which tenant has a grant on which GPU or MIG device.
#[derive(Default)]
pub struct Granted(BTreeSet<(GpuUuid, TenantName)>);

impl Granted {
    /// Those from `set` and from running jobs. A daemon that starts makes the config's anew.
    pub fn stored(state_dir: &Path) -> Result<Self> {
        Ok(Self::of(stored_tenants(state_dir)?.into_values().flatten()))
    }

    /// The config's tenants too. The groups' users are left out, since they get every device.
    pub fn all(folder: &Folder) -> Result<Self> {
        let dir = state_dir(folder);
        let is_a_daemons = dir.metadata().is_ok_and(|found| may_grant(folder, found.uid()));
        // Read first, so that a job that ends meanwhile isn't taken for one of the config's.
        let stored = if is_a_daemons { stored_tenants(&dir)? } else { Default::default() };
        let mut grants = folder.grants()?.unwrap_or_default().entries;
        grants.retain(|grant| grant.user().is_none() && !stored.contains_key(&grant.name));
        Ok(Self::of(grants.into_iter().chain(stored.into_values().flatten())))
    }

    fn of(grants: impl Iterator<Item = Grant>) -> Self {
        Self(grants.map(|grant| (grant.gpu, grant.name)).collect())
    }

    /// Tells each of `gpus` who is granted it, or one of its devices.
    pub fn mark(&self, gpus: &mut [MigGpu]) {
        for gpu in gpus {
            let ids = gpu.devices.iter().map(|device| &device.id).chain([&gpu.id]);
            let tenants = ids.flat_map(|id| {
                let here = self.0.iter().filter(|(uuid, _)| id.parse() == Ok(*uuid));
                here.map(|(_, name)| (id.clone(), name.clone()))
            });
            gpu.tenants = tenants.collect();
        }
    }
}
