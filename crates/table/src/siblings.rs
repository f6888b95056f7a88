//! Keeping grants whole on MIG compute instances that share one GPU instance's memory.
//!
//! Each such device has a live file of its own. A claim that its own grant doesn't cover is checked
//! against all of them, both before and after it is announced, as it is against the slots of one
//! file. Of two claims that collide, the one with the higher UUID and slot withdraws.
//!
//! The siblings' files are only read, and are opened for each look. So it doesn't matter when they
//! are made or deleted, or that a container can't write them.

use crate::fit::{Fit, Holdings, OverQuota};
use crate::folder::Folder;
use crate::live::Live;
use crate::member::{Member, State};
use crate::refusal::RefusalCause;
use gpufrac_policy::{Bytes, GpuUuid, Grants, Roster, Shortage, TenantName};
use std::collections::BTreeMap;

/// What the tenants of some devices take of their one memory.
struct SiblingUsage<'a> {
    grants: &'a Grants,
    usable: Bytes,
    /// The process that is asking, whose slot is left out, and its tenant.
    claimant: Option<((GpuUuid, usize), &'a TenantName)>,
    /// Set aside by users' own grants.
    users: Holdings,
    /// Held by tenants with no memory grant.
    ungranted: Holdings,
    has_lower_rival: bool,
}

impl<'a> SiblingUsage<'a> {
    fn new(grants: &'a Grants, usable: Bytes) -> Self {
        let (users, ungranted) = Default::default();
        Self { grants, usable, claimant: None, users, ungranted, has_lower_rival: false }
    }

    /// A damaged file has no processes, since none can join it.
    fn count_siblings(&mut self, folder: &Folder, gpu: GpuUuid) {
        for sibling in self.grants.siblings_of(gpu) {
            if let Ok(Some(live)) = Live::open(folder, sibling, false) {
                self.count(sibling, &live);
            }
        }
    }

    fn count(&mut self, gpu: GpuUuid, live: &Live) {
        let (here, liveness_test) = (self.grants.on(gpu), live.mapping.liveness_test());
        let mut users = BTreeMap::new();
        for (slot, process) in live.declarations() {
            let (held, claimed) = live.layout().slots[slot].held_and_claimed();
            let is_idle = held.0 == 0 && claimed.0 == 0;
            let is_claimant = self.claimant.is_some_and(|(place, _)| place == (gpu, slot));
            let is_dead = || liveness_test.as_ref().is_some_and(|is_alive| !is_alive(slot));
            if is_idle || is_claimant || is_dead() {
                continue;
            }
            let grant = here.holding(&process);
            match grant.and_then(|it| Some((it, it.limits.fixed_quota(self.usable)?))) {
                Some((grant, _)) if grant.user().is_none() => continue,
                Some((grant, quota)) => {
                    users.entry(&grant.name).or_insert((quota, false)).1 |= held.0 > 0;
                }
                None => self.ungranted.add(held, claimed),
            }
            let is_lower = self.claimant.is_some_and(|(place, _)| (gpu, slot) < place);
            self.has_lower_rival |= claimed.0 > 0 && is_lower;
        }
        users.retain(|name, _| self.claimant.is_none_or(|((on, _), own)| (on, own) != (gpu, name)));
        for (quota, is_present) in users.into_values() {
            let (held, pending) = if is_present { (quota, Bytes(0)) } else { (Bytes(0), quota) };
            self.users.add(held, pending);
        }
    }
}

impl Member {
    /// Whether `claim` fits this GPU's budgets, the memory that it shares with siblings, and the
    /// room that swappable tenants leave.
    #[inline]
    pub(crate) fn judge(&self, state: &State, claim: Bytes) -> Fit {
        if state.grants.siblings.is_empty() && !state.snapshot.has_swapping() {
            state.judge(claim)
        } else {
            self.judge_with_neighbours(state, claim)
        }
    }

