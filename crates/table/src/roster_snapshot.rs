//! What a member makes of the slots and the grants.

use crate::layout::Slot;
use crate::live::Live;
use crate::slot::OwnProcess;
use gpufrac_policy::{Budget, Bytes, Declaration, Grants, Roster, Tenant};

/// The roster as one member sees it, until somebody joins or leaves or the grants change.
pub struct RosterSnapshot {
    /// Never unmapped, so that a thread still reading a deleted table is safe.
    pub(crate) live: &'static Live,
    pub(crate) slot: usize,
    epoch: u64,
    roster: Roster,
    /// Its tenant's place in the roster.
    pub(crate) tenant_index: usize,
    tenant: Tenant,
    /// Never empty. The first is the size of the GPU that it sees.
    pub(crate) budgets: Vec<Budget>,
    /// Some process may be swapped out, so what is held need not be on the card.
    has_swapping: bool,
}

impl RosterSnapshot {
    pub(crate) fn new(
        live: &'static Live,
        slot: usize,
        member: &OwnProcess,
        held: Bytes,
        grants: &Grants,
        epoch: u64,
    ) -> Self {
        // Our own slot may have been overwritten, so we speak for ourselves.
        let ours = Declaration { is_present: held.0 > 0, ..member.declaration.clone() };
        let others = live.declarations();
        let others =
            others.iter().filter(|(index, _)| *index != slot).map(|(index, other)| (*index, other));
        let mut processes: Vec<_> = others.collect();
        processes.insert(processes.partition_point(|(index, _)| *index < slot), (slot, &ours));
        let mut roster = Roster::new(member.gpu, member.card, grants, processes);
        let is_ours = |tenant: &Tenant| tenant.members.contains(&slot);
        let tenant_index = roster.tenants.iter().position(is_ours).unwrap_or_default();
        if grants.leave_out(&ours, member.gpu) {
            roster.tenants[tenant_index].quota = Bytes(0);
        }
        let whole = &roster.tenants[tenant_index];
        let budgets = roster.budgets(whole, &ours);
        let tenant = whole.as_seen_by(&ours, &budgets[0]);
        let has_swapping = roster.tenants.iter().any(|tenant| {
            let has_status = |&member: &usize| live.layout().slots[member].has_swap_status();
            let is_swappable = tenant.limits.is_swappable() && !tenant.members.is_empty();
            is_swappable || tenant.members.iter().any(has_status)
        });
        Self { live, slot, epoch, roster, tenant_index, tenant, budgets, has_swapping }
    }

    pub fn roster(&self) -> &Roster {
        &self.roster
    }

    /// The tenant that this process belongs to, with the values in force for this process.
    pub fn tenant(&self) -> &Tenant {
        &self.tenant
    }

    /// One load. When false, [`Member::roster_snapshot`] has a newer one.
    pub fn is_current(&self) -> bool {
        self.live.epoch() == self.epoch
    }

    #[inline]
    pub fn has_swapping(&self) -> bool {
        self.has_swapping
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
