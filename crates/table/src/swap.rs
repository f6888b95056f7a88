//! A member's part in swapping: saying where its memory is, and seeing where everyone else's is.
//!
//! A restore is a claim like any other. The process says that it is coming in, and only then adds
//! up the others, while a neighbour announces its allocation and only then looks for restores. So
//! of the two, at least one sees the other.

use crate::clock::{now_ms, now_ns};
use crate::error::Error;
use crate::fit::{Fit, OverQuota};
use crate::folder::Folder;
use crate::futex;
use crate::live::Live;
use crate::member::{Member, State};
use crate::refusal::RefusalCause;
use crate::roster_snapshot::RosterSnapshot;
use crate::scheduler_slot::Futex;
use crate::swap_slot::SwapRequest;
use gpufrac_policy::swap::{Card, Process, Residence, Speed, Status};
use gpufrac_policy::{Bytes, GpuUuid};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

impl RosterSnapshot {
    /// Every process, this one as `own` says. With `counts_claims`, what others are claiming counts
    /// as held.
    fn card(&self, (own_held, own): (Bytes, Status), counts_claims: bool) -> Card<'_> {
        let (layout, now) = (self.live.layout(), now_ms());
        let mut processes = Vec::new();
        for (tenant, members) in self.roster().tenants.iter().map(|it| &it.members).enumerate() {
            for &member in members {
                let slot = &layout.slots[member];
                let (held, (status, is_responsive)) = if member == self.slot {
                    (own_held, (own, true))
                } else if slot.is_in_use() {
                    let (held, claimed) = slot.held_and_claimed();
                    let claimed = if counts_claims { claimed } else { Bytes(0) };
                    (held.saturating_add(claimed), slot.swap_status(now))
                } else {
                    continue;
                };
                processes.push(Process { member, tenant, held, status, is_responsive });
            }
        }
        let unmanaged = Bytes(layout.header.unmanaged_bytes.load(SeqCst));
        Card { roster: self.roster(), processes, unmanaged, speed: self.live.swap_speed() }
    }
}

impl State {
    fn own_swap(&self) -> (Bytes, Status) {
        (self.held, self.swap.unwrap_or_default())
    }

    fn room(&self, counts_claims: bool) -> Option<Bytes> {
        self.snapshot.card(self.own_swap(), counts_claims).room_for(self.snapshot.tenant())
    }

    /// Whether `claim`, which fits its quotas as `fit` says, fits beside swappable tenants too.
    #[cold]
    pub(crate) fn judge_beside_swappable(&self, claim: Bytes, fit: Fit) -> Fit {
        if self.room(true) >= Some(claim) {
            return fit;
        }
        let room = self.room(false);
        let quota = self.held.saturating_add(room.unwrap_or_default());
        let refusal = OverQuota {
            is_card_full: true,
            ..OverQuota::new(self.held, quota, RefusalCause::Card)
        };
        if room < Some(claim) {
            return Fit::Over(refusal);
        }
        let lower: Vec<_> = (0..self.snapshot.slot).collect();
        let must_withdraw = self.holdings(&lower).pending.0 > 0
            || matches!(fit, Fit::Collides { must_withdraw: true, .. });
        Fit::Collides { must_withdraw, otherwise: refusal }
    }

    /// Rewrites its status, which shows that it isn't stopped.
    pub(crate) fn repeat_swap_status(&self) {
        match &self.swap {
            Some(status) => self.snapshot.own_slot().write_swap_status(status, now_ms()),
            None => self.snapshot.own_slot().swap_state.store(0, SeqCst),
        }
    }
}

impl Live {
    fn swap_speed(&self) -> Speed {
        let word = self.layout().header.swap_speed.load(Relaxed);
        let half = |bits: u64| (bits & u64::from(u32::MAX)).try_into().unwrap_or_default();
        Speed { out_slowness: half(word), in_slowness: half(word >> u32::BITS) }
    }

    /// Has every process that takes part in swapping look again.
    pub(crate) fn wake_swappers(&self) {
        let futex = &self.layout().header.swap_futex;
        futex.fetch_add(1, SeqCst);
        futex::wake(futex);
    }
}

impl Member {
    /// Whether it has a status, which it must keep repeating or count as stopped.
    pub fn takes_part_in_swapping(&self) -> bool {
        self.lock().swap.is_some()
    }

