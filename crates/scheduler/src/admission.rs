//! What a launch may do: go, with or without events around it, or wait.

use crate::estimator::Prediction;
use crate::lease::Lease;
use crate::tracker::{Sample, StreamTracker, Trigger};
use crate::*;

/// One launch, from when it is first asked about until it has been submitted.
#[derive(Clone, Copy, Debug)]
pub struct Launch {
    stream: StreamId,
    kernel: Kernel,
    prediction: Prediction,
    held_since: Option<Ns>,
    /// How much work may follow it on the fast path.
    run_ns: Ns,
}

impl Launch {
    pub fn new(stream: StreamId, kernel: Kernel) -> Self {
        let prediction = Prediction::default();
        Self { stream, kernel, prediction, held_since: None, run_ns: 0 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    Go(Plan),
    /// Ask again at that time, or when the slot is woken.
    Wait {
        until: Ns,
    },
}

/// Which events to record around a launch. Unless it is untimed, tell [`Scheduler::submitted`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plan {
    Untimed,
    /// The stream's newest event serves as the start.
    EndOnly,
    StartAndEnd,
}

/// How a timed launch went. An event is `None` if it was not wanted, or could not be recorded.
#[derive(Clone, Copy, Debug)]
pub struct Submission {
    pub plan: Plan,
    pub start: Option<Recorded>,
    pub end: Option<Recorded>,
    /// When the launch was passed to the driver, and when it returned.
    pub call: (Ns, Ns),
    pub is_accepted: bool,
}

impl Scheduler {
    /// For a launch that [`StreamCounters::try_launch`] turned down.
    pub fn admit(
        &mut self,
        shared: &impl SharedState,
        driver: &mut impl Driver,
        now: Ns,
        launch: &mut Launch,
    ) -> Decision {
        launch.prediction = self.tracker.estimator.predict(launch.kernel);
        if launch.held_since.is_some() {
            self.observe(shared, driver, now, Trigger::Held(launch.stream));
        } else if self.tracker.try_launch(launch.stream, launch.kernel) {
            // Only its estimate had dropped out of the cache.
            return Decision::Go(Plan::Untimed);
        } else {
            let may_ask = self.is_enforcing;
            self.observe(shared, driver, now, Trigger::Launch { stream: launch.stream, may_ask });
            if self.activity.held_launches == 0 {
                let shared_until = self.shared_until();
                self.activity.note_launch(now, &self.tracker, shared_until);
            }
            self.activity.held_launches += 1;
        }
        let held_ns = now - *launch.held_since.get_or_insert(now);
        self.next_launch_ns = if launch.prediction.samples > 0 { launch.prediction.ns } else { 0 };
        self.decide(shared, driver, now);
        let decision = self.admit_or_hold(shared, now, launch, held_ns);
        if let Decision::Go(_) = decision {
            self.activity.held_launches -= 1;
            (self.activity.launched_at, self.next_launch_ns) = (now, 0);
            self.tracker.queue.add_launch(launch.prediction.ns);
            self.publish_work(shared, now);
        }
        decision
    }

    fn admit_or_hold(
        &mut self,
        shared: &impl SharedState,
        now: Ns,
        launch: &mut Launch,
        held_ns: Ns,
    ) -> Decision {
        let Self { state, window_ns, is_enforcing, .. } = *self;
        let (all, is_awaited) = (self.tracker.queue, self.is_awaited(shared, held_ns));
        let Some(stream) = self.tracker.stream(launch.stream) else {
            return Decision::Go(Plan::Untimed);
        };
        // Another thread is between its two events, which takes microseconds.
        if let Some(recording_ns) = stream.recording_since.map(|since| now - since)
            && recording_ns < TUNING.credit_ns
        {
            return Decision::Wait { until: now + TUNING.drain_poll_ns.max(recording_ns / 8) };
        }
        // Slow start: until a kernel's length is known, a queue of them may be any length.
        let max_in_flight = (1 + launch.prediction.samples) * if is_enforcing { 1 } else { 2 };
        let is_in_slow_start = !launch.prediction.is_converged
            && window_ns != Ns::MAX
            && stream.samples().filter(|sample| sample.kernel == launch.kernel).count()
                >= max_in_flight;
        let queue = stream.queue;
        if state.may_launch() && queue.left_ns < window_ns && !is_in_slow_start {
            return Decision::Go(self.plan(now, launch, window_ns - queue.left_ns));
        }
        if is_awaited || may_unstick(stream, launch, all.overdue_ns) {
            if queue.overdue_ns <= TUNING.backlog_ns {
                return Decision::Go(self.plan(now, launch, 0));
            }
            // Events take places in the driver's queue, which the program may need.
            stream.add_launch(launch.prediction.ns, now);
            return Decision::Go(Plan::Untimed);
        }
        let until = match state {
            State::Waiting => Lease::read(shared).end(now).unwrap_or(now + TUNING.slice_ns),
            State::Throttled if self.is_over_limit() => {
                now - now % TUNING.period_ns + TUNING.period_ns
            }
            State::Throttled | State::Draining => now + TUNING.slice_ns,
            _ => now + (queue.left_ns.max(queue.overdue_ns) / 4).max(2 * TUNING.drain_poll_ns),
        };
        let review_at = self.next_review().filter(|_| all.is_busy || state.has_lease());
        // A rank elsewhere may come to be waiting for this launch.
        let elsewhere =
            if self.is_over_limit() { self.contention.relatives } else { self.contention.ranks };
        let look_at = elsewhere.has(Status::ACTIVE).then_some(now + TUNING.preemption_ns);
        Decision::Wait { until: [review_at, look_at].into_iter().flatten().fold(until, Ns::min) }
    }

