//! When one process counts as idle, and when its turn began.
//!
//! No one length of pause means "idle". A server that has answered its request should make way at
//! once, but a training job that pauses to load data should not be swapped out at every pause. So
//! a process starts with a short timeout, and lengthens it whenever a swap-out proves a mistake.

use super::Ms;

const MIN_IDLE_TIMEOUT: Ms = 20;
/// A call after a pause this long begins a new piece of work, which has a new turn.
const REST: Ms = 2000;

#[derive(Clone, Copy, Debug)]
pub struct Activity {
    last_active_at: Ms,
    idle_timeout: Ms,
    turn_began_at: Ms,
    was_contended: bool,
    /// If it was swapped out for being idle: a call before this time ends a pause that was shorter
    /// than the swap.
    mistaken_until: Option<Ms>,
}

impl Activity {
    pub fn new(now: Ms) -> Self {
        Self {
            last_active_at: now,
            idle_timeout: MIN_IDLE_TIMEOUT,
            turn_began_at: now,
            was_contended: false,
            mistaken_until: None,
        }
    }

    pub fn idle_at(&self) -> Ms {
        self.idle_at_after(0)
    }

    /// What that would be, had it been active at `active_at` too.
    pub fn idle_at_after(&self, active_at: Ms) -> Ms {
        self.last_active_at.max(active_at) + self.idle_timeout
    }

    pub fn turn_began_at(&self) -> Ms {
        self.turn_began_at
    }

    /// To be called at least once a second while it is resident. `is_contended` says whether any
    /// process is waiting for room: a turn is never renewed at a waiter's cost.
    pub fn observe(&mut self, last_active_at: Ms, is_contended: bool) {
        if last_active_at > self.last_active_at + REST && !self.was_contended {
            self.turn_began_at = last_active_at;
        }
        self.last_active_at = self.last_active_at.max(last_active_at);
        self.was_contended = is_contended;
    }

    /// The plan had it swapped out, between these times.
    pub fn swapped_out(&mut self, began_at: Ms, ended_at: Ms) {
        let until = self.idle_at() + ended_at.saturating_sub(began_at);
        self.mistaken_until = (self.idle_at() <= began_at).then_some(until);
    }

    /// A call has waited for it to be swapped in since `called_at`.
    pub fn recalled(&mut self, called_at: Ms) {
        match self.mistaken_until.take() {
            Some(until) if called_at <= until => {
                let pause = called_at.saturating_sub(self.last_active_at);
                self.idle_timeout = self.idle_timeout.max(2 * pause);
            }
            Some(_) => self.idle_timeout = (self.idle_timeout / 2).max(MIN_IDLE_TIMEOUT),
            None => {}
        }
    }

    /// It has the room that it waited for. One that went ahead of an earlier waiter gets no new turn.
    pub fn admitted(&mut self, now: Ms, is_first: bool) {
        self.last_active_at = now;
        if is_first {
            self.turn_began_at = now;
        }
    }
}
