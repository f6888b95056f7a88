//! What a member makes of the slots and the grants.

use crate::layout::Slot;
use crate::live::Live;
use crate::slot::Occupant;
use gpufrac_policy::{Bytes, Declaration, Grants, Roster, Tenant};

/// The roster as one member sees it, until somebody joins or leaves or the grants change.
pub struct Standing {
    /// Never unmapped, so that a thread still reading a deleted table is safe.
    pub(crate) live: &'static Live,
    pub(crate) slot: usize,
    epoch: u64,
    roster: Roster,
    tenant: usize,
    /// The slots that share [`Roster::ungranted_memory`], if this member is among them.
    pub(crate) ungranted_slots: Vec<usize>,
}

impl Standing {
    pub(crate) fn new(
        live: &'static Live,
        slot: usize,
        member: &Occupant,
        held: Bytes,
        grants: &Grants,
        epoch: u64,
    ) -> Self {
        // Our own slot may have been overwritten, so we speak for ourselves.
        let ours = Declaration { is_present: held.0 > 0, ..member.declaration.clone() };
        let others = live.declarations();
        let others =
            others.iter().filter(|(index, _)| *index != slot).map(|(index, other)| (*index, other));
        let mut processes: Vec<_> = others.chain([(slot, &ours)]).collect();
        processes.sort_by_key(|(index, _)| *index);
        let mut roster = Roster::new(member.gpu, member.card, grants, processes);
        let is_ours = |tenant: &Tenant| tenant.members.contains(&slot);
        let tenant = roster.tenants.iter().position(is_ours).unwrap_or_default();
        if grants.leave_out(&ours, member.gpu) {
            roster.tenants[tenant].quota = Bytes(0);
        }
        if ours.is_under_mps {
            roster.tenants[tenant].limits = roster.tenants[tenant].limits.unmetered();
        }
        let mut ungranted_slots = Vec::new();
        if roster.ungranted_memory.is_some() && !roster.tenants[tenant].has_granted_memory() {
            let ungranted = roster.tenants.iter().filter(|tenant| !tenant.has_granted_memory());
            ungranted_slots.extend(ungranted.flat_map(|tenant| &tenant.members));
        }
        Self { live, slot, epoch, roster, tenant, ungranted_slots }
    }

    pub fn roster(&self) -> &Roster {
        &self.roster
    }

    /// The tenant that this process belongs to.
    pub fn tenant(&self) -> &Tenant {
        &self.roster.tenants[self.tenant]
    }

    /// One load. When false, [`Member::standing`] has a newer one.
    pub fn is_current(&self) -> bool {
        self.live.epoch() == self.epoch
    }

    /// The slots of everyone else in the roster.
    pub(crate) fn others(&self) -> impl Iterator<Item = &Slot> {
        let members = self.roster.tenants.iter().flat_map(|tenant| &tenant.members);
        members.filter(|&&index| index != self.slot).map(|&index| &self.live.layout().slots[index])
    }

    pub(crate) fn own_slot(&self) -> &'static Slot {
        &self.live.layout().slots[self.slot]
    }
}
