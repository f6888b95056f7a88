//! What a launch may do: go, with or without events around it, or wait.

use crate::estimator::Prediction;
use crate::lease::Lease;
use crate::tally::Counts;
use crate::tracker::{Occasion, Sample, Stream};
use crate::*;

/// One launch, from when it is first asked about until it has been submitted.
#[derive(Clone, Copy, Debug)]
pub struct Launch {
    stream: StreamId,
    kernel: Kernel,
    prediction: Prediction,
    is_new_function: bool,
    held_since: Option<Ns>,
}

impl Launch {
    pub fn new(stream: StreamId, kernel: Kernel) -> Self {
        let prediction = Prediction::default();
        Self { stream, kernel, prediction, is_new_function: false, held_since: None }
    }

    /// Whether the process has never launched this function or graph before.
    pub fn is_new_function(&self) -> bool {
        self.is_new_function
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Go(Plan),
    /// Record an event in the stream, pass it to [`Scheduler::marked`], and ask again.
    Mark,
    /// Ask again at that time, or when the slot is woken.
    Wait { until: Ns },
}

/// Which events to record around a launch. Any that are go to [`Scheduler::submitted`].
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
    /// For a launch that [`Tally::try_launch`] turned down.
    pub fn admit(
        &mut self,
        shared: &impl SharedState,
        driver: &mut impl Driver,
        now: Ns,
        launch: &mut Launch,
    ) -> Verdict {
        launch.prediction = self.tracker.estimator.predict(launch.kernel);
        launch.is_new_function |= launch.prediction.is_new_function;
        let prices = self.prices();
        let is_first_try = launch.held_since.is_none();
        let Some(stream) = self.tracker.stream(launch.stream) else {
            self.held_launches -= u32::from(!is_first_try);
            return Verdict::Go(Plan::Untimed);
        };
        // Only its price had been forgotten.
        if is_first_try && stream.tally.try_launch(&prices, launch.kernel) {
            return Verdict::Go(Plan::Untimed);
        }
        let occasion = Occasion::Launch(launch.stream, self.is_enforcing);
        self.observe(shared, driver, now, if is_first_try { occasion } else { Occasion::Held(launch.stream) });
        if is_first_try && self.held_launches == 0 {
            if self.tracker.queue.is_busy { self.note_launch_behind(now) } else { self.note_relaunch(now) }
        }
        let held_since = *launch.held_since.get_or_insert(now);
        self.held_launches += u32::from(is_first_try);
        self.next_launch_ns = launch.prediction.ns * i64::from(launch.prediction.samples > 0);
        self.decide(shared, driver, now);
        let verdict = self.judge(shared, now, launch, now - held_since);
        if let Verdict::Go(_) = verdict {
            self.held_launches -= 1;
            self.next_launch_ns = 0;
            self.launched_at = now;
            self.tracker.queue.is_running = true;
            self.tracker.queue.is_busy = true;
            self.tracker.queue.runnable_ns += launch.prediction.ns;
            self.publish_work(shared, now);
        }
        verdict
    }

    fn judge(&mut self, shared: &impl SharedState, now: Ns, launch: &Launch, held_ns: Ns) -> Verdict {
        let may_launch = self.state.may_launch();
        let (room_ns, all, is_enforcing) = (self.room_ns, self.tracker.queue, self.is_enforcing);
        let is_awaited = self.is_awaited(shared, held_ns);
        let Some(stream) = self.tracker.stream(launch.stream) else {
            return Verdict::Go(Plan::Untimed);
        };
        // Another thread is between its two events, which takes microseconds.
        let marking_ns = now - stream.marking_since;
        if stream.is_being_marked && marking_ns < TUNING.credit_ns {
            return Verdict::Wait { until: now + TUNING.drain_poll_ns.max(marking_ns / 8) };
        }
        let queue = stream.queue;
        // Until a kernel has been timed, nothing says how long a queue of them is.
        let is_guesswork = !launch.prediction.is_settled
            && room_ns != Ns::MAX
            && stream.segments().filter(|it| it.sample.is_some_and(|it| it.kernel == launch.kernel)).count() as i64 >= (1 + launch.prediction.samples) * if is_enforcing { 1 } else { 2 }
            && !off(15);
        if may_launch && queue.left_ns < room_ns && !is_guesswork {
            return Verdict::Go(self.plan(now, launch, room_ns - queue.left_ns));
        }
        if is_awaited || may_unstick(stream, launch, all.overdue_ns) {
            if stream.queue.overdue_ns > TUNING.backlog_ns {
                stream.extend(Counts { launches: 1, predicted_ns: launch.prediction.ns, transfer_ns: 0 }, now);
                return Verdict::Go(Plan::Untimed);
            }
            return Verdict::Go(self.plan(now, launch, 0));
        }
        let is_full = may_launch && queue.is_running && !is_guesswork && queue.runnable_ns >= room_ns;
        // The end of the queue is then known exactly, which is the end of a turn.
        if stream.unmarked().counts.launches > 0 && queue.overdue_ns == 0 && stream.can_mark() && !stream.is_unmarkable && is_enforcing && !off(16) {
            stream.is_being_marked = true; stream.marking_since = now;
            return Verdict::Mark;
        }
        self.is_saturating |= is_full && !off(31);
        let until = match self.state {
            _ if may_launch => {
                let paced_ns = queue.left_ns.max(queue.overdue_ns) / 4;
                now + paced_ns.max(2 * TUNING.drain_poll_ns)
            }
            State::Waiting => Lease::read(shared).end(now).unwrap_or(now + TUNING.slice_ns),
            State::Throttled if self.limit_credit_ns.is_some_and(|credit| credit <= 0) => {
                now - now % TUNING.period_ns + TUNING.period_ns
            }
            _ => now + TUNING.slice_ns,
        };
        let review_at = self.next_review().filter(|_| all.is_busy || self.state.has_lease());
        // A rank elsewhere may come to be waiting for this launch.
        let has_relatives = self.survey.relatives.has(Status::ACTIVE);
        let look_at = has_relatives.then_some(now + TUNING.probe_ns);
        Verdict::Wait { until: [review_at, look_at].into_iter().flatten().fold(until, Ns::min) }
    }

