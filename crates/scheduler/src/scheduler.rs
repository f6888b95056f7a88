//! One process's part in sharing one GPU. Each step brings the charges, the state and the lease up
//! to date.

use crate::account::{publish_borrowing, unspent_ns};
use crate::activity::Activity;
use crate::contention::{Contender, Contention};
use crate::lease::Lease;
use crate::state::Inputs;
use crate::tracker::{Trigger, WorkTracker};
use crate::*;
use gpufrac_policy::Priority;
use std::sync::Arc;

pub struct Scheduler {
    pub(crate) state: State,
    /// When it entered that state, and when its quantum began if it has the lease.
    entered_at: Ns,
    pub(crate) quantum_began_at: Ns,
    pub(crate) tracker: WorkTracker,
    pub(crate) activity: Activity,
    pub(crate) contention: Contention,
    pub(crate) stepped_at: Ns,
    /// A share or a limit depends on this process just now.
    pub(crate) is_enforcing: bool,
    /// How far it is behind its reservation, and whether that counts as lagging.
    lag_ns: Ns,
    pub(crate) is_lagging: bool,
    /// The queue window: how much predicted work a stream may have queued.
    pub(crate) window_ns: Ns,
    pub(crate) limit_credit_ns: Option<Ns>,
    /// When that credit was last low.
    near_limit_at: Ns,
    /// A token bucket for what it takes from a lagging rival: the instant spent up to.
    pub(crate) preempted_until: Ns,
    /// What it has been billed too much, which comes off its next bills.
    pub(crate) refund_ns: Ns,
    /// The measured length of the launch that is being asked about.
    pub(crate) next_launch_ns: Ns,
    pub(crate) sampled_at: Ns,
}

impl Scheduler {
    pub fn new(now: Ns) -> Self {
        Self {
            state: State::Free,
            entered_at: now,
            quantum_began_at: now,
            tracker: WorkTracker::default(),
            activity: Activity::new(now),
            contention: Contention::default(),
            stepped_at: now,
            is_enforcing: false,
            lag_ns: 0,
            is_lagging: false,
            window_ns: 0,
            limit_credit_ns: None,
            near_limit_at: 0,
            preempted_until: 0,
            refund_ns: 0,
            next_launch_ns: 0,
            sampled_at: 0,
        }
    }

    pub fn state(&self) -> State {
        self.state
    }

    /// Whether it wants to hear of the program's waits, through [`Self::block`].
    pub fn is_enforcing(&self) -> bool {
        self.is_enforcing
    }

    /// Whether any work was unfinished at the last step.
    pub fn has_work(&self) -> bool {
        self.tracker.queue.is_busy
    }

    pub fn estimate_cache(&self) -> Arc<EstimateCache> {
        Arc::clone(&self.tracker.estimator.cache)
    }

    /// The id is good until the stream or its context is closed. The counters may then be used again.
    pub fn open_stream(
        &mut self,
        context: ContextId,
        counters: &'static StreamCounters,
        now: Ns,
    ) -> StreamId {
        self.tracker.open(context, counters, now)
    }

    pub fn close_stream(&mut self, stream: StreamId, now: Ns) {
        self.tracker.close(stream, now);
    }

    /// The context is gone, and its streams and events with it.
    pub fn close_context(&mut self, context: ContextId, now: Ns) {
        self.tracker.close_context(context, now);
    }

    /// A thread starts to wait for results.
    pub fn block(&mut self, now: Ns) {
        self.tracker.collect(now);
        self.activity.block(now);
    }

    /// It has them, having waited `since` then.
    pub fn unblock(
        &mut self,
        shared: &impl SharedState,
        driver: &mut impl Driver,
        since: Ns,
        now: Ns,
    ) {
        // A shorter wait holds no neighbour's slice, and a step would slow a program that makes many.
        let is_worth_a_step = now - since > TUNING.switch_ns || self.state == State::Draining;
        if is_worth_a_step {
            self.observe(shared, driver, now, Trigger::Unblocked(since));
        }
        self.activity.unblock(now);
        if is_worth_a_step {
            self.decide(shared, driver, now);
        }
    }