    #[inline(never)]
    fn judge_with_neighbours(&self, state: &State, claim: Bytes) -> Fit {
        let fit = match state.judge(claim) {
            fit @ Fit::Over(_) => return fit,
            fit if state.grants.siblings.is_empty() => fit,
            fit => self.judge_with_siblings(state, claim, fit),
        };
        match fit {
            Fit::Over(_) => fit,
            _ if state.snapshot.has_swapping() => state.judge_beside_swappable(claim, fit),
            _ => fit,
        }
    }

    #[cold]
    fn judge_with_siblings(&self, state: &State, claim: Bytes, alone: Fit) -> Fit {
        let tenant = state.snapshot.tenant();
        let is_arriving =
            tenant.user.is_some() && claim.0 > 0 && state.holdings(&tenant.members).held.0 == 0;
        if tenant.has_granted_memory() && !is_arriving {
            return alone;
        }
        let Some((usage, room)) = self.usage(state) else { return alone };
        let (users, ungranted) = (&usage.users, &usage.ungranted);
        let quota = tenant.grant.and_then(|grant| grant.fixed_quota(usage.usable));
        let (wanted, pending, refusal) = match quota.map(|it| it.min(usage.usable)) {
            // A user's first claim is for their whole grant, and comes before ungranted use.
            Some(wanted) => {
                let shortage = Some(Shortage::Memory { wanted, left: room });
                (wanted, users.pending, OverQuota::on_arrival(shortage))
            }
            None => {
                let used = ungranted.held.saturating_add(state.held);
                let pending = users.pending.saturating_add(ungranted.pending);
                let refusal = OverQuota::new(used, room, RefusalCause::Grants);
                (used.saturating_add(claim), pending, refusal)
            }
        };
        if wanted > room {
            Fit::Over(refusal)
        } else if wanted.saturating_add(pending) > room {
            let must_withdraw =
                usage.has_lower_rival || matches!(alone, Fit::Collides { must_withdraw: true, .. });
            Fit::Collides { must_withdraw, otherwise: refusal }
        } else {
            alone
        }
    }

    /// The most that this process could still take. `None` if no sibling has a bearing on that.
    pub(crate) fn free_beside_siblings(&self, state: &State) -> Option<Bytes> {
        if state.snapshot.tenant().has_granted_memory() {
            return None;
        }
        let (usage, room) = self.usage(state)?;
        Some(room.saturating_sub(usage.ungranted.held.saturating_add(state.held)))
    }

    /// Of everyone else on this GPU and its siblings, with what their grants leave.
    fn usage<'a>(&self, state: &'a State) -> Option<(SiblingUsage<'a>, Bytes)> {
        let (gpu, snapshot, grants) = (self.process.gpu, &state.snapshot, &state.grants);
        grants.siblings_of(gpu).next()?;
        let usable = snapshot.roster().usable;
        let claimant = Some(((gpu, snapshot.slot), &snapshot.tenant().name));
        let mut usage = SiblingUsage { claimant, ..SiblingUsage::new(grants, usable) };
        usage.count(gpu, snapshot.live);
        usage.count_siblings(&self.folder, gpu);
        let here = grants.on(gpu).named_memory(usable).saturating_add(usage.users.held);
        Some((usage, grants.left_by_siblings(gpu, usable).saturating_sub(here)))
    }
}

impl Folder {
    /// [`Roster::ungranted_memory`], less what the processes on `gpu`'s siblings take.
    pub(crate) fn ungranted_beside_siblings(
        &self,
        gpu: GpuUuid,
        roster: &Roster,
        grants: &Grants,
    ) -> Option<Bytes> {
        let mut usage = SiblingUsage::new(grants, roster.usable);
        usage.count_siblings(self, gpu);
        match usage.users.held.saturating_add(usage.ungranted.held) {
            Bytes(0) => roster.ungranted_memory,
            taken => Some(roster.ungranted_memory.unwrap_or(roster.usable).saturating_sub(taken)),
        }
    }
}