    /// Whether one long launch would take from neighbours that have only paused. It waits until
    /// they have been idle for as long as it would run.
    pub(crate) fn is_too_long(&self, shared: &impl SharedState, now: Ns) -> bool {
        let (me, survey, ns) = (shared.me(), &self.survey, self.next_launch_ns);
        ns > TUNING.min_turn_ns
            && me.terms.is_enforced
            && survey.rival.is_none()
            && survey.neighbours_busy_until > now - ns
            && scale(me.lead_ns(shared, survey.min_vtime), me.share()) > TUNING.min_turn_ns
            && me.unspent_ns(shared, now) < 0
            && !off(17)
    }

    /// Whether another process's stuck kernel may be waiting for this launch.
    fn is_awaited(&self, shared: &impl SharedState, held_ns: Ns) -> bool {
        let survey = &self.survey;
        if self.tracker.queue.is_busy && !self.is_stuck() {
            return false;
        }
        let is_affordable = match self.limit_credit_ns.filter(|&credit_ns| credit_ns <= 0) {
            Some(credit_ns) => survey.relatives.has(Status::STUCK) && credit_ns > -TUNING.overdraft_ns,
            None => {
                let me = shared.me();
                let lead_ns = me.lead_ns(shared, survey.min_vtime);
                survey.ranks.has(Status::STUCK) && lead_ns < TUNING.credit_ns + scale(TUNING.overdraft_ns, me.share().recip())
            }
        };
        let is_anyone_stuck = survey.siblings.with(survey.ranks, true).has(Status::STUCK);
        (is_affordable && !self.tracker.queue.is_busy && !off(18)) || (is_anyone_stuck && held_ns > TUNING.credit_ns && !off(19))
    }

    /// Counts a launch that may go, and lets up to `room_ns` of work follow it unseen.
    fn plan(&mut self, now: Ns, launch: &Launch, room_ns: Ns) -> Plan {
        let mean_ns = if self.is_enforcing { TUNING.slice_ns } else { TUNING.relaxed_run_ns };
        // A random length, so that samples don't keep falling on one kernel of a repeating step.
        self.random = scatter(self.random).rotate_left(29).wrapping_add(1);
        let run_ns = mean_ns / 2 + (self.random % mean_ns.cast_unsigned()).cast_signed();
        let is_due = now - self.sampled_at >= run_ns || launch.prediction.ns >= mean_ns / 4;
        let is_near_limit = self.is_near_limit();
        let has_transfers = now - self.transfer_at < TUNING.round_ns;
        let Some(stream) = self.tracker.stream(launch.stream) else { return Plan::Untimed };
        let unmarked = stream.unmarked().counts;
        // Only in a queue that can run dry does a bill depend on the prediction.
        let is_exact = is_near_limit
            && (stream.queue.left_ns < TUNING.slice_ns / 2 || has_transfers)
            && !off(20);
        stream.is_unmarkable = false;
        let is_wanted = is_due
            || is_exact
            || !launch.prediction.is_settled
            || stream.unmarked().has_dependency
            || unmarked.predicted_ns + unmarked.launches * TUNING.launch_ns >= mean_ns / 4;
        let following_ns = if is_exact { 0 } else { run_ns.min(room_ns - launch.prediction.ns) };
        if !is_wanted || !stream.can_mark() {
            let predicted_ns = launch.prediction.ns;
            stream.extend(Counts { launches: 1, predicted_ns, transfer_ns: 0 }, now);
            if !stream.is_being_marked {
                stream.tally.open(following_ns.max(0));
            }
            return Plan::Untimed;
        }
        stream.tally.close();
        (stream.is_being_marked, stream.following_ns) = (true, following_ns.max(0));
        let plan = if stream.ends_with_event() { Plan::EndOnly } else { Plan::StartAndEnd };
        stream.is_raced = false; stream.marking_since = now;
        self.sampled_at = now;
        plan
    }

