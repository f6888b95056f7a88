//! Keeping a user from undoing an administrator's cut to their grant.
//!
//! What the administrator left becomes the grant's *ceiling*. Its user may still go lower, and back
//! up to the ceiling. They may not remove the grant: its processes would fall back to the amounts
//! that they started with, and the name would be free to grant again.

use super::{Caller, Registry, Result};
use gpufrac_api::Code;
use gpufrac_policy::{Bytes, Compute, Limits};
use gpufrac_store::{GpuGrant, GrantRecord};

impl Registry {
    /// The ceiling of `old` once `caller` has given it `gpus`. Fails if they may not.
    pub(super) fn ceiling_after(
        &self,
        caller: Caller,
        old: &GrantRecord,
        gpus: &[GpuGrant],
    ) -> Result<Option<Vec<GpuGrant>>> {
        if !self.config.is_admin(caller.uid) {
            let excess = old.ceiling.as_ref().and_then(|ceiling| self.excess(gpus, ceiling));
            return excess.map_or(Ok(old.ceiling.clone()), |what| self.forbid(old, &what));
        }
        let is_a_users = old.creator_uid.is_some_and(|uid| !self.config.is_admin(uid));
        let is_cut = is_a_users && self.excess(&old.gpus, gpus).is_some();
        let is_moved = old.ceiling.is_some() && old.gpus != gpus;
        Ok(if is_cut || is_moved { Some(gpus.into()) } else { old.ceiling.clone() })
    }

    pub(super) fn check_may_remove(&self, caller: Caller, old: &GrantRecord) -> Result<()> {
        match old.ceiling {
            Some(_) if !self.config.is_admin(caller.uid) => self.forbid(old, "remove it"),
            _ => Ok(()),
        }
    }

    fn forbid<T>(&self, record: &GrantRecord, action: &str) -> Result<T> {
        Err(Code::Forbidden.because(format!(
            "an administrator has limited the grant of tenant {}, so only {} can {action}",
            record.name.0,
            self.config.describe_admins()
        )))
    }

    /// What it would take to get from `ceiling` to `grants`, unless they are within it.
    fn excess(&self, grants: &[GpuGrant], ceiling: &[GpuGrant]) -> Option<String> {
        grants.iter().find_map(|grant| {
            let Some(max) = ceiling.iter().find(|max| max.gpu == grant.gpu) else {
                return Some("give it another GPU".into());
            };
            let usable = self.card(grant.gpu.0).map(|card| self.usable(card)).unwrap_or_default();
            raised(&grant.limits(), &max.limits(), usable).map(|what| format!("raise its {what}"))
        })
    }
}

/// A tenant with no quota or share gets what others leave, which may be more or less than any
/// amount. So adding one counts as raising it, and so does dropping one.
fn raised(limits: &Limits, max: &Limits, usable: Bytes) -> Option<&'static str> {
    let has_more_memory = match [limits, max].map(|it| it.quota(usable)) {
        [Some(quota), Some(max)] => quota.value > max.value,
        [quota, max] => quota != max,
    };
    let has_more_compute = match [limits, max].map(|it| it.compute.map(|set| set.value)) {
        [Some(Compute::Share(share)), Some(Compute::Share(max))] => share > max,
        [compute, max] => compute != max,
    };
    let has_higher_limit =
        max.limit().is_some_and(|max| limits.limit().is_none_or(|limit| limit > max));
    let values = [
        (has_more_memory, "memory"),
        (max.is_swappable() && !limits.is_swappable(), "memory from swappable to fixed"),
        (has_more_compute, "share"),
        (has_higher_limit, "compute limit"),
        (limits.priority() > max.priority(), "priority"),
        (limits.mode() > max.mode(), "limits with mode observe"),
    ];
    values.into_iter().find_map(|(is_raised, what)| is_raised.then_some(what))
}
