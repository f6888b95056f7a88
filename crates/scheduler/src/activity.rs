//! What the program's host is doing: waiting for results, pausing, or keeping the GPU full.

use crate::progress::Progress;
use crate::tracker::{Bill, Queue, WorkTracker};
use crate::{Ns, TUNING};

#[derive(Default)]
pub(crate) struct Activity {
    pub progress: Progress,
    /// It would keep the GPU busy by itself: its queue runs dry for moments at most.
    pub is_saturating: bool,
    /// When it last came back from a pause, and when a launch last found the queues empty.
    pub burst_began_at: Ns,
    pub drained_at: Ns,
    pub launched_at: Ns,
    /// When it last ended a silence although its work was unfinished, as a poller would not.
    ran_ahead_at: Ns,
    /// The GPU time billed since the program's own position was `counted_from`.
    used_ns: Ns,
    counted_from: Ns,
    /// Threads that are waiting for results, since when, and when the last came back.
    pub blocked_threads: u32,
    blocked_since: Ns,
    unblocked_at: Ns,
    /// Launches that are waiting for the scheduler.
    pub held_launches: u32,
}

impl Activity {
    pub fn new(now: Ns) -> Self {
        Self {
            progress: Progress::new(now),
            burst_began_at: now,
            drained_at: now,
            counted_from: now,
            blocked_since: now,
            ..Self::default()
        }
    }

    pub fn block(&mut self, now: Ns) {
        if self.blocked_threads == 0 {
            self.blocked_since = now;
        }
        self.blocked_threads += 1;
    }

    pub fn unblock(&mut self, now: Ns) {
        self.progress.end_wait();
        self.blocked_threads -= 1;
        (self.blocked_since, self.unblocked_at) = (now, now);
    }

    pub fn add_work(&mut self, bill: &Bill) {
        self.progress.add_work(bill);
        self.used_ns += bill.gpu_ns;
    }

    /// Counts how much of the last `elapsed_ns` the program lost. It `had_work` if any was
    /// unfinished in that time. Others may have had the GPU up to `shared_until`.
    pub fn pass_time(
        &mut self,
        now: Ns,
        elapsed_ns: Ns,
        queue: Queue,
        had_work: bool,
        shared_until: Ns,
    ) {
        queue.began_at.into_iter().for_each(|at| self.progress.expect_work(at));
        let is_shared = shared_until > self.drained_at.min(self.blocked_since);
        if self.held_launches > 0 {
            self.progress.stall(elapsed_ns);
        } else if is_shared && had_work && self.blocked_threads > 0 {
            self.progress.wait(self.blocked_since, now);
        } else if is_shared && queue.is_busy {
            // A full queue blocks launches inside the driver, where no hook sees it.
            self.progress.stall((self.progress.lateness_ns(now) - TUNING.round_ns).max(0));
        }
    }

    /// A launch has arrived, and no other is being held.
    pub fn note_launch(&mut self, now: Ns, tracker: &WorkTracker, shared_until: Ns) {
        let WorkTracker { queue, submitted_at, ended_at, .. } = *tracker;
        // A program can wait for its results by polling, which passes no hook. It then falls
        // silent behind its work, and speaks again soon after that has ended.
        let may_have_polled = self.blocked_threads == 0
            && self.unblocked_at < submitted_at
            && now - self.ran_ahead_at > TUNING.round_ns
            && shared_until > submitted_at;
        if queue.is_busy {
            if now - submitted_at > TUNING.preemption_ns {
                self.ran_ahead_at = now;
            }
            return self.judge_saturation(now, TUNING.backlog_ns);
        }
        // Without an event, both ends of the silence are seen up to one look late.
        let slack_ns =
            if ended_at > submitted_at + TUNING.switch_ns { TUNING.preemption_ns } else { 0 };
        let polled_until = now.min(ended_at + slack_ns);
        if may_have_polled && now - polled_until < self.progress.lateness_ns(polled_until) {
            self.progress.wait(submitted_at - slack_ns, polled_until);
            self.progress.end_wait();
        }
        self.drained_at = now;
        let resumed_at =
            if may_have_polled { polled_until } else { ended_at.max(self.unblocked_at) };
        if now - resumed_at > TUNING.preemption_ns {
            self.judge_saturation(now, 0);
            self.is_saturating = false;
        } else {
            self.judge_saturation(now, TUNING.slice_ns / 2);
        }
        if !self.is_saturating {
            self.burst_began_at = now;
        }
    }

    /// Asks how full the program would have kept the GPU alone, once it has run for `enough_ns`.
    fn judge_saturation(&mut self, now: Ns, enough_ns: Ns) {
        let alone_ns = self.progress.position(now) - self.counted_from;
        if alone_ns >= enough_ns {
            self.is_saturating = 4 * std::mem::take(&mut self.used_ns) > 3 * alone_ns;
            self.counted_from += alone_ns;
        }
    }

    /// For how long the program has had nothing for the GPU.
    pub fn idle_ns(&self, now: Ns, tracker: &WorkTracker) -> Ns {
        match self.held_launches > 0 || tracker.queue.is_running {
            true => 0,
            false => now - tracker.ended_at.max(self.launched_at).max(self.unblocked_at),
        }
    }

    /// A backlog saturates too, counting a launch of `next_ns`. A pause or a queue of copies doesn't.
    pub fn follow_queue(&mut self, now: Ns, tracker: &WorkTracker, next_ns: Ns) {
        let queue = tracker.queue;
        let overdue_ns = if queue.is_running { queue.overdue_ns } else { 0 };
        let is_backlogged = overdue_ns.max(queue.runnable_ns + next_ns) > TUNING.backlog_ns;
        self.is_saturating = (self.is_saturating || is_backlogged)
            && self.idle_ns(now, tracker) <= TUNING.preemption_ns
            && (queue.is_dense || !queue.is_busy);
    }

    /// Whether only frequent looks at its queue would show it waiting.
    pub fn may_be_polling(&self, now: Ns) -> bool {
        self.blocked_threads + self.held_launches == 0
            && now - self.unblocked_at > TUNING.round_ns
            && now - self.drained_at < TUNING.period_ns
    }
}
