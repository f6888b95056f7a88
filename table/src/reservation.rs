//! Taking memory from a quota that several processes share, without a lock between them.
//!
//! A process announces its claim, then reads its siblings'. With sequentially consistent accesses,
//! of two claims made at once at least one sees the other. If they don't both fit, the higher slot
//! withdraws and tries again, so exactly one wins.

use crate::layout::Slot;
use crate::member::{Member, Standing, State};
use crate::now_ns;
use gpufrac_policy::{Bytes, Shortage, Source, Tenant};
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::time::{Duration, Instant};

/// How long a claim waits for a rival to make up its mind. Only a stopped one takes this long.
const COLLISION_PATIENCE: Duration = Duration::from_millis(200);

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

enum Verdict {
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
                // The owner raises `held` before it clears `pending`, so this order misses nothing.
                let pending = Bytes(slot.pending_bytes.load(SeqCst));
                tally.held = tally.held.saturating_add(Bytes(slot.held_bytes.load(SeqCst)));
                tally.pending = tally.pending.saturating_add(pending);
                tally.has_lower_rival |= pending.0 > 0 && index < own;
            }
        }
        tally
    }

    /// The tenant's quota, then the pool that tenants without a grant share, if that applies.
    fn budgets(&self) -> impl Iterator<Item = (Tally, Bytes)> {
        let (standing, tenant) = (&self.standing, self.standing.tenant());

        let pool =
            standing.roster().ungranted_memory.filter(|_| !standing.ungranted_slots.is_empty());
        [(self.tally(&tenant.members), tenant.quota)]
            .into_iter()
            .chain(pool.map(|pool| (self.tally(&standing.ungranted_slots), pool)))
    }

    fn judge(&self, claim: Bytes) -> Verdict {
        let is_first = self.held.0 == 0 && claim.0 > 0;
        let mut verdict = if is_first { self.judge_arrival() } else { Verdict::Fits };
        if matches!(verdict, Verdict::Over(_)) {
            return verdict;
        }
        for (tally, quota) in self.budgets() {
            let needed = tally.held.saturating_add(claim);

            if needed > quota {
                return Verdict::Over(self.refusal(tally.held, quota));
            } else if needed.saturating_add(tally.pending) > quota {
                let otherwise = self.refusal(tally.held, quota);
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
        let refusal = |shortage| Refusal { shortage, ..self.refusal(Bytes(0), ours.quota) };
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

    #[cold]
    fn refusal(&self, used: Bytes, quota: Bytes) -> Refusal {
        let set = self.standing.tenant().limits.quota(self.standing.roster().usable);
        let source = set.filter(|set| set.value == quota).map(|set| set.source);
        Refusal { used, quota, source, shortage: None }
    }

    fn set_held(&mut self, held: Bytes) {
        let was_present = std::mem::replace(&mut self.held, held).0 > 0;
        self.standing.own_slot().held_bytes.store(held.0, Release);
        if was_present != (held.0 > 0) && self.standing.tenant().user.is_some() {
            self.standing.live.announce_change();
        }
    }
}

impl Member {
    /// Adds `bytes` to what this process holds, if the tenant's quota has room for them.
    pub fn reserve(&self, bytes: Bytes) -> Result<(), Refusal> {
        let mut state = self.lock();
        let pending = &state.standing.own_slot().pending_bytes;
        let mut first_failure = None;
        let result = loop {
            pending.store(bytes.0, SeqCst);
            // After the store, so that a sibling that has only just joined sees us or is seen.
            self.refresh(&mut state);
            let verdict = state.judge(bytes);
            if !matches!(verdict, Verdict::Fits) && first_failure.is_none() {
                first_failure = Some(Instant::now());
                let standing = &state.standing;
                // A dead user's grant is set aside until their slots are reclaimed.
                let users = standing.roster().tenants.iter().filter(|it| it.user.is_some());
                let rivals = users.chain([standing.tenant()]).flat_map(|it| &it.members);
                if standing.live.reclaim(rivals.chain(&standing.ungranted_slots).copied()) {
                    continue;
                }
            }
            match verdict {
                Verdict::Fits => {
                    let held = state.held.saturating_add(bytes);
                    state.set_held(held);
                    break Ok(());
                }
                Verdict::Over(refusal) => break Err(refusal),
                Verdict::Collides { must_withdraw, otherwise } => {
                    if first_failure.is_some_and(|since| since.elapsed() > COLLISION_PATIENCE) {
                        break Err(otherwise);
                    }
                    if must_withdraw {
                        pending.store(0, SeqCst);
                    }
                    std::thread::sleep(Duration::from_micros(20));
                }
            }
        };
        // A sibling that sees this sees the new `held` too, which is all that it needs.
        pending.store(0, Release);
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

    /// What the whole tenant holds, and the most that it could still reserve. Dead siblings count
    /// until they are reclaimed.
    pub fn used_and_free(&self) -> (Bytes, Bytes) {
        let state = self.current();
        let free = state.budgets().map(|(tally, quota)| quota.saturating_sub(tally.held)).min();
        (state.tally(&state.standing.tenant().members).held, free.unwrap_or_default())
    }

    /// Counts an allocation that was refused, or that would have been in `observe` mode.
    pub fn count_refusal(&self) {
        let standing = self.standing();
        standing.own_slot().refusals.fetch_add(1, Relaxed);
        // A job that is refused often dies at once, so its account keeps the count too.
        let live = standing.live;
        if live.has_our_scheduler() {
            let account = live.open_account(standing.tenant().key, standing.roster(), now_ns());
            live.layout().schedule.accounts[account].refusals.fetch_add(1, Relaxed);
        }
    }

    /// What every process in the table holds, whatever its tenant.
    pub fn held_by_all(&self) -> Bytes {
        let slots = self.lock().standing.live.slots().iter().filter(|slot| slot.is_in_use());
        slots.map(|slot| Bytes(slot.held_bytes.load(SeqCst))).sum()
    }

    /// The PID of every process in the table, or `None` for one in another PID namespace.
    pub fn pids(&self) -> Vec<Option<u32>> {
        let standing = self.standing();
        let namespace = standing.own_slot().pid_namespace.load(Relaxed);
        let slots = standing.live.slots().iter().filter(|slot| slot.is_in_use());
        let pid = |slot: &Slot| {
            let pid = slot.pid.load(Relaxed).try_into().ok();
            pid.filter(|_| slot.pid_namespace.load(Relaxed) == namespace)
        };
        slots.map(pid).collect()
    }
}
