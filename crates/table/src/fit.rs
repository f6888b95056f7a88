//! Whether a claim fits beside what the other slots hold and are claiming.

use crate::member::State;
use crate::refusal::RefusalCause;
use crate::roster_snapshot::RosterSnapshot;
use gpufrac_policy::{Budget, Bytes, Shortage, Tenant};

/// Why a claim did not fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OverQuota {
    pub used: Bytes,
    pub quota: Bytes,
    pub cause: RefusalCause,
    /// Set if the claim is a user's first here, and the GPU has no room for their grant.
    pub shortage: Option<Shortage>,
    /// Its quotas have room, but the card has none until a swappable tenant makes way. `used` and
    /// `quota` are then what this process holds, and the most that it could.
    pub is_card_full: bool,
}

impl OverQuota {
    pub(crate) fn new(used: Bytes, quota: Bytes, cause: RefusalCause) -> Self {
        Self { used, quota, cause, shortage: None, is_card_full: false }
    }

    /// A user whose grant doesn't fit may have nothing.
    pub(crate) fn on_arrival(shortage: Option<Shortage>) -> Self {
        Self { shortage, ..Self::new(Bytes(0), Bytes(0), RefusalCause::Grants) }
    }
}

/// What a set of slots holds, and what other processes among them are claiming.
#[derive(Default)]
pub(crate) struct Holdings {
    pub held: Bytes,
    pub pending: Bytes,
    has_lower_rival: bool,
}

impl Holdings {
    #[inline]
    pub(crate) fn add(&mut self, held: Bytes, pending: Bytes) {
        self.held = self.held.saturating_add(held);
        self.pending = self.pending.saturating_add(pending);
    }
}

pub(crate) enum Fit {
    Yes,
    Collides { must_withdraw: bool, otherwise: OverQuota },
    Over(OverQuota),
}

impl State {
    pub(crate) fn holdings(&self, slots: &[usize]) -> Holdings {
        let RosterSnapshot { live, slot: own, .. } = *self.snapshot;
        let mut holdings = Holdings { held: self.held, ..Holdings::default() };
        for &index in slots.iter().filter(|&&index| index != own) {
            let slot = &live.layout().slots[index];
            if slot.is_in_use() {
                let (held, pending) = slot.held_and_claimed();
                holdings.add(held, pending);
                holdings.has_lower_rival |= pending.0 > 0 && index < own;
            }
        }
        holdings
    }

    pub(crate) fn budgets(&self) -> impl Iterator<Item = (Holdings, &Budget)> {
        self.snapshot.budgets.iter().map(|budget| (self.holdings(&budget.members), budget))
    }

    /// Whether only this process draws on its quota, which is the usual case.
    #[inline]
    fn is_alone(&self) -> bool {
        matches!(&self.snapshot.budgets[..], [only] if only.members.len() == 1)
    }

    #[inline]
    pub(crate) fn judge(&self, claim: Bytes) -> Fit {
        let has_room = self.held.saturating_add(claim) <= self.snapshot.tenant().quota;
        if has_room && self.held.0 > 0 && self.is_alone() {
            Fit::Yes
        } else {
            self.judge_by_slots(claim)
        }
    }

    #[inline(never)]
    fn judge_by_slots(&self, claim: Bytes) -> Fit {
        let is_first = self.held.0 == 0 && claim.0 > 0;
        let mut fit = if is_first { self.judge_arrival() } else { Fit::Yes };
        if matches!(fit, Fit::Over(_)) {
            return fit;
        }
        for (holdings, budget @ &Budget { quota, .. }) in self.budgets() {
            let needed = holdings.held.saturating_add(claim);
            let refusal = || OverQuota::new(holdings.held, quota, self.cause(budget));
            if needed > quota {
                return Fit::Over(refusal());
            } else if needed.saturating_add(holdings.pending) > quota {
                let must_withdraw = holdings.has_lower_rival
                    || matches!(fit, Fit::Collides { must_withdraw: true, .. });
                fit = Fit::Collides { must_withdraw, otherwise: refusal() };
            }
        }
        fit
    }

    /// A user's first claim on a GPU is also a claim for their whole grant.
    #[cold]
    fn judge_arrival(&self) -> Fit {
        let (roster, ours) = (self.snapshot.roster(), self.snapshot.tenant());
        // From the slots, since the roster can't know who is arriving.
        let holdings = |tenant: &Tenant| self.holdings(&tenant.members);
        if ours.user.is_none() || holdings(ours).held.0 > 0 {
            return Fit::Yes;
        }
        let is_due = |holdings: Holdings| holdings.held.0 > 0 || holdings.pending.0 > 0;
        let with_arrivals = roster.shortage(ours, |user| is_due(holdings(user)));
        match roster.shortage(ours, |user| holdings(user).held.0 > 0) {
            _ if with_arrivals.is_none() => Fit::Yes,
            None => {
                let must_withdraw = (roster.tenants.iter())
                    .any(|other| other.user.is_some() && holdings(other).has_lower_rival);
                Fit::Collides { must_withdraw, otherwise: OverQuota::on_arrival(with_arrivals) }
            }
            shortage => Fit::Over(OverQuota::on_arrival(shortage)),
        }
    }

    #[cold]
    fn cause(&self, budget: &Budget) -> RefusalCause {
        let roster = self.snapshot.roster();
        let whole = &roster.tenants[self.snapshot.tenant_index];
        match budget.source {
            Some(source) if budget.quota == whole.quota && budget.members == whole.members => {
                RefusalCause::Quota(source)
            }
            Some(_) => RefusalCause::Subtenant,
            None if roster.ungranted_memory.is_some() => RefusalCause::Grants,
            None => RefusalCause::Card,
        }
    }
}
