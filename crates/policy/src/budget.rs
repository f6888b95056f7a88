//! The amounts that one process is held to, from its tenant's down to its own.

use crate::{Bytes, Declaration, Limits, Roster, Source, Tenant, TenantKey};

/// The most subtenants that one process can be in.
pub const MAX_SUBTENANTS: usize = 4;

/// A process that was given amounts inside a tenant, with its descendants. They are held to those
/// amounts, and count against the tenant too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subtenant {
    pub key: TenantKey,
    /// Known only to its own processes. Others see none.
    pub limits: Limits,
}

/// Memory that some processes may hold between them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Budget {
    pub members: Vec<usize>,
    pub quota: Bytes,
    /// Where the quota was set. `None` if it is just what the card, or its grants, leave.
    pub source: Option<Source>,
}

impl Roster {
    /// Every budget that a `process` of `tenant` draws on. The first is the size of the GPU that
    /// it sees.
    pub fn budgets(&self, tenant: &Tenant, process: &Declaration) -> Vec<Budget> {
        let set = tenant.limits.quota(self.usable).filter(|set| set.value == tenant.quota);
        let (members, source) = (tenant.members.clone(), set.map(|set| set.source));
        let mut budgets = vec![Budget { members, quota: tenant.quota, source }];
        for subtenant in &process.subtenants {
            let inside = tenant.subtenants.iter().filter(|(key, _)| *key == subtenant.key);
            budgets.extend(subtenant.limits.quota(self.usable).map(|set| Budget {
                members: inside.map(|(_, member)| *member).collect(),
                quota: set.value,
                source: Some(set.source),
            }));
        }
        budgets.sort_by_key(|budget| budget.quota);
        // What swappable tenants hold need not be on the card, so `swap::Card` counts them instead.
        let is_ungranted = |it: &Tenant| !it.has_granted_memory() && !it.limits.is_swappable();
        if let Some(quota) = self.ungranted_memory.filter(|_| is_ungranted(tenant)) {
            let ungranted = self.tenants.iter().filter(|tenant| is_ungranted(tenant));
            let members = ungranted.flat_map(|tenant| &tenant.members).copied().collect();
            budgets.push(Budget { members, quota, source: None });
        }
        budgets
    }
}

impl Tenant {
    /// This tenant with the values in force for `process`, whose first budget is `seen`.
    #[must_use]
    pub fn as_seen_by(&self, process: &Declaration, seen: &Budget) -> Self {
        // A subtenant is enforced exactly when its tenant is.
        let nested = process.subtenants.iter().map(|it| Limits { mode: None, ..it.limits });
        let limits = nested.fold(self.limits, Limits::reduced_by);
        let limits = if process.is_under_mps { limits.unmetered() } else { limits };
        let ceilings = limits.share().into_iter().chain(limits.limit());
        let entitled = ceilings.fold(self.entitled, Ord::min);
        Self { limits, quota: seen.quota, entitled, ..self.clone() }
    }
}
