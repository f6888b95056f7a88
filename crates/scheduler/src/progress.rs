//! How fast a program runs, against how fast it would run alone.
//!
//! A share is a part of the program's own speed, which for most programs is not a part of the GPU's
//! time. Waiting for the GPU costs a program nothing until its host thread needs the results. So
//! this keeps the program's own clock, which stops while the host waits for work that would have
//! been finished had the program been alone, and while a launch is held.

use crate::{Ns, TUNING, scale};

pub(crate) struct Progress {
    /// How far the program's own clock is behind the real one.
    stalled_ns: Ns,
    /// The part of that which is from the wait in progress. A later bill can still lessen it.
    tentative_ns: Ns,
    /// When, on its own clock, the work that has been billed would have been finished.
    done_at: Ns,
    /// For how long it would have to stand still for its reservation to catch up with it. Positive
    /// when it is behind its reservation instead.
    lag_ns: Ns,
    /// The real clock and its own, when `lag_ns` was last brought up to date.
    updated: (Ns, Ns),
}

impl Progress {
    pub fn new(now: Ns) -> Self {
        let lag_ns = -TUNING.lease_ns;
        Self { stalled_ns: 0, tentative_ns: 0, done_at: now, lag_ns, updated: (now, now) }
    }

    pub fn own_time(&self, time: Ns) -> Ns {
        time - self.stalled_ns + self.tentative_ns
    }

    /// Work that was submitted from `began_at` on has run for `ns`, counting its copies.
    pub fn add_work(&mut self, began_at: Ns, ns: Ns, now: Ns) {
        self.done_at = (self.done_at.max(self.own_time(began_at)) + ns).min(self.own_time(now));
    }

    /// How much later than alone the work that has been billed was finished, if that was at `time`.
    pub fn lateness_ns(&self, time: Ns) -> Ns {
        (self.own_time(time) - self.done_at).max(0)
    }

    /// The host has been waiting for its results from `since` until `now`.
    pub fn wait(&mut self, since: Ns, now: Ns) {
        let stall_ns = self.lateness_ns(now).min(now - since).max(0);
        self.stalled_ns += stall_ns - self.tentative_ns;
        self.tentative_ns = stall_ns;
    }

    pub fn end_wait(&mut self) {
        self.tentative_ns = 0;
    }

    pub fn stall(&mut self, ns: Ns) {
        self.stalled_ns += ns;
    }

    /// Brings the lag up to date, for a process that is due `reservation` of its speed.
    pub fn lag_ns(&mut self, now: Ns, reservation: f64) -> Ns {
        let (then, own_then) = std::mem::replace(&mut self.updated, (now, now - self.stalled_ns));
        let earned_ns = scale(self.updated.1 - own_then, reservation.recip());
        self.lag_ns = (self.lag_ns + now - then).saturating_sub(earned_ns);
        self.lag_ns = self.lag_ns.clamp(-TUNING.lease_ns, TUNING.credit_ns);
        self.lag_ns
    }
}
