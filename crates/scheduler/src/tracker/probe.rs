//! Finding out when the driver gives the GPU to somebody else.
//!
//! An event runs only while its context has the GPU. So one that is recorded in an empty stream
//! happens at once if we have it, and otherwise when it comes back. That also shows the time slices
//! of processes that are not in the table.
//!
//! A driver may instead put a probe behind our own kernels. Such a probe is not believed.

use super::{ContextId, Recorded, TimingEvent};
use crate::{Ns, TUNING};
use std::collections::VecDeque;

#[derive(Clone, Copy)]
pub(super) struct Probe {
    pub context: ContextId,
    pub event: TimingEvent,
    pub called_at: Ns,
    recorded_at: Ns,
    /// How long before that we last knew that we had the GPU.
    blind_ns: Ns,
}

#[derive(Default)]
pub(crate) struct Probes {
    pub(super) pending: Option<Probe>,
    /// Since when there have been probes without a break, and when the last one happened.
    watched: Option<(Ns, Ns)>,
    /// When a probe was last found to be behind our own work.
    disbelieved_at: Ns,
    /// The ends and lengths of the latest times at which we were off the GPU.
    absences: VecDeque<(Ns, Ns)>,
    /// The part of those that has not been taken yet. Negative if one was taken before it ended.
    untaken_ns: Ns,
}

impl Probes {
    pub fn is_due(&self, now: Ns) -> bool {
        let last_at = self.watched.map_or(0, |(_, last_at)| last_at);
        self.pending.is_none() && now - last_at >= TUNING.switch_ns
    }

    /// Another event of ours showed that we had the GPU at `last_event_at`.
    pub fn start(&mut self, context: ContextId, recorded: Recorded, last_event_at: Ns) {
        let Recorded { event, called_at, returned_at: recorded_at } = recorded;
        let (_, last_at) = *self.watched.get_or_insert((recorded_at, recorded_at));
        let blind_ns = (recorded_at - last_at.max(last_event_at)).min(2 * TUNING.preemption_ns);
        self.pending = Some(Probe { context, event, called_at, recorded_at, blind_ns });
    }

    /// There will be no more for now.
    pub fn stop(&mut self) {
        self.watched = None;
    }

    /// Whether work of ours that ended at `end` shows that the pending probe was behind it.
    pub fn check(&mut self, end: Ns, probe_at: Option<Ns>) {
        let Some(probe) = self.pending else { return };
        let is_late = end - probe.recorded_at > TUNING.switch_ns / 2;
        if is_late && probe_at.is_none_or(|at| end < at) {
            self.disbelieved_at = end;
        }
    }

    /// The pending probe happened `at` that time. Returns for how long we had been off the GPU.
    pub fn finish(&mut self, at: Ns) -> Ns {
        let Some(probe) = self.pending.take() else { return 0 };
        self.watched = self.watched.map(|(since, _)| (since, at));
        let delay_ns = at - probe.recorded_at;
        if delay_ns < 8 * TUNING.event_ns || self.disbelieved_at > probe.recorded_at {
            return 0;
        }
        // We lost the GPU at some time since we last knew that we had it. An absence that is shorter
        // than that blind time also stands for those that fell between two probes.
        let absence_ns = (delay_ns + probe.blind_ns / 2).max(probe.blind_ns);
        if self.absences.len() == TUNING.max_events {
            self.absences.pop_front();
        }
        self.absences.push_back((at, absence_ns));
        self.untaken_ns += absence_ns;
        absence_ns
    }

    /// For how long we have been off the GPU since this was last called, as far as is known.
    pub fn take_absent_ns(&mut self, now: Ns) -> Ns {
        let waited_ns =
            self.pending.filter(|_| self.cover(now)).map_or(0, |probe| now - probe.recorded_at);
        let ongoing_ns = (waited_ns - TUNING.preemption_ns).max(0);
        std::mem::replace(&mut self.untaken_ns, -ongoing_ns) + ongoing_ns
    }

    /// The time up to which absences are known, while `crowd` others have work.
    pub fn known_until(&self, now: Ns, crowd: i64) -> Ns {
        let waiting_since = self.pending.map(|probe| probe.recorded_at);
        waiting_since
            .filter(|&since| now - since < TUNING.lease_ns + 2 * TUNING.slice_wait_ns(crowd))
            .unwrap_or(now)
    }

    /// Whether they can be trusted to have shown any absence since `time`.
    pub fn cover(&self, time: Ns) -> bool {
        self.watched.is_some_and(|(since, _)| since <= time + TUNING.preemption_ns)
            && self.disbelieved_at + TUNING.round_ns < time
    }

    /// The length of the absences that ended after `from`, and by `to`.
    pub fn absent_ns(&self, from: Ns, to: Ns) -> Ns {
        // A probe and one of our other events may both have been waiting for the GPU.
        let (from, to) = (from + 4 * TUNING.event_ns, to + 4 * TUNING.event_ns);
        let later = self.absences.iter().rev().take_while(|(end, _)| *end > from);
        later.filter(|(end, _)| *end <= to).map(|(_, length_ns)| length_ns).sum()
    }
}