    /// Whether another process's stuck kernel may be waiting for this launch. A collective spins
    /// until its peers launch, so they go one at a time, for as long as an overdraft lasts.
    fn is_awaited(&self, shared: &impl SharedState, held_ns: Ns) -> bool {
        let (me, contention, queue) = (shared.me(), &self.contention, self.tracker.queue);
        let is_affordable = match self.limit_credit_ns.filter(|_| self.is_over_limit()) {
            Some(credit_ns) => {
                contention.relatives.has(Status::STUCK) && credit_ns > -TUNING.overdraft_ns
            }
            None => {
                let max_ns = TUNING.credit_ns + scale(TUNING.overdraft_ns, me.share().recip());
                contention.ranks.has(Status::STUCK)
                    && me.vtime_ns(shared, contention.min_vtime) < max_ns
            }
        };
        // After that they still trickle, or a kernel that never ends could hold them for ever.
        let is_starved = held_ns > TUNING.credit_ns
            && (contention.siblings.has(Status::STUCK) || contention.ranks.has(Status::STUCK));
        if queue.is_busy { is_starved && queue.is_stuck() } else { is_starved || is_affordable }
    }

    /// Counts a launch that may go, and opens the fast path for what is left of the window.
    fn plan(&mut self, now: Ns, launch: &mut Launch, window_left_ns: Ns) -> Plan {
        let mean_ns = if self.is_enforcing { TUNING.slice_ns } else { TUNING.relaxed_run_ns };
        // Uneven, so that samples don't keep falling on one kernel of a repeating step.
        let run_ns = jittered(mean_ns, now);
        let Prediction { ns, is_converged, .. } = launch.prediction;
        let is_due = now - self.sampled_at >= run_ns || ns >= mean_ns / 4 || !is_converged;
        let has_transfers = now - self.tracker.transferred_at < TUNING.round_ns;
        let is_near_limit = self.is_near_limit();
        let Some(stream) = self.tracker.stream(launch.stream) else { return Plan::Untimed };
        // A bill depends on predictions only among copies, or in a queue that can run dry.
        let times_all =
            is_near_limit && (has_transfers || stream.queue.left_ns < TUNING.slice_ns / 2);
        launch.run_ns = if times_all { 0 } else { run_ns.min(window_left_ns - ns).max(0) };
        if (is_due || times_all || stream.ends_a_run(mean_ns / 4)) && stream.begin_recording(now) {
            let plan = if stream.ends_with_event() { Plan::EndOnly } else { Plan::StartAndEnd };
            self.sampled_at = now;
            return plan;
        }
        stream.add_launch(ns, now);
        stream.open_fast_path(launch.run_ns);
        Plan::Untimed
    }

    pub fn submitted(&mut self, launch: &Launch, submission: Submission) {
        let Submission { plan, start, end, call, is_accepted } = submission;
        let run_ns = if self.state.may_launch() { launch.run_ns } else { 0 };
        let Some(stream) = self.tracker.stream(launch.stream) else { return };
        start.into_iter().for_each(|start| stream.add_event(start));
        if is_accepted {
            let sample =
                Sample { kernel: launch.kernel, is_guess: launch.prediction.samples == 0, call };
            let is_between_events = (start.is_some() || plan == Plan::EndOnly) && end.is_some();
            stream.add_sample(launch.prediction.ns, sample, is_between_events);
        }
        stream.end_recording(end);
        stream.open_fast_path(run_ns);
    }

    /// Before a copy or a wait of at least `ns` that [`StreamCounters::try_transfer`] turned down.
    /// Neither is ever delayed. Returns whether to record an event first, and pass it to
    /// [`Self::recorded`], so that the copy or wait isn't billed with the kernels before it.
    pub fn wants_event_before(&mut self, stream: StreamId, ns: Ns, now: Ns) -> bool {
        let is_apart = self.is_enforcing && (ns >= TUNING.preemption_ns || self.is_near_limit());
        let Some(stream) = self.tracker.stream(stream) else { return false };
        stream.collect(now);
        is_apart && stream.has_untimed_launches() && stream.begin_recording(now)
    }

    pub fn recorded(&mut self, stream: StreamId, event: Option<Recorded>) {
        self.tracker.stream(stream).into_iter().for_each(|stream| stream.end_recording(event));
    }

    /// Counts that copy or wait.
    pub fn transfer(&mut self, stream: StreamId, ns: Ns, now: Ns) {
        self.tracker.stream(stream).into_iter().for_each(|stream| stream.add_transfer(ns, now));
    }
}

/// Whether the process's own stuck work may be waiting for this launch. One is let through at
/// once, and twice as many in each round, so a program that needs a thousand to unstick itself
/// waits for ten rounds.
fn may_unstick(stream: &mut StreamTracker, launch: &Launch, overdue_ns: Ns) -> bool {
    // More of the very kernel that is late is far more likely to be long than to be awaited.
    let is_repeat = stream.queue.overdue_ns > 0
        && stream.samples().next().is_some_and(|it| it.kernel == launch.kernel);
    let doublings = overdue_ns / if is_repeat { TUNING.repeat_timeout_ns } else { TUNING.round_ns };
    let allowed = (1 << doublings.min(30)) - u32::from(is_repeat);
    let is_allowed = overdue_ns > TUNING.backlog_ns && stream.forced_launches < allowed;
    stream.forced_launches += u32::from(is_allowed);
    is_allowed
}
