//! Taking memory from a quota that several processes share, without a lock between them.
//!
//! A process announces its claim, then reads its siblings'. With sequentially consistent accesses,
//! of two claims made at once at least one sees the other. If they don't both fit, the higher slot
//! withdraws and tries again, so exactly one wins.

use crate::layout::Slot;
use crate::member::{Member, Standing, State};
use gpufrac_policy::{Bytes, Source};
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
        let mut verdict = Verdict::Fits;
        for (tally, quota) in self.budgets() {
            let needed = tally.held.saturating_add(claim);

            if needed > quota {
                return Verdict::Over(self.refusal(tally.held, quota));
            } else if needed.saturating_add(tally.pending) > quota {
                let otherwise = self.refusal(tally.held, quota);
                verdict = Verdict::Collides { must_withdraw: tally.has_lower_rival, otherwise };
            }
        }
        verdict
    }

    #[cold]
    fn refusal(&self, used: Bytes, quota: Bytes) -> Refusal {
        let set = self.standing.tenant().limits.quota(self.standing.roster().usable);
        Refusal { used, quota, source: set.filter(|set| set.value == quota).map(|set| set.source) }
    }

    fn set_held(&mut self, held: Bytes) {
        let was_present = std::mem::replace(&mut self.held, held).0 > 0;
        self.standing.own_slot().held_bytes.store(held.0, Release);
        if was_present != (held.0 > 0) {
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
                let rivals = standing.tenant().members.iter().chain(&standing.ungranted_slots);
                if standing.live.reclaim(rivals.copied()) {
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
        self.lock().standing.own_slot().refusals.fetch_add(1, Relaxed);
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
