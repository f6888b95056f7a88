//! How far a stream has got.

use super::Lane;
use crate::compute::tally::this_thread;
use gpufrac_policy::compute::Cost;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Clone, Copy, Default)]
pub struct Progress {
    pub is_running: bool,
    /// Its next kernel is behind a copy or a wait.
    pub is_parked: bool,
    pub left: Cost,
    /// The part of that before its next copy or wait.
    pub runnable: Cost,
    pub launches_left: u64,
    /// How far the oldest work is beyond twice its prediction.
    pub overdue_ns: u64,
}

/// What has been seen of the launches since the newest mark.
#[derive(Clone, Copy, Default)]
pub(super) struct Sighting {
    /// How many there were, and when there were first seen to be that many.
    launches: u64,
    since: u64,
    /// When they were last seen unfinished, if that was the last look.
    busy_at: Option<u64>,
    is_finished: bool,
    /// Time between two looks at the same unfinished launches, which the stream spent on them.
    pub busy_ns: u64,
    /// When the oldest mark was last seen not to have happened.
    pub pending_at: u64,
}

fn less(cost: Cost, spent: Cost, elapsed_ns: u64) -> Cost {
    Cost {
        likely_ns: cost.likely_ns - spent.likely_ns.min(elapsed_ns),
        least_ns: cost.least_ns - spent.least_ns.min(elapsed_ns),
    }
}

impl Lane {
    /// Updates [`Lane::progress`], after a harvest. Without `may_query`, launches that no mark
    /// follows are taken to end when predicted.
    pub fn look(&mut self, now: u64, may_query: bool) {
        let started = self.reached.map_or(now, |mark| mark.at);
        if self.sighting.launches != self.run.launches {
            let Sighting { busy_ns, pending_at, .. } = self.sighting;
            self.sighting = Sighting {
                launches: self.run.launches,
                since: now,
                busy_ns,
                pending_at,
                ..Sighting::default()
            };
        }
        self.progress = if let Some(head) = self.marks.front() {
            let marked = self.marks.iter().map(|mark| mark.work);
            let (launches_left, cost) = marked
                .fold((self.run.launches, self.run.cost), |(launches, cost), work| {
                    (launches + work.launches, cost + work.cost)
                });
            let unbroken = self.marks.iter().skip(1).take_while(|mark| !mark.is_interrupted);
            let (marks, unbroken) = unbroken.fold((1, head.work.cost), |(marks, cost), mark| {
                (marks + 1, cost + mark.work.cost)
            });
            let less_head = |cost| less(cost, head.work.cost, now.saturating_sub(started));
            let is_parked = head.is_interrupted && head.work.launches == 0;
            let waited_ns = now.saturating_sub(started.max(head.recorded_at));
            Progress {
                is_running: !is_parked,
                is_parked,
                left: less_head(cost),
                runnable: less_head(if marks == self.marks.len() { cost } else { unbroken }),
                launches_left,
                overdue_ns: waited_ns.saturating_sub(2 * head.work.cost.likely_ns),
            }
        } else if self.run_is_unfinished(now, may_query) {
            let left = less(self.run.cost, self.run.cost, now.saturating_sub(started));
            Progress {
                is_running: true,
                is_parked: false,
                left,
                runnable: left,
                launches_left: self.run.launches,
                overdue_ns: now
                    .saturating_sub(self.sighting.since.max(started) + 2 * self.run.cost.likely_ns),
            }
        } else {
            Progress { is_running: self.is_being_marked, ..Progress::default() }
        };
    }

    /// How much of the oldest work that isn't billed yet has run, if it takes as long as predicted.
    pub fn probably_done_ns(&self, now: u64) -> u64 {
        let (cost, since) = match self.marks.front() {
            Some(head) if head.is_interrupted => return 0,
            Some(head) => (head.work.cost, head.recorded_at),
            None => (self.run.cost, self.sighting.since),
        };
        let started = self.reached.map_or(since, |mark| mark.at.max(since));
        cost.likely_ns.min(now.saturating_sub(started))
    }

    fn run_is_unfinished(&mut self, now: u64, may_query: bool) -> bool {
        if self.run.launches == 0 || self.sighting.is_finished {
            return false;
        }
        let is_ours = self.thread.is_none_or(|thread| thread == this_thread());
        let is_clear = may_query && is_ours && !self.tally.is_interrupted.load(Relaxed);
        let Some(stream) = self.stream.filter(|_| is_clear) else {
            return self.probably_done_ns(now) < self.run.cost.likely_ns;
        };
        self.sighting.is_finished = stream.is_idle(self.context) != Ok(false);
        if !self.sighting.is_finished {
            self.note_busy_until(now);
        }
        !self.sighting.is_finished
    }

    /// The stream was still working on the launches of the last look at `time`.
    pub fn note_busy_until(&mut self, time: u64) {
        let sighting = &mut self.sighting;
        sighting.busy_ns += sighting.busy_at.map_or(0, |earlier| time.saturating_sub(earlier));
        sighting.busy_at = Some(time.max(sighting.busy_at.unwrap_or(0)));
    }
}
