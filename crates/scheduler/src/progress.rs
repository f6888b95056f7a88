//! How fast a program runs, against how fast it would run alone.
//!
//! A share is a part of the program's own speed, which for most programs is not a part of the GPU's
//! time: work that waits for the GPU costs nothing until the host needs its results. So this works
//! out when the program would have got this far had it been alone, for its host and for its queue.

use crate::tracker::Bill;
use crate::{Ns, TUNING, scale};

#[derive(Default)]
pub(crate) struct Progress {
    /// How far behind the host is. It stalls while a launch is held, and while it waits for work
    /// that would have been finished by now.
    stalled_ns: Ns,
    /// The part of that which is from the wait in progress. A later bill can still lessen it.
    tentative_ns: Ns,
    /// When the work that has been billed would have been finished.
    done_at: Ns,
    /// The same for the kernels alone, and for each stream.
    kernels_done_at: Ns,
    streams_done_at: Vec<Ns>,
    /// How far it is behind its reservation, in real time.
    lag_ns: Ns,
    /// The time and the position when that was last brought up to date.
    updated: (Ns, Ns),
}

impl Progress {
    pub fn new(now: Ns) -> Self {
        let lag_ns = -TUNING.lease_ns;
        Self { done_at: now, kernels_done_at: now, lag_ns, updated: (now, now), ..Self::default() }
    }

    /// When the host would have got to where it was at `time`, leaving out a wait in progress.
    fn host_time(&self, time: Ns) -> Ns {
        time - self.stalled_ns + self.tentative_ns
    }

    /// When the program would have got to where it is.
    pub fn position(&self, now: Ns) -> Ns {
        self.done_at.max(now - self.stalled_ns)
    }

    /// Streams may overlap or wait for each other, so the later of two bounds is taken.
    pub fn add_work(&mut self, bill: &Bill) {
        let began_at = self.host_time(bill.submitted_at);
        self.streams_done_at.resize(self.streams_done_at.len().max(bill.stream + 1), 0);
        let stream = &mut self.streams_done_at[bill.stream];
        *stream = began_at.max(*stream) + bill.stream_ns;
        self.kernels_done_at = began_at.max(self.kernels_done_at) + bill.gpu_ns;
        self.done_at = self.done_at.max(*stream).max(self.kernels_done_at);
    }

    /// Work that is not billed yet was submitted from `began_at` on, so it can't be late for less.
    pub fn expect_work(&mut self, began_at: Ns) {
        self.done_at = self.done_at.max(self.host_time(began_at));
    }

    /// How much later than alone the work that has been billed was finished, if that was at `time`.
    pub fn lateness_ns(&self, time: Ns) -> Ns {
        (self.host_time(time) - self.done_at).max(0)
    }

    /// The host has been waiting for its results from `since` until `now`.
    pub fn wait(&mut self, since: Ns, now: Ns) {
        let stall_ns = self.lateness_ns(now).min(now - since).max(0);
        self.stalled_ns += stall_ns - std::mem::replace(&mut self.tentative_ns, stall_ns);
    }

    pub fn end_wait(&mut self) {
        self.tentative_ns = 0;
    }

    pub fn stall(&mut self, ns: Ns) {
        self.stalled_ns += ns;
    }

    /// Brings the lag up to date, for a process that is due `reservation` of its speed.
    pub fn lag_ns(&mut self, now: Ns, reservation: f64) -> Ns {
        // Alone, a host can't run further ahead of its queue than this, so nor can it fall behind.
        self.stalled_ns -= (self.done_at - TUNING.max_depth_ns - self.host_time(now)).max(0);
        let position = self.position(now);
        let (then, position_then) = std::mem::replace(&mut self.updated, (now, position));
        let earned_ns = scale(position - position_then, reservation.recip());
        self.lag_ns = (self.lag_ns + now - then).saturating_sub(earned_ns);
        self.lag_ns = self.lag_ns.clamp(-TUNING.lease_ns, TUNING.credit_ns);
        self.lag_ns
    }
}
