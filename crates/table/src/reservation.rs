//! Taking memory from a quota that several processes share, without a lock between them.
//!
//! A process announces its claim, then reads its siblings'. With sequentially consistent accesses,
//! of two claims made at once at least one sees the other. If they don't both fit, the higher slot
//! withdraws and tries again, so exactly one wins.
//!
//! A process that is stopped with its claim announced may already have won, so the claim counts
//! until it goes on or dies. Only a claim that seems to fit is announced, so its siblings lose no
//! more than if it had been stopped a moment later.

use crate::clock::{now_ns, pause};
use crate::fit::{Fit, OverQuota};
use crate::member::{Member, State};
use gpufrac_policy::Bytes;
use std::sync::atomic::Ordering::{Release, SeqCst};

/// How long a claim waits for a rival to make up its mind. Only a stopped one takes this long.
const COLLISION_TIMEOUT_NS: u64 = 200_000_000;

impl State {
    pub(crate) fn others_claims(&self) -> Bytes {
        self.snapshot.others().map(|slot| slot.held_and_claimed().1).sum()
    }

    /// A dead user's grant is set aside too, until their slots are reclaimed.
    #[cold]
    fn reclaim_rivals(&self) {
        let snapshot = &self.snapshot;
        let users = snapshot.roster().tenants.iter().filter(|tenant| tenant.user.is_some());
        let rivals = snapshot.budgets.iter().flat_map(|budget| &budget.members);
        snapshot.live.reclaim(users.flat_map(|user| &user.members).chain(rivals).copied());
    }

    /// A claim that has been waited for in vain is not waited for again.
    #[cold]
    fn has_timed_out(&mut self, since: u64) -> bool {
        let claims = Some(self.others_claims());
        if now_ns().saturating_sub(since) > COLLISION_TIMEOUT_NS {
            self.stalled_claims = claims;
        }
        self.stalled_claims == claims
    }

    fn set_held(&mut self, held: Bytes) {
        let was_present = std::mem::replace(&mut self.held, held).0 > 0;
        self.snapshot.own_slot().held_bytes.store(held.0, Release);
        if was_present != (held.0 > 0) && self.snapshot.tenant().user.is_some() {
            self.snapshot.live.announce_change();
        }
    }
}

impl Member {
    /// Adds `bytes` to what this process holds, if the tenant's quota has room for them.
    pub fn reserve(&self, bytes: Bytes) -> Result<(), OverQuota> {
        let mut state = self.lock();
        let goal = &state.snapshot.own_slot().goal_bytes;
        let (mut is_announced, mut first_failure) = (false, None);
        let result = loop {
            // After an announcement too, so that a sibling that has only just joined sees us or
            // is seen.
            self.refresh(&mut state);
            let (refusal, may_yet_fit, must_withdraw) = match self.judge(&state, bytes) {
                Fit::Yes if is_announced => {
                    let held = state.held.saturating_add(bytes);
                    state.set_held(held);
                    break Ok(());
                }
                Fit::Yes => {
                    goal.store(state.held.saturating_add(bytes).0, SeqCst);
                    is_announced = true;
                    continue;
                }
                Fit::Collides { must_withdraw, otherwise } => (otherwise, true, must_withdraw),
                Fit::Over(refusal) => (refusal, false, true),
            };
            if must_withdraw && std::mem::take(&mut is_announced) {
                goal.store(0, SeqCst);
            }
            if first_failure.is_none() {
                first_failure = Some(now_ns());
                state.reclaim_rivals();
                if !state.snapshot.is_current() {
                    continue;
                }
            }
            if !may_yet_fit || first_failure.is_some_and(|since| state.has_timed_out(since)) {
                break Err(refusal);
            }
            pause();
        };
        // A sibling that sees this sees the new `held` too, which is all that it needs.
        goal.store(0, Release);
        if result.is_ok() {
            self.note_peak(&mut state);
        }
        result
    }

    /// Adds `bytes` whatever the quota says: for memory that the card has already lost.
    pub fn charge(&self, bytes: Bytes) {
        let mut state = self.lock();
        let held = state.held.saturating_add(bytes);
        state.set_held(held);
        self.note_peak(&mut state);
    }

    pub fn release(&self, bytes: Bytes) {
        let mut state = self.lock();
        let held = state.held.saturating_sub(bytes);
        state.set_held(held);
    }

    /// What this process holds.
    pub fn held(&self) -> Bytes {
        self.lock().held
    }

    /// What is held of the quota that it sees, and the most that it could still reserve. Dead
    /// siblings count until they are reclaimed.
    pub fn used_and_free(&self) -> (Bytes, Bytes) {
        let state = self.current();
        let free =
            state.budgets().map(|(holdings, it)| it.quota.saturating_sub(holdings.held)).min();
        let free = free.into_iter().chain(self.free_beside_siblings(&state)).min();
        (state.holdings(&state.snapshot.budgets[0].members).held, free.unwrap_or_default())
    }

    /// Whether `wanted` more would pass only quotas that were set too small for anything, in that
    /// they hold nothing but what is `paid` of it. What grants leave is never such a quota.
    pub fn is_first_past_quota(&self, paid: Bytes, wanted: Bytes) -> bool {
        self.reclaim_dead();
        let state = self.current();
        let has_room_beside = self.free_beside_siblings(&state).is_none_or(|free| free > wanted);
        has_room_beside
            && state.budgets().all(|(holdings, budget)| {
                holdings.held.saturating_add(wanted) <= budget.quota
                    || (budget.source.is_some() && holdings.held <= paid)
            })
    }
}
