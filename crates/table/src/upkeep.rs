//! What each member does now and then, so that the table comes right whatever befell it: deletion,
//! truncation, stray writes, or a process that died half-way through a change.

use crate::error::Error;
use crate::futex;
use crate::layout::Header;
use crate::live::Live;
use crate::member::{Member, State};
use std::sync::atomic::Ordering::SeqCst;

/// How many living members one upkeep's scan for the dead passes. Each takes a system call.
const SCAN_LENGTH: usize = 16;

impl Member {
    /// Rejoins a table that was deleted, repairs this process's part of it, notices grants that came
    /// unannounced, and looks for the dead.
    pub fn upkeep(&self) -> Result<(), Error> {
        let mut state = self.lock();
        let (live, slot) = (state.snapshot.live, state.snapshot.slot);
        let repaired = live.mapping.repair();
        // Even in a deleted table: until they have moved, the others still read it.
        let was_wrong = live.repair_header(&self.process, slot)
            | state.snapshot.own_slot().repair(&self.process, state.held);
        state.repeat_swap_status();
        // A roster that is out of date will be made again anyway, with the grants.
        let is_unannounced = (state.has_missed_a_departure() || self.has_unread_grants(&state))
            && state.snapshot.is_current();
        if state.has_lost_account() || was_wrong || is_unannounced {
            live.announce_change();
        }
        let is_deleted = !live.mapping.is_current();
        if was_wrong || is_deleted {
            live.layout().header.wake_sleepers();
        }
        if is_deleted {
            let fresh = Live::open_or_create(&self.folder, self.process.gpu)?;
            // An export's link may have come back meanwhile, to the file that we have a slot in.
            if live.mapping.is_current() {
                return repaired;
            }
            let fresh_slot = fresh.claim(&self.process, state.held)?;
            self.rebuild(&mut state, Box::leak(fresh.into()), fresh_slot);
            state.account = None;
            if state.swap.is_some() {
                state.repeat_swap_status();
                state.snapshot.live.announce_change();
            }
            live.announce_change();
            return Ok(());
        }
        state.stalled_claims = state.stalled_claims.filter(|&old| old == state.others_claims());
        let scan_cursor = state.scan_cursor;
        drop(state);
        // If each checks the next, every death is found at once. The scan is for those who come
        // after a process that is stopped or asleep.
        live.pass_living(slot, slot, 1);
        let scan_cursor = live.pass_living(scan_cursor, slot, SCAN_LENGTH);
        self.lock().scan_cursor = scan_cursor;
        repaired
    }
}

impl State {
    /// An announcement then has the scheduler's slot made anew.
    fn has_lost_account(&mut self) -> bool {
        let (live, slot) = (self.snapshot.live, self.snapshot.slot);
        let published = &live.layout().schedule.slots[slot].account;
        let lost = self.account.take_if(|&mut (account, key)| {
            live.find_account(key) != Some(account) || published.load(SeqCst) != account as u64
        });
        lost.is_some()
    }

    /// Whoever freed a slot may have been killed before it could say so.
    fn has_missed_a_departure(&self) -> bool {
        self.snapshot.others().any(|slot| !slot.is_in_use())
    }
}

impl Header {
    /// Has every sleeper do its upkeep. One of them then takes the watch.
    pub(crate) fn wake_sleepers(&self) {
        self.watcher.store(0, SeqCst);
        futex::wake(&self.watcher);
    }
}

impl Live {
    /// Goes from `start` past `left` living owners, not counting `own`, and returns the last one's
    /// slot. Frees the dead ones' on the way.
    fn pass_living(&self, start: usize, own: usize, mut left: usize) -> usize {
        let (count, mut living) = (self.slots().len(), own);
        let round = (1..=count).map(|step| (start + step) % count);
        self.reclaim_until(&mut round.filter(|&index| index != own), &mut |index| {
            (living, left) = (index, left - 1);
            left == 0
        });
        living
    }
}