    /// Calls `look` with the card as it is now, and this process's number on it.
    pub fn with_card<T>(&self, look: impl FnOnce(&Card, usize) -> T) -> T {
        let state = self.current();
        let (snapshot, own) = (state.snapshot.clone(), state.own_swap());
        drop(state);
        look(&snapshot.card(own, false), snapshot.slot)
    }

    pub fn swap_status(&self) -> Status {
        self.lock().own_swap().1
    }

    /// Changes this process's status, and wakes the others if their plans may change.
    pub fn update_swap_status(&self, change: impl FnOnce(&mut Status)) {
        let mut state = self.lock();
        let (is_first, old) = (state.swap.is_none(), state.own_swap().1);
        let new = state.swap.insert(old);
        change(new);
        let is_news =
            (new.residence, new.obstacle, new.wait) != (old.residence, old.obstacle, old.wait);
        state.repeat_swap_status();
        if is_first {
            state.snapshot.live.announce_change();
        }
        if is_news {
            state.snapshot.live.wake_swappers();
        }
    }

    /// Takes the room for `residence`, which is a restore or a trial, if the card has it and no other
    /// process is moving. From then on no process in the table can take that room.
    pub fn try_move(&self, residence: Residence) -> bool {
        let before = self.swap_status().residence;
        self.update_swap_status(|status| status.residence = residence);
        let state = self.current();
        let card = state.snapshot.card(state.own_swap(), true);
        let mut others = card.processes.iter().filter(|it| it.member != state.snapshot.slot);
        let may_move =
            !others.any(Process::is_moving) && card.fits_restore(state.snapshot.tenant());
        drop(state);
        if !may_move {
            self.update_swap_status(|status| status.residence = before);
        }
        may_move
    }

    /// Take it before looking, so that a change in between isn't missed.
    pub fn swap_futex(&self) -> Futex {
        Futex::of(&self.live().layout().header.swap_futex)
    }

    pub fn wake_swappers(&self) {
        self.live().wake_swappers();
    }

    /// Records what processes outside the table hold, for every claim to leave alone.
    pub fn note_unmanaged(&self, bytes: Bytes) {
        self.live().layout().header.unmanaged_bytes.store(bytes.0, SeqCst);
    }

    pub fn note_swap_speed(&self, note: impl FnOnce(&mut Speed)) {
        let live = self.live();
        let mut speed = live.swap_speed();
        note(&mut speed);
        let word = u64::from(speed.out_slowness) | u64::from(speed.in_slowness) << u32::BITS;
        live.layout().header.swap_speed.store(word, Relaxed);
    }

    /// What [`Self::note_swap_trial`] was last given on this GPU, by anyone.
    pub fn swap_trial(&self) -> u64 {
        self.live().layout().header.swap_trial.load(SeqCst)
    }

    pub fn note_swap_trial(&self, outcome: u64) {
        self.live().layout().header.swap_trial.store(outcome, SeqCst);
    }

    /// Adds a finished swap to its tenant's account.
    pub fn count_swap(&self, way: SwapRequest, took_ns: u64) {
        let snapshot = self.roster_snapshot();
        let live = snapshot.live;
        if live.has_our_scheduler() {
            let account = live.open_account(snapshot.tenant().key, snapshot.roster(), now_ns());
            let account = &live.layout().schedule.accounts[account];
            let count =
                if way == SwapRequest::Out { &account.swap_outs } else { &account.swap_ins };
            count.fetch_add(1, Relaxed);
            account.swap_ns.fetch_add(took_ns, Relaxed);
        }
    }

    /// What a person has asked of this process.
    pub fn swap_request(&self) -> Option<SwapRequest> {
        self.lock().snapshot.own_slot().swap_request()
    }

    /// Says that `request` has been carried out, or can't be.
    pub fn finish_swap_request(&self, request: SwapRequest) {
        let slot = self.lock().snapshot.own_slot();
        if slot.swap_request() == Some(request) {
            slot.set_swap_request(None);
        }
    }
}

impl Folder {
    /// Asks the process that is `member` of `gpu` to swap, or with `None` takes that back. The process
    /// clears the request once it has swapped, or has published the obstacle that stops it.
    pub fn request_swap(
        &self,
        gpu: GpuUuid,
        member: usize,
        request: Option<SwapRequest>,
    ) -> Result<(), Error> {
        self.check()?;
        if let Some(live) = Live::open(self, gpu, true)? {
            live.slots().get(member).inspect(|slot| slot.set_swap_request(request));
            live.wake_swappers();
        }
        Ok(())
    }
}
