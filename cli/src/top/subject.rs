//! What a row of `top` is about.

use gpufrac_host::snapshot::{GpuStatus, TenantStatus};

#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub gpu: &'a GpuStatus,
    pub part: Part<'a>,
}

#[derive(Clone, Copy)]
pub enum Part<'a> {
    Whole,
    Tenant(&'a TenantStatus),
    Unmanaged,
}

/// Finds a subject again in a later snapshot.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Key {
    pub gpu: String,
    part: String,
}

impl<'a> Subject<'a> {
    pub fn all_on(gpu: &'a GpuStatus) -> impl Iterator<Item = Self> {
        let has_unmanaged = gpu.unmanaged.as_ref().is_some_and(|others| !others.is_empty());
        ([Part::Whole].into_iter())
            .chain(gpu.tenants.iter().map(Part::Tenant))
            .chain(has_unmanaged.then_some(Part::Unmanaged))
            .map(move |part| Self { gpu, part })
    }

    pub fn key(self) -> Key {
        let part = self.tenant().map_or(self.name(), |tenant| &tenant.id);
        Key { gpu: self.gpu.uuid.clone(), part: part.into() }
    }

    pub fn name(self) -> &'a str {
        match self.part {
            Part::Whole => "in all",
            Part::Tenant(tenant) => &tenant.name,
            Part::Unmanaged => "unmanaged",
        }
    }

    pub fn tenant(self) -> Option<&'a TenantStatus> {
        if let Part::Tenant(tenant) = self.part { Some(tenant) } else { None }
    }

    pub fn received(self) -> Option<f64> {
        self.share(|tenant| tenant.received_share)
    }

    pub fn promised(self) -> Option<f64> {
        self.share(|tenant| tenant.promised_share)
    }

    fn share(self, of: fn(&TenantStatus) -> Option<f64>) -> Option<f64> {
        match self.part {
            Part::Whole if self.gpu.tenants.is_empty() => self.gpu.error.is_none().then_some(0.0),
            Part::Whole => self.gpu.tenants.iter().filter_map(of).reduce(|a, b| (a + b).min(1.0)),
            Part::Tenant(tenant) => of(tenant),
            Part::Unmanaged => None,
        }
    }

    /// The part of its quota that it holds.
    pub fn fullness(self) -> Option<f64> {
        let (used, quota) = self.memory_bytes();
        Some((used? as f64 / quota?.max(1) as f64).min(1.0))
    }

    /// `None` if it takes no part in swapping.
    pub fn swapped_out_bytes(self) -> Option<u64> {
        match self.part {
            Part::Whole => self.gpu.swapped_out_bytes(),
            Part::Tenant(tenant) => Some(tenant.swap?.swapped_out_bytes),
            Part::Unmanaged => None,
        }
    }

    /// What it holds, and what it may. A GPU's leaves out what is swapped out, and a tenant's doesn't.
    pub fn memory_bytes(self) -> (Option<u64>, Option<u64>) {
        let gpu = self.gpu;
        match self.part {
            Part::Whole => (gpu.error.is_none().then(|| gpu.used_bytes()), gpu.memory_bytes),
            Part::Tenant(tenant) => (Some(tenant.used_bytes), tenant.quota_bytes),
            Part::Unmanaged => (gpu.unmanaged_bytes(), None),
        }
    }
}
