//! Whether a claim fits beside what the other slots hold and are claiming.

use crate::member::State;
use crate::standing::Standing;
use gpufrac_policy::{Budget, Bytes, Shortage, Source, Tenant};

/// Why a claim did not fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub used: Bytes,
    pub quota: Bytes,
    /// Where the quota was set. `None` if it is just what the card, or its grants, leave.
    pub source: Option<Source>,
    /// Set if the claim is a user's first here, and the GPU has no room for their grant.
    pub shortage: Option<Shortage>,
}

/// What a set of slots holds, and what other processes among them are claiming.
#[derive(Default)]
pub(crate) struct Tally {
    pub held: Bytes,
    pending: Bytes,
    has_lower_rival: bool,
}

pub(crate) enum Verdict {
    Fits,
    Collides { must_withdraw: bool, otherwise: Refusal },
    Over(Refusal),
}

impl State {
    pub(crate) fn tally(&self, slots: &[usize]) -> Tally {
        let Standing { live, slot: own, .. } = *self.standing;
        let mut tally = Tally { held: self.held, ..Tally::default() };
        for &index in slots.iter().filter(|&&index| index != own) {
            let slot = &live.layout().slots[index];
            if slot.is_in_use() {
                let (held, pending) = slot.held_and_claimed();
                tally.held = tally.held.saturating_add(held);
                tally.pending = tally.pending.saturating_add(pending);
                tally.has_lower_rival |= pending.0 > 0 && index < own;
            }
        }
        tally
    }

    pub(crate) fn budgets(&self) -> impl Iterator<Item = (Tally, &Budget)> {
        self.standing.budgets.iter().map(|budget| (self.tally(&budget.members), budget))
    }

    /// Whether only this process draws on its quota, which is the usual case.
    #[inline]
    fn is_alone(&self) -> bool {
        matches!(&self.standing.budgets[..], [only] if only.members.len() == 1)
    }

    #[inline]
    pub(crate) fn judge(&self, claim: Bytes) -> Verdict {
        let has_room = self.held.saturating_add(claim) <= self.standing.tenant().quota;
        if has_room && self.held.0 > 0 && self.is_alone() {
            Verdict::Fits
        } else {
            self.judge_by_slots(claim)
        }
    }

    #[inline(never)]
    fn judge_by_slots(&self, claim: Bytes) -> Verdict {
        let is_first = self.held.0 == 0 && claim.0 > 0;
        let mut verdict = if is_first { self.judge_arrival() } else { Verdict::Fits };
        if matches!(verdict, Verdict::Over(_)) {
            return verdict;
        }
        for (tally, budget) in self.budgets() {
            let needed = tally.held.saturating_add(claim);
            if needed > budget.quota {
                return Verdict::Over(Refusal::of(budget, tally.held));
            } else if needed.saturating_add(tally.pending) > budget.quota {
                let otherwise = Refusal::of(budget, tally.held);
                let must_withdraw = tally.has_lower_rival
                    || matches!(verdict, Verdict::Collides { must_withdraw: true, .. });
                verdict = Verdict::Collides { must_withdraw, otherwise };
            }
        }
        verdict
    }

    /// A user's first claim on a GPU is also a claim for their whole grant.
    #[cold]
    fn judge_arrival(&self) -> Verdict {
        let (roster, ours) = (self.standing.roster(), self.standing.tenant());
        // From the slots, since the roster can't know who is arriving.
        let tally = |tenant: &Tenant| self.tally(&tenant.members);
        if ours.user.is_none() || tally(ours).held.0 > 0 {
            return Verdict::Fits;
        }
        let refusal =
            |shortage| Refusal { shortage, ..Refusal::of(&self.standing.budgets[0], Bytes(0)) };
        let is_due = |tally: Tally| tally.held.0 > 0 || tally.pending.0 > 0;
        let with_arrivals = roster.shortage(ours, |user| is_due(tally(user)));
        match roster.shortage(ours, |user| tally(user).held.0 > 0) {
            _ if with_arrivals.is_none() => Verdict::Fits,
            None => {
                let must_withdraw = (roster.tenants.iter())
                    .any(|other| other.user.is_some() && tally(other).has_lower_rival);
                Verdict::Collides { must_withdraw, otherwise: refusal(with_arrivals) }
            }
            shortage => Verdict::Over(refusal(shortage)),
        }
    }
}

impl Refusal {
    pub(crate) fn of(budget: &Budget, used: Bytes) -> Self {
        Self { used, quota: budget.quota, source: budget.source, shortage: None }
    }
}
