//! The tenants that a change of layout could leave without a device, whether or not a daemon runs.

use super::MigGpu;
use gpufrac_policy::{GpuUuid, Grant, TenantName};
use std::collections::BTreeSet;

/// Which tenant has a grant on which GPU or MIG device.
#[derive(Default)]
pub struct Granted(BTreeSet<(GpuUuid, TenantName)>);

impl Granted {
    pub fn of(grants: impl Iterator<Item = Grant>) -> Self {
        Self(grants.map(|grant| (grant.gpu, grant.name)).collect())
    }

    /// Tells each of `gpus` who is granted it, or one of its devices.
    pub fn annotate(&self, gpus: &mut [MigGpu]) {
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