    /// To be called at [`Self::next_review`], unless another call has moved that on.
    pub fn review(&mut self, shared: &impl SharedState, driver: &mut impl Driver, now: Ns) {
        self.observe(shared, driver, now, Trigger::Timer);
        self.decide(shared, driver, now);
    }

    /// `None` while there is nothing to look after.
    pub fn next_review(&self) -> Option<Ns> {
        if !self.tracker.has_work_to_poll() && !self.state.is_contending() {
            return None;
        }
        let (queue, now) = (self.tracker.queue, self.stepped_at);
        let is_lease_wanted = self.contention.rival.is_some() || self.state.is_contending();
        // Looks come closer together as the predicted end nears, and further apart once it is past.
        let paced =
            |min_ns| (queue.runnable_ns.max(queue.overdue_ns) / 8).clamp(min_ns, TUNING.backlog_ns);
        let pause_ns = match self.state {
            _ if !self.is_enforcing => TUNING.period_ns,
            State::Draining => paced(TUNING.drain_poll_ns),
            _ if is_lease_wanted && self.activity.may_be_polling(now) => TUNING.preemption_ns,
            State::Holding if self.contention.rival.is_some() => paced(TUNING.preemption_ns),
            _ => TUNING.slice_ns,
        };
        // Uneven, so that probes don't fall in step with the driver's slices.
        let probe_ns = self.wants_probes().then(|| jittered(TUNING.preemption_ns, now));
        Some(now + pause_ns.min(probe_ns.unwrap_or(Ns::MAX)))
    }

    /// Bills what has run since the last step.
    pub(crate) fn observe(
        &mut self,
        shared: &impl SharedState,
        driver: &mut impl Driver,
        now: Ns,
        trigger: Trigger,
    ) {
        let me = shared.me();
        self.contention = Contention::read(shared, now);
        me.follow_entitlement(shared, self.contention.min_vtime, now);
        let was_busy = self.tracker.queue.is_busy;
        self.tracker.poll(driver, &self.contention, now, trigger);
        let queue = self.tracker.queue;
        let had_work = was_busy || queue.is_busy || !self.tracker.bills.is_empty();
        let elapsed_ns = (now - std::mem::replace(&mut self.stepped_at, now)).max(0);
        self.charge(shared, now, elapsed_ns);
        self.activity.pass_time(now, elapsed_ns, queue, had_work, self.shared_until());
        if self.activity.held_launches > 0
            && matches!(self.state, State::Waiting | State::Throttled)
        {
            shared.add(Word::Throttled(me.slot), elapsed_ns);
        }
    }

    /// Until when anyone else may have had the GPU, in the table or not.
    pub(crate) fn shared_until(&self) -> Ns {
        self.contention.others_busy_until.max(self.tracker.unmanaged_until)
    }