    /// After a launch that was to be timed.
    pub fn submitted(&mut self, launch: &Launch, submission: Submission) {
        let Submission { plan, start, end, call, is_accepted } = submission;
        let may_launch = self.state.may_launch();
        let Some(stream) = self.tracker.stream(launch.stream) else { return };
        start.into_iter().for_each(|start| stream.mark(start));
        if is_accepted {
            let counts = Counts { launches: 1, predicted_ns: launch.prediction.ns, transfer_ns: 0 };
            let is_bracketed = start.is_some() || plan == Plan::EndOnly;
            let is_measured = launch.prediction.samples > 0;
            let sample = Sample { kernel: launch.kernel, is_measured, call };
            stream.add_launch(counts, call, (is_bracketed && end.is_some()).then_some(sample));
        }
        end.into_iter().for_each(|end| stream.mark(end));
        stream.is_being_marked = false;
        if may_launch {
            stream.tally.open(stream.following_ns);
        }
    }

    /// After [`Verdict::Mark`], or a [`Self::transfer`] that asked for an event.
    pub fn marked(&mut self, stream: StreamId, event: Option<Recorded>) {
        if let Some(stream) = self.tracker.stream(stream) {
            stream.is_being_marked = false;
            match event {
                Some(event) => stream.mark(event),
                None => stream.is_unmarkable = true,
            }
        }
    }

    /// Before a copy or a wait that [`Tally::try_transfer`] turned down. It is never delayed.
    /// Returns whether to record an event first, so that it isn't billed with the kernels before it.
    pub fn wants_mark_before(&mut self, stream: StreamId, ns: Ns, now: Ns) -> bool {
        let is_apart = ns >= TUNING.preemption_ns || self.is_near_limit();
        let is_enforcing = self.is_enforcing;
        let Some(stream) = self.tracker.stream(stream) else { return false };
        stream.collect(now);
        let has_kernels = stream.unmarked().counts.launches > 0;
        let is_wanted = is_apart && is_enforcing && has_kernels && stream.can_mark();
        stream.is_being_marked |= is_wanted; if is_wanted { stream.marking_since = now; }
        is_wanted
    }

    /// What a wait for an event should take. Unless the program makes long copies, it waits for its
    /// own kernels, which keep the GPU busy meanwhile.
    pub fn predicted_wait_ns(&self, now: Ns) -> Ns {
        if now - self.dependency_at < TUNING.credit_ns && !off(23) { TUNING.preemption_ns } else { 0 }
    }

    /// Counts that copy or wait, which should take at least `ns`.
    pub fn transfer(&mut self, stream: StreamId, ns: Option<Ns>, now: Ns) {
        if ns >= Some(TUNING.preemption_ns) { self.dependency_at = now; }
        let is_dependency = ns.unwrap_or(self.predicted_wait_ns(now)) >= TUNING.preemption_ns;
        let ns = ns.unwrap_or(0);
        let Some(stream) = self.tracker.stream(stream) else { return };
        stream.add_transfer(ns, is_dependency, now);
        if is_dependency {
            stream.tally.close();
        }
    }
}

/// Whether the process's own stuck work may be waiting for this launch. One is let through at
/// once, and twice as many each time that patience runs out, so a program that needs a thousand to
/// unstick itself waits ten times.
fn may_unstick(stream: &mut Stream, launch: &Launch, overdue_ns: Ns) -> bool {
    if overdue_ns <= TUNING.backlog_ns {
        return false;
    }
    if overdue_ns > TUNING.patience_ns && stream.queue.overdue_ns == 0 && !off(21) {
        // A kernel that never ends has the GPU anyway, so its other streams take nothing more.
        return stream.queue.left_ns < TUNING.backlog_ns;
    }
    // More of the very kernel that is late is much more likely to be long than to be awaited.
    let oldest = stream.segments().find_map(|segment| segment.sample);
    let is_repeat = oldest.is_some_and(|sample| sample.kernel == launch.kernel) && !off(22);
    let doublings = overdue_ns / TUNING.patience_ns / if is_repeat { 25 } else { 1 };
    let allowed = (1 << doublings.min(20)) - u32::from(is_repeat);
    let is_allowed = stream.forced_launches < allowed;
    stream.forced_launches += u32::from(is_allowed);
    is_allowed
}
