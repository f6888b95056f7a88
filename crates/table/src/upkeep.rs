//! What each member does about once a second, so that the table comes right whatever befell it:
//! deletion, truncation, stray writes, or a process that died half-way through a change.

use crate::error::Error;
use crate::live::Live;
use crate::member::{Member, State};
use std::sync::atomic::Ordering::SeqCst;

impl Member {
    /// Rejoins a table that was deleted, repairs this process's part of it, notices grants that came
    /// unannounced, and looks for the dead.
    pub fn upkeep(&self) -> Result<(), Error> {
        let mut state = self.lock();
        let (live, slot) = (state.snapshot.live, state.snapshot.slot);
        let repaired = live.mapping.repair();
        // Even in a deleted table: until they have moved, the others still read it.
        let was_wrong = live.repair_header(&self.process, slot)
            | state.snapshot.own_slot().repair(&self.process, state.held)
            | state.has_lost_account();
        state.repeat_swap_status();
        if was_wrong || state.has_missed_a_departure() || self.has_unread_grants(&state) {
            live.announce_change();
        }
        if !live.mapping.is_current() {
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
        // after a stopped process.
        live.next_living(slot, slot);
        let scan_cursor = live.next_living(scan_cursor, slot);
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
        self.snapshot.others().any(|slot| !slot.is_in_use()) && self.snapshot.is_current()
    }
}

impl Live {
    /// The first slot after `start` that has a living owner, but for `own`. Frees those on the way.
    fn next_living(&self, start: usize, own: usize) -> usize {
        let (count, mut living) = (self.slots().len(), own);
        let round = (1..=count).map(|step| (start + step) % count);
        self.reclaim_until(&mut round.filter(|&index| index != own), &mut |index| {
            living = index;
            true
        });
        living
    }
}