    /// Moves to the state that the situation calls for, and takes or passes on the lease.
    pub(crate) fn decide(&mut self, shared: &impl SharedState, driver: &mut impl Driver, now: Ns) {
        let me = shared.me();
        self.activity.follow_queue(now, &self.tracker, self.next_launch_ns);
        // A tenant's speed is at least its part of the GPU's time, which counts all its processes.
        let reservation = shared.payers().map(Peer::reservation).fold(1.0, f64::min);
        self.lag_ns = self.activity.progress.lag_ns(now, reservation).min(unspent_ns(shared, now));
        publish_borrowing(shared, now);
        self.is_lagging = self.lag_ns > if self.is_lagging { 0 } else { TUNING.period_ns };

        self.limit_credit_ns =
            shared.payers().filter_map(|it| it.limit_credit_ns(shared, now)).min();
        if self.limit_credit_ns.is_some_and(|credit_ns| credit_ns < TUNING.limit_burst_ns / 2) {
            self.near_limit_at = now;
        }
        let is_limited = self.limit_credit_ns.is_some();
        // Siblings that overlap would be billed for each other, which matters under a limit or
        // when they have amounts of their own.
        let has_own_amounts = is_limited || !shared.subtenants().is_empty();
        let is_gpu_shared = self.contention.has_high_priority_neighbour
            || self.contention.neighbours.has(Status::ACTIVE)
            || self.contention.has_sibling_in_subtenant
            || (has_own_amounts && self.contention.processes() > 1);
        self.is_enforcing = is_gpu_shared || is_limited;

        if me.entitlement.is_enforced {
            self.arbitrate(shared, now, is_gpu_shared && self.needs_lease(shared, now));
        } else {
            let delay_ns = shared.payers().map(|payer| payer.waive_limit(shared, now)).max();
            shared.add(Word::Throttled(me.slot), delay_ns.unwrap_or(0));
            self.limit_credit_ns = None;
            self.arbitrate(shared, now, false);
        }
        self.publish_work(shared, now);
        self.tracker.probe(driver, now, self.wants_probes());
    }

    fn needs_lease(&self, shared: &impl SharedState, now: Ns) -> bool {
        let (me, queue) = (shared.me(), self.tracker.queue);
        let idle_ns = self.activity.idle_ns(now, &self.tracker);
        // It starts only with enough credit for a quantum, or the GPU would change hands all the time.
        let is_request = (self.activity.blocked_threads > 0
            || queue.runnable_ns > TUNING.slice_ns / 2)
            && self.share_credit_ns(shared, now)
                > TUNING.min_quantum_ns.min(scale(TUNING.round_ns, me.share()));
        let is_urgent = me.entitlement.priority == Priority::High
            && (is_request || self.state.is_contending())
            && idle_ns <= TUNING.preemption_ns
            && unspent_ns(shared, now) > 0;
        // A lagging process keeps the GPU through its pauses, or it would wait for it after each.
        let anticipates = (self.is_lagging || self.status().has(Status::FAVOURED))
            && (queue.is_busy || idle_ns < TUNING.lease_ns);
        (self.activity.is_saturating || is_urgent || anticipates)
            && !self.is_launch_too_long(shared, now)
    }

    fn arbitrate(&mut self, shared: &impl SharedState, now: Ns, needs_lease: bool) {
        let (me, Contention { rival, min_vtime, .. }) = (shared.me(), self.contention);
        let mut has_lease = Lease::read(shared).holder() == Some(me.slot);
        // The lease may change hands twice: a vacant one may be taken, and found to be of no use.
        for _ in 0..3 {
            self.enter_next_state(shared, now, needs_lease, has_lease);
            // Published before the lease is read. One who leaves reads statuses after vacating it,
            // so a newcomer either is offered the lease or finds it vacant.
            let status = self.status();
            status.publish(shared, now);
            let (lease, had_lease) = (Lease::read(shared), has_lease);
            has_lease = if lease.holder() != Some(me.slot) {
                let me = || Contender::new(shared, me, status, min_vtime, now);
                self.state.is_contending()
                    && lease.end(now).is_none()
                    && lease.fill(shared, me(), rival, now)
            } else if self.state.has_lease() || !had_lease {
                lease.renew(shared, now)
            } else {
                return lease.release(shared, rival, now);
            };
            if has_lease == had_lease {
                return;
            }
        }
    }

