//! Keeping a user from undoing an administrator's cut to their grant.
//!
//! What the administrator left becomes the grant's *ceiling*. Its user may still go lower, and back
//! up to the ceiling. They may not remove the grant: its processes would fall back to the amounts
//! that they started with, and the name would be free to grant again.

use super::{Caller, Ledger, Result};
use gpufrac_api::Code;
use gpufrac_policy::{Bytes, Compute, Limits};
use gpufrac_store::{Record, Slice};

impl Ledger {
    /// The ceiling of `old` once `caller` has given it `gpus`. Fails if they may not.
    pub(super) fn ceiling_after(
        &self,
        caller: Caller,
        old: &Record,
        gpus: &[Slice],
    ) -> Result<Option<Vec<Slice>>> {
        if !self.config.is_admin(caller.uid) {
            let excess = old.ceiling.as_ref().and_then(|ceiling| self.excess(gpus, ceiling));
            return excess.map_or(Ok(old.ceiling.clone()), |what| self.forbid(old, &what));
        }
        let is_a_users = old.creator_uid.is_some_and(|uid| !self.config.is_admin(uid));
        let is_cut = is_a_users && self.excess(&old.gpus, gpus).is_some();
        let is_moved = old.ceiling.is_some() && old.gpus != gpus;
        Ok(if is_cut || is_moved { Some(gpus.into()) } else { old.ceiling.clone() })
    }

    pub(super) fn check_may_remove(&self, caller: Caller, old: &Record) -> Result<()> {
        match old.ceiling {
            Some(_) if !self.config.is_admin(caller.uid) => self.forbid(old, "remove it"),
            _ => Ok(()),
        }
    }

    fn forbid<T>(&self, record: &Record, action: &str) -> Result<T> {
        Err(Code::Forbidden.because(format!(
            "an administrator has limited the grant of tenant {}, so only {} can {action}",
            record.name.0,
            self.config.describe_admins()
        )))
    }

    /// What it would take to get from `ceiling` to `slices`, unless they are within it.
    fn excess(&self, slices: &[Slice], ceiling: &[Slice]) -> Option<String> {
        slices.iter().find_map(|slice| {
            let Some(most) = ceiling.iter().find(|most| most.gpu == slice.gpu) else {
                return Some("give it another GPU".into());
            };
            let usable = self.card(slice.gpu.0).map(|card| self.usable(card)).unwrap_or_default();
            raised(&slice.limits(), &most.limits(), usable).map(|what| format!("raise its {what}"))
        })
    }
}

/// A tenant with no quota or share gets what others leave, which may be more or less than any
/// amount. So adding one counts as raising it, and so does dropping one.
fn raised(limits: &Limits, most: &Limits, usable: Bytes) -> Option<&'static str> {
    let has_more_memory = match [limits, most].map(|it| it.quota(usable)) {
        [Some(quota), Some(most)] => quota.value > most.value,
        [quota, most] => quota != most,
    };
    let has_more_compute = match [limits, most].map(|it| it.compute.map(|set| set.value)) {
        [Some(Compute::Share(share)), Some(Compute::Share(most))] => share > most,
        [compute, most] => compute != most,
    };
    let has_higher_limit =
        most.limit().is_some_and(|most| limits.limit().is_none_or(|limit| limit > most));
    let values = [
        (has_more_memory, "memory"),
        (has_more_compute, "share"),
        (has_higher_limit, "compute limit"),
        (limits.priority() > most.priority(), "priority"),
        (limits.mode() > most.mode(), "limits with mode observe"),
    ];
    values.into_iter().find_map(|(is_raised, what)| is_raised.then_some(what))
}