    fn enter_next_state(
        &mut self,
        shared: &impl SharedState,
        now: Ns,
        needs_lease: bool,
        has_lease: bool,
    ) {
        if has_lease && !self.state.has_lease() {
            self.quantum_began_at = now;
        }
        let is_enforced = shared.me().entitlement.is_enforced;
        let window_ns = match has_lease && needs_lease {
            _ if !is_enforced => Ns::MAX,
            _ if self.is_launch_too_long(shared, now) => 0,
            true => self.holder_window_ns(shared, now),
            false => self.opportunistic_window_ns(shared, now),
        };
        let queue = self.tracker.queue;
        // A rank that is still in its quantum may need our launches to finish its own.
        let awaits_ranks = self.contention.ranks.has(Status::IN_QUANTUM)
            && (self.state != State::Draining || now - self.entered_at < 2 * TUNING.min_quantum_ns);
        let state = State::next(Inputs {
            has_lease,
            needs_lease,
            is_window_open: window_ns > 0,
            is_over_limit: self.is_over_limit(),
            can_drain: (queue.is_running && queue.overdue_ns < TUNING.period_ns) || awaits_ranks,
        });
        if state != self.state {
            (self.state, self.entered_at) = (state, now);
            if !state.may_launch() {
                self.tracker.close_fast_paths();
            }
        }
        self.window_ns =
            if is_enforced { window_ns.min(self.depth_ns(shared, now)) } else { Ns::MAX };
    }

    pub(crate) fn is_over_limit(&self) -> bool {
        self.limit_credit_ns.is_some_and(|credit_ns| credit_ns <= 0)
    }

    /// Whether its limit is what slows it, so that measuring closely costs it nothing.
    pub(crate) fn is_near_limit(&self) -> bool {
        self.stepped_at - self.near_limit_at < TUNING.credit_ns
    }

    fn wants_probes(&self) -> bool {
        // A process that runs without the lease can come back at any moment.
        let lately_ns = if self.contention.has_opportunistic_peer { TUNING.period_ns } else { 0 };
        self.is_enforcing
            && self.tracker.queue.is_running
            && (self.state.is_contending() || self.activity.is_saturating || self.is_near_limit())
            && self.shared_until() > self.stepped_at - lately_ns
    }

    pub(crate) fn status(&self) -> Status {
        let Self { state, contention, activity, .. } = self;
        let queue = self.tracker.queue;
        let is_nearly_lagging = (self.lag_ns > -TUNING.period_ns && !state.is_contending())
            || (activity.is_saturating && self.is_near_limit());
        let is_backlogged = activity.is_saturating
            && self.stepped_at - activity.drained_at > TUNING.backlog_ns
            && !queue.has_transfers;
        let is_in_quantum = match state {
            State::Holding => self.is_lagging || contention.rival.is_some(),
            _ => *state == State::Draining && queue.is_running,
        };
        // A process that falls far behind by following its leader may be no rank of a job.
        let is_deferred = contention.leader.has(Status::HELD) && self.lag_ns < TUNING.max_depth_ns;
        let is_favoured =
            contention.leader.has(Status::IN_QUANTUM) && !contention.leader.has(Status::HELD);
        // A lag is an estimate, and a rank's includes its spinning. Beside a backlog, whose lag is
        // exact, virtual time decides instead.
        let is_starved = self.lag_ns > TUNING.round_ns
            && !contention.ranks.has(Status::CONTENDING)
            && !contention.neighbours.has(Status::BACKLOGGED);
        Status::ACTIVE
            .with(Status::CONTENDING, state.is_contending())
            .with(Status::LAGGING, self.is_lagging)
            .with(Status::STARVED, is_starved)
            .with(Status::NEARLY_LAGGING, is_nearly_lagging)
            .with(Status::SATURATING, activity.is_saturating)
            .with(Status::BACKLOGGED, is_backlogged)
            .with(Status::STUCK, queue.is_stuck())
            .with(Status::IN_QUANTUM, is_in_quantum)
            .with(Status::HELD, !state.may_launch() && !self.is_over_limit())
            .with(Status::FAVOURED, is_favoured)
            .with(Status::DEFERRED, is_deferred)
    }

    pub(crate) fn publish_work(&self, shared: &impl SharedState, now: Ns) {
        let busy_until = match self.tracker.queue.is_running {
            true => now + TUNING.lease_ns,
            false => self.tracker.ended_at.max(self.activity.launched_at).min(now),
        };
        shared.store(Word::BusyUntil(shared.me().slot), busy_until.cast_unsigned());
    }
}
