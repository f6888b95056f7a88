//! One process's part in sharing one GPU: a step brings the charges, the state and the lease up to
//! date. [`admission`](crate::admission) then says what a launch may do.

use crate::lease::Lease;
use crate::progress::Progress;
use crate::state::Situation;
use crate::survey::{Class, Contender, Survey};
use crate::tracker::{Occasion, Tracker};
use crate::*;
use gpufrac_policy::Priority;
use std::sync::Arc;

pub struct Scheduler {
    pub(crate) state: State,
    pub(crate) tracker: Tracker,
    pub(crate) survey: Survey,
    progress: Progress,
    stepped_at: Ns,
    /// A share or a limit depends on this process just now.
    pub(crate) is_enforcing: bool,
    /// How deep a stream's queue may be, and what the limit allows.
    pub(crate) room_ns: Ns,
    pub(crate) limit_credit_ns: Option<Ns>,
    /// When its turn began, while it holds the lease.
    turn_began_at: Ns,
    /// Its queue is not running dry, or only for moments.
    pub(crate) is_saturating: bool,
    is_owed: bool,
    lag_ns: Ns,
    /// When it last came back from a pause, and the GPU time billed since its queue was last empty.
    burst_began_at: Ns,
    batch_ns: Ns,
    batch_began_at: Ns,
    drained_at: Ns,
    handover_ns: Ns,
    anticipation_ns: Ns,
    preempting_since: Ns,
    pub(crate) transfer_at: Ns,
    near_limit_at: Ns,
    total: Ns, // DEBUG
    draining_since: Ns,
    /// A token bucket for what it costs a neighbour that is owed time: the instant spent up to.
    intruded_until: Ns,
    /// What was billed too much for unfinished work, to be taken off the next bills.
    refund_ns: Ns,
    /// Threads that are waiting for results, since when, and when the last of them came back.
    blocked_threads: u32,
    blocked_since: Ns,
    unblocked_at: Ns,
    /// Launches that are waiting for the scheduler.
    pub(crate) held_launches: u32,
    pub(crate) sampled_at: Ns,
    pub(crate) dependency_at: Ns,
    pub(crate) random: u64,
    pub(crate) launched_at: Ns,
    pub(crate) next_launch_ns: Ns,
}

impl Scheduler {
    pub fn new(now: Ns) -> Self {
        let long_ago = now - SECOND;
        let mut tracker = Tracker::default();
        tracker.outsider_seen_at = long_ago;
        Self {
            state: State::Free,
            tracker,
            survey: Survey::default(),
            progress: Progress::new(now),
            stepped_at: now,
            is_enforcing: false,
            room_ns: 0,
            limit_credit_ns: None,
            turn_began_at: now,
            is_saturating: false,
            is_owed: false,
            lag_ns: 0,
            burst_began_at: now,
            batch_ns: 0,
            batch_began_at: now,
            drained_at: now,
            handover_ns: 0,
            anticipation_ns: TUNING.backlog_ns,
            preempting_since: now,
            transfer_at: long_ago,
            near_limit_at: long_ago,
            total: 0, // DEBUG
            draining_since: now,
            intruded_until: long_ago,
            refund_ns: 0,
            blocked_threads: 0,
            blocked_since: now,
            unblocked_at: long_ago,
            held_launches: 0,
            sampled_at: long_ago,
            dependency_at: long_ago,
            random: now.cast_unsigned(),
            launched_at: long_ago,
            next_launch_ns: 0,
        }
    }

    pub fn debug(&self) -> String { let q = self.tracker.queue; format!("{:?} sat{} owed{} | run{} busy{} left {} over {} room {} lag {} held {} blk {} lim {:?} rl {:?} billed {}", self.state, self.is_saturating as u8, self.is_owed as u8, q.is_running as u8, q.is_busy as u8, q.left_ns / 1000, q.overdue_ns / 1000, self.room_ns / 1000, self.lag_ns / 1000000, self.held_launches, self.blocked_threads, self.limit_credit_ns.map(|c| c / 1000), self.survey.rival_lead_ns.map(|c| c / 1000000), self.total / 1000) } // DEBUG
    pub fn state(&self) -> State {
        self.state
    }

    /// Whether it wants to hear of the program's waits, through [`Self::block`].
    pub fn is_enforcing(&self) -> bool {
        self.is_enforcing
    }

    pub fn prices(&self) -> Arc<Prices> {
        Arc::clone(&self.tracker.estimator.prices)
    }

    /// The id is good until the stream or its context is closed. The tally may then be used again.
    pub fn open_stream(&mut self, context: ContextId, tally: Arc<Tally>, now: Ns) -> StreamId {
        self.tracker.open(context, tally, now)
    }

    pub fn close_stream(&mut self, stream: StreamId, now: Ns) {
        self.tracker.close(stream, now);
    }

    /// The context is gone, and its streams and events with it.
    pub fn close_context(&mut self, context: ContextId, now: Ns) {
        self.tracker.close_context(context, now);
    }

    /// A thread starts to wait for results.
    pub fn block(&mut self, shared: &impl SharedState, driver: &mut impl Driver, now: Ns) {
        self.tracker.collect(now);
        if self.blocked_threads == 0 {
            self.blocked_since = now;
        }
        self.blocked_threads += 1;
        if shared.me().terms.priority == Priority::High && !off(28) {
            self.review(shared, driver, now);
        }
    }

    /// It has them. It had waited `since` then.
    pub fn unblock(&mut self, shared: &impl SharedState, driver: &mut impl Driver, since: Ns, now: Ns) {
        // A wait this short holds neither a neighbour's slice nor a kernel that matters.
        if now - since > TUNING.switch_ns || self.state == State::Draining || off(3) {
            self.observe(shared, driver, now, Occasion::Unblocked(since));
            self.unblocked_at = now;
            self.decide(shared, driver, now);
        }
        self.progress.end_wait();
        self.blocked_threads -= 1;
        (self.blocked_since, self.unblocked_at) = (now, now);
    }

    /// To be called at [`Self::next_review`], unless another call has moved that on.
    pub fn review(&mut self, shared: &impl SharedState, driver: &mut impl Driver, now: Ns) {
        self.observe(shared, driver, now, Occasion::Timer);
        self.decide(shared, driver, now);
    }

    /// `None` while there is nothing to look after.
    pub fn next_review(&self) -> Option<Ns> {
        let queue = self.tracker.queue;
        let paced_ns = queue.runnable_ns.max(queue.overdue_ns) / 8;
        let pause_ns = if !self.tracker.has_streams_to_poll() && !self.state.is_contending() {
            return None;
        } else if !self.is_enforcing {
            TUNING.lease_ns / 2
        } else if self.state == State::Draining {
            paced_ns.clamp(TUNING.drain_poll_ns, TUNING.backlog_ns)
        } else if self.state == State::Holding && self.survey.rival.is_some() && !self.is_owed {
            paced_ns.clamp(TUNING.preemption_ns, TUNING.backlog_ns)
        } else if self.stepped_at - self.unblocked_at > TUNING.round_ns
            && self.blocked_threads == 0
            && self.held_launches == 0
            && self.stepped_at - self.drained_at < TUNING.period_ns
            && !off(4)
        {
            // It may be waiting in a way that passes no hook.
            TUNING.probe_ns
        } else {
            TUNING.slice_ns
        };
        let probing_ns = if self.wants_probes(self.stepped_at) { TUNING.probe_ns * 3 / 4 + (scatter(self.stepped_at.cast_unsigned()) >> 32).cast_signed() % (TUNING.probe_ns / 2) } else { Ns::MAX };
        Some(self.stepped_at + pause_ns.min(probing_ns))
    }

    /// Bills what has run since the last step.
    pub(crate) fn observe(
        &mut self,
        shared: &impl SharedState,
        driver: &mut impl Driver,
        now: Ns,
        occasion: Occasion,
    ) {
        let me = shared.me();
        self.survey = Survey::take(shared, now);
        me.follow_terms(shared, self.survey.min_vtime, now);
        let was_busy = self.tracker.queue.is_busy;
        self.tracker.poll(driver, &self.survey, now, occasion);
        let was_busy = was_busy || self.tracker.queue.is_busy || !self.tracker.bills.is_empty();
        let elapsed_ns = (now - self.stepped_at).max(0);
        self.charge(shared, now, elapsed_ns);
        self.stepped_at = now;
        if self.tracker.queue.is_busy {
            self.progress.expect_work(self.tracker.queue.began_at);
        }

        let is_shared = self.is_shared_since(self.drained_at.min(self.blocked_since));
        if self.held_launches > 0 {
            self.progress.stall(elapsed_ns);
            if matches!(self.state, State::Waiting | State::Throttled) {
                shared.add(Word::Throttled(me.slot), elapsed_ns);
            }
        } else if self.blocked_threads > 0 && was_busy && is_shared {
            self.progress.wait(self.blocked_since, now);
        } else if self.tracker.queue.is_busy && is_shared && !off(5) {
            // A full queue blocks launches inside the driver, where no hook sees it.
            self.progress.stall((self.progress.lateness_ns(now) - TUNING.round_ns).max(0));
        }
    }

    /// Whether anyone else may have had the GPU since `time`.
    fn is_shared_since(&self, time: Ns) -> bool {
        let outsiders_until = self.tracker.outsider_seen_at + TUNING.credit_ns;
        self.survey.others_busy_until.max(outsiders_until) > time
    }

    fn charge(&mut self, shared: &impl SharedState, now: Ns, elapsed_ns: Ns) {
        let (me, survey) = (shared.me(), &self.survey);
        let (mut gpu_ns, mut whole_ns, mut launches, mut started_at) = (0, 0, 0, now);
        for bill in self.tracker.bills.drain(..) {
            self.progress.add_work(&bill);
            self.batch_ns += bill.gpu_ns;
            (gpu_ns, launches) = (gpu_ns + bill.gpu_ns, launches + bill.launches);
            (whole_ns, started_at) = (whole_ns.max(bill.whole_ns), started_at.min(bill.started_at));
        }
        let owed_ns = gpu_ns.min(now - started_at) - self.refund_ns;
        (gpu_ns, self.refund_ns) = (owed_ns.max(0), (-owed_ns).max(0));
        self.total += gpu_ns; // DEBUG
        // Each time that we get the GPU costs two switches. A backlogged rival keeps it for a
        // slice, and any other may lose it after each kernel.
        let switches_ns = survey.rival.map_or(0, |rival| {
            let turnover_ns = match rival.status.has(Status::BACKLOGGED) {
                true => TUNING.slice_wait_ns(1),
                false => TUNING.preemption_ns,
            };
            let visits = (launches as f64).min((now - started_at) as f64 / turnover_ns as f64);
            scale(TUNING.preemption_ns, visits)
        });
        let absent_ns = self.tracker.take_absent_ns(now) + std::mem::take(&mut self.handover_ns);
        let taken_ns = if !self.state.has_lease() {
            gpu_ns + switches_ns * i64::from(!off(48))
        } else if self.tracker.is_probed(now - elapsed_ns) {
            // The holder pays for keeping the others off, through its own pauses too.
            (elapsed_ns - absent_ns).min(TUNING.lease_ns)
        } else {
            elapsed_ns.min(TUNING.lease_ns) / (1 + survey.saturating_crowd) - absent_ns.min(elapsed_ns + TUNING.switch_ns)
        };
        if taken_ns != 0 {
            me.charge_vtime(shared, survey.min_vtime, taken_ns, survey.rival_lead_ns);
        }
        let spent_ns = if me.terms.priority == Priority::High && !off(49) { taken_ns } else { gpu_ns };
        if spent_ns > 0 {
            me.charge_share(shared, now, spent_ns, whole_ns + if survey.rival.is_some() { self.turn_ns(me) } else { TUNING.min_turn_ns });
        }
        if gpu_ns > 0 {
            shared.add(Word::GpuTime(me.slot), gpu_ns);
            me.charge_limit(shared, started_at, gpu_ns);
        }
        if self.protected_rival().is_some() && !self.state.has_lease() {
            self.intruded_until = self.intruded_until.max(now - TUNING.round_ns)
                + scale(gpu_ns + switches_ns, me.share().recip()).min(TUNING.round_ns);
        }
    }

    /// The next in line, if it is due the GPU whatever the leads.
    fn protected_rival(&self) -> Option<Contender> {
        self.survey.rival.filter(|rival| rival.rank.class < Class::Ordinary && (rival.tenant != self.survey.tenant || off(38)))
    }

    pub(crate) fn note_launch_behind(&mut self, now: Ns) {
        let since = self.tracker.queue.submitted_at;
        let alone_ns = self.progress.position(now) - self.batch_began_at;
        if alone_ns > TUNING.backlog_ns && !off(46) {
            let batch_ns = std::mem::take(&mut self.batch_ns);
            self.batch_began_at += alone_ns;
            self.is_saturating = 4 * batch_ns > 3 * alone_ns;
        }
        if now - since > TUNING.slice_ns && self.unblocked_at < since && self.blocked_threads == 0 && self.is_shared_since(since) && !off(37) {
            self.progress.wait(since, now);
            self.progress.end_wait();
        }
    }

    /// A launch has found all the queues empty.
    pub(crate) fn note_relaunch(&mut self, now: Ns) {
        let Tracker { ended_at, submitted_at, .. } = self.tracker;
        let was_quiet = ended_at > submitted_at + TUNING.switch_ns;
        let (ended_at, submitted_at) = if was_quiet && self.tracker.is_end_vague && !off(29) { (now.min(ended_at + TUNING.probe_ns), submitted_at) } else { (ended_at, submitted_at) };
        let has_blocked = self.unblocked_at > submitted_at;
        let gap_ns = now - if has_blocked { ended_at.max(self.unblocked_at) } else { ended_at };
        // The host fell silent, and spoke again soon after its results came. So it waited for them.
        if !has_blocked && gap_ns < self.progress.lateness_ns(ended_at) && self.is_shared_since(submitted_at) && !off(6) {
            self.progress.wait(submitted_at - TUNING.probe_ns * i64::from(was_quiet), ended_at);
            self.progress.end_wait();
        }
        if has_blocked && !off(36) {
            self.progress.catch_up(self.unblocked_at, 0);
        }
        self.drained_at = now;
        let alone_ns = self.progress.position(now) - self.batch_began_at;
        if alone_ns > TUNING.slice_ns / 2 || gap_ns > TUNING.preemption_ns {
            let batch_ns = std::mem::take(&mut self.batch_ns);
            self.batch_began_at += alone_ns;
            self.is_saturating = gap_ns <= TUNING.preemption_ns && 4 * batch_ns > 3 * alone_ns && !off(7);
        }
        if !self.is_saturating {
            self.burst_began_at = now;
        }
    }

    /// Moves to the state that the situation calls for, and takes or passes on the lease.
    pub(crate) fn decide(&mut self, shared: &impl SharedState, driver: &mut impl Driver, now: Ns) {
        let (me, survey, queue) = (shared.me(), self.survey, self.tracker.queue);
        let idle_ns = match self.held_launches > 0 || queue.is_running {
            true => 0,
            false => now - self.tracker.ended_at.max(self.launched_at).max(self.unblocked_at),
        };
        let is_backlogged = (queue.runnable_ns + self.next_launch_ns).max(queue.overdue_ns * i64::from(queue.is_running)) > TUNING.backlog_ns;
        self.is_saturating = (self.is_saturating || is_backlogged)
            && idle_ns <= TUNING.preemption_ns
            && (queue.is_dense || !queue.is_busy || off(24));

        let reservation = me.reservation() / (1 + survey.active_siblings) as f64;
        self.lag_ns = self.progress.lag_ns(now, reservation).min(me.unspent_ns(shared, now));
        self.is_owed = self.lag_ns > if self.is_owed { 0 } else { TUNING.period_ns } && !off(8);

        self.limit_credit_ns = me.limit_credit_ns(shared, now);
        if !me.terms.is_enforced && self.limit_credit_ns.is_some() {
            shared.add(Word::Throttled(me.slot), me.waive_limit(shared, now));
        }
        if self.limit_credit_ns.is_some_and(|credit_ns| credit_ns < TUNING.limit_burst_ns / 2) {
            self.near_limit_at = now;
        }
        if queue.has_transfers { self.transfer_at = now; }
        let is_limited = self.limit_credit_ns.is_some();
        let has_neighbours = survey.has_high_priority_neighbour
            || survey.neighbours.has(Status::ACTIVE);
        // Siblings that overlap would be billed for each other, which matters under a limit.
        let has_company = has_neighbours || (is_limited && survey.active_siblings > 0);
        self.is_enforcing = has_company || is_limited;

        let is_urgent = me.terms.priority == Priority::High && (queue.is_running && self.blocked_threads > 0 || self.state.is_contending() && idle_ns <= TUNING.preemption_ns) && me.unspent_ns(shared, now) > 0;
        let needs_lease = me.terms.is_enforced
            && has_company
            && !self.is_too_long(shared, now)
            && (self.is_saturating || is_urgent || ((self.is_owed || survey.leader.has(Status::HOLDING) && !off(42)) && (queue.is_running || (queue.is_busy || idle_ns < if off(50) { TUNING.lease_ns } else { self.anticipation_ns }) && (!survey.siblings.has(Status::CONTENDING) || off(38)))));
        let mut has_lease = Lease::read(shared).holder() == Some(me.slot);
        // The lease may change hands twice: a vacant one may be taken, and found to be of no use.
        for _ in 0..3 {
            self.enter(shared, now, needs_lease, has_lease);
            // Published before the lease is read. One who leaves reads statuses after vacating it,
            // so a newcomer either is offered the lease or finds it vacant.
            let status = self.status();
            status.publish(shared, now);
            let lease = Lease::read(shared);
            let had_lease = has_lease;
            has_lease = if lease.holder() != Some(me.slot) {
                let me = || Contender::new(shared, me, status, survey.min_vtime, now);
                self.state.is_contending()
                    && lease.end(now).is_none()
                    && lease.fill(shared, me(), survey.rival, now)
            } else if self.state.has_lease() || !had_lease {
                lease.renew(shared, now)
            } else {
                lease.release(shared, survey.rival, now);
                break;
            };
            if has_lease == had_lease {
                break;
            }
        }
        self.publish_work(shared, now);
        self.tracker.probe(driver, now, self.wants_probes(now));
    }

    fn enter(&mut self, shared: &impl SharedState, now: Ns, needs_lease: bool, has_lease: bool) {
        if has_lease && !self.state.has_lease() {
            self.turn_began_at = now;
            if !off(39) { self.handover_ns = TUNING.switch_ns; }
            if self.state == State::Preempting { self.anticipation_ns = (2 * (now - self.preempting_since)).clamp(TUNING.backlog_ns, TUNING.lease_ns); }
        }
        let is_enforced = shared.me().terms.is_enforced;
        let share_room_ns = match has_lease && needs_lease {
            _ if !is_enforced => Ns::MAX,
            _ if self.is_too_long(shared, now) => 0,
            true => self.holders_room_ns(shared, now),
            false => self.guests_room_ns(shared, now),
        };
        let queue = self.tracker.queue;
        if self.state != State::Draining {
            self.draining_since = now;
        }
        let state = State::next(Situation {
            has_lease,
            needs_lease,
            has_room: share_room_ns > 0,
            is_over_limit: is_enforced && self.limit_credit_ns.is_some_and(|credit| credit <= 0),
            can_drain: (queue.is_running && queue.overdue_ns < TUNING.period_ns) || (queue.left_ns > 0 && queue.overdue_ns < TUNING.slice_ns && !off(45))
                || (self.survey.ranks.has(Status::HOLDING.with(Status::RUNNING, true)) && self.survey.ranks.has(Status::HOLDING.with(Status::DRAINING, true)) && now - self.draining_since < 2 * TUNING.min_turn_ns && !off(27)),
        });
        if self.state.may_launch() && !state.may_launch() {
            self.tracker.close_tallies();
        }
        if self.state != State::Preempting { self.preempting_since = now; }
        self.state = state;
        self.room_ns = match is_enforced {
            true => share_room_ns.min(self.depth_ns(shared, now)),
            false => Ns::MAX,
        };
    }

    /// What the tenant has earned of its share and not spent, in GPU time.
    fn share_credit_ns(&self, shared: &impl SharedState, now: Ns) -> Ns {
        let me = shared.me();
        scale(me.unspent_ns(shared, now), me.share()) / (1 + self.survey.active_siblings)
    }

    /// The GPU time after which the tenant would be level with its nearest rival.
    fn headroom_ns(&self, shared: &impl SharedState) -> Option<Ns> {
        let (me, survey) = (shared.me(), &self.survey);
        Some(scale(survey.rival_lead_ns? - me.lead_ns(shared, survey.min_vtime), me.share()))
    }

    fn turn_ns(&self, me: Peer) -> Ns {
        let part = me.share() / (me.share() + self.survey.rival_shares);
        (scale(TUNING.round_ns, part) / (1 + self.survey.active_siblings)).max(TUNING.min_turn_ns)
    }

    /// How much more the holder may run before the lease is another's.
    fn holders_room_ns(&self, shared: &impl SharedState, now: Ns) -> Ns {
        let (me, survey) = (shared.me(), &self.survey);
        let Some(rival) = survey.rival else { return Ns::MAX };
        let rank = Contender::new(shared, me, self.status(), survey.min_vtime, now).rank;
        let turn_left_ns = self.turn_ns(me) - (now - self.turn_began_at);
        let cuts_in = rival.status.has(Status::PREEMPTING.with(Status::FAVOURED, true).with(Status::PRESSED, true)) && rival.tenant != me.tenant && !off(9)
            || rival.rank.class == Class::Urgent && rank.class != Class::Urgent;
        let status = self.status();
        match rival.rank.class.cmp(&rank.class) {
            _ if status.has(Status::DEFERRED) && rival.rank < rank => 0,
            _ if status.has(Status::FAVOURED) && rank < rival.rank => turn_left_ns.max(TUNING.slice_ns / 2),
            _ if cuts_in && rival.rank < rank => 0,
            std::cmp::Ordering::Less => turn_left_ns,
            _ if rival.tenant == me.tenant && rival.rank.class == rank.class => turn_left_ns,
            std::cmp::Ordering::Equal => {
                turn_left_ns.max(scale(rival.rank.lead_ns - rank.lead_ns, me.share()))
            }
            std::cmp::Ordering::Greater => {
                turn_left_ns.max(self.share_credit_ns(shared, now)).max(TUNING.backlog_ns)
            }
        }
    }

    /// How much a process may queue without the lease.
    fn guests_room_ns(&self, shared: &impl SharedState, now: Ns) -> Ns {
        let me = shared.me();
        let credit_ns = self.share_credit_ns(shared, now);
        if self.survey.rival.is_none() || !self.is_enforcing {
            Ns::MAX
        } else if self.status().has(Status::DEFERRED) && !off(42) {
            0
        } else if self.protected_rival().is_some() && !off(11) {
            let is_burst = !self.is_saturating || now - self.burst_began_at < TUNING.credit_ns;
            let is_urgent = me.terms.priority == Priority::High;
            if self.intruded_until < now && is_burst && (!self.is_owed || is_urgent || off(34)) { credit_ns.min(TUNING.backlog_ns) } else { 0 }
        } else if self.is_saturating {
            // A burst need not wait for the lease. Work that goes on and on takes turns.
            if now - self.burst_began_at < TUNING.credit_ns && !off(10) && (!self.is_near_limit() || off(44)) && (!self.survey.ranks.has(Status::CONTENDING) || off(51)) { credit_ns } else { 0 }
        } else if me.terms.priority == Priority::Low && self.survey.rival_lead_ns.is_some() {
            credit_ns
        } else {
            self.headroom_ns(shared).map_or(Ns::MAX, |it| credit_ns.max(it + self.turn_ns(me)))
        }
    }

    /// How deep a queue may be, whoever's turn it is. Submitted work can't be taken back.
    fn depth_ns(&self, shared: &impl SharedState, now: Ns) -> Ns {
        let survey = &self.survey;
        let depth_ns = if survey.has_high_priority_neighbour && !self.is_owed {
            TUNING.slice_ns / 5
        } else if survey.ranks.has(Status::CONTENDING) && survey.rival.is_some() && !off(35) {
            TUNING.backlog_ns
        } else if survey.neighbours.has(Status::PRESSED) && !off(12) {
            // Credit buys depth. Borrowed time comes in small pieces.
            self.share_credit_ns(shared, now).max(TUNING.backlog_ns)
        } else {
            TUNING.max_depth_ns / (1 + survey.active_siblings)
        };
        let allowed_ns = match self.limit_credit_ns {
            // A kernel that grows then costs little before it is noticed.
            Some(credit_ns) if credit_ns < TUNING.limit_burst_ns * 3 / 4 && !off(13) => credit_ns.min(TUNING.backlog_ns),
            Some(credit_ns) => credit_ns / 2 / (1 + survey.active_siblings),
            None => TUNING.max_depth_ns,
        };
        depth_ns.min(allowed_ns)
    }

    /// The limit is what slows it, so measuring closely costs it nothing.
    pub(crate) fn is_near_limit(&self) -> bool {
        self.stepped_at - self.near_limit_at < TUNING.credit_ns
    }

    fn wants_probes(&self, now: Ns) -> bool {
        (self.state.is_contending() || self.is_saturating || self.is_near_limit() || self.tracker.queue.overdue_ns > 0 && !off(33))
            && self.is_enforcing
            && (self.tracker.queue.is_running || self.is_near_limit() && self.state.may_launch() && !off(47))
            && self.is_shared_since(now - TUNING.period_ns * i64::from(self.has_light_company()))
            && !off(14)
    }

    /// Whether others launch without the lease, and so can take the GPU at any moment.
    fn has_light_company(&self) -> bool {
        self.survey.has_guests
    }

    pub(crate) fn is_stuck(&self) -> bool {
        self.tracker.queue.overdue_ns > TUNING.slice_ns / 2
    }

    fn status(&self) -> Status {
        let is_resting = self.is_saturating && self.is_near_limit() && !off(41);
        Status::ACTIVE
            .with(Status::CONTENDING, self.state.is_contending())
            .with(Status::PREEMPTING, self.state == State::Preempting)
            .with(Status::OWED, self.is_owed)
            .with(Status::PRESSED, (self.lag_ns > -TUNING.period_ns && !self.state.is_contending()) || is_resting)
            .with(Status::SATURATING, self.is_saturating)
            .with(Status::BACKLOGGED, self.is_saturating && self.stepped_at - self.drained_at > TUNING.backlog_ns && !self.tracker.queue.has_transfers)
            .with(Status::HOLDING, self.state == State::Holding && (self.is_owed || self.survey.rival.is_some()))
            .with(Status::HELD, !self.state.may_launch() && self.limit_credit_ns.is_none_or(|c| c > 0))
            .with(Status::DRAINING, self.state == State::Draining)
            .with(Status::FAVOURED, self.survey.leader.has(Status::HOLDING) && !off(26))
            .with(Status::DEFERRED, self.survey.leader.has(Status::HELD) && self.lag_ns < 2 * TUNING.round_ns && !off(26))
            .with(Status::RUNNING, self.tracker.queue.is_running && self.state == State::Draining)
            .with(Status::STUCK, self.is_stuck())
    }

    pub(crate) fn publish_work(&self, shared: &impl SharedState, now: Ns) {
        let word = Word::BusyUntil(shared.me().slot);
        if self.tracker.queue.is_running {
            shared.store(word, (now + TUNING.lease_ns).cast_unsigned());
        } else {
            let ended_at = self.tracker.ended_at.max(self.launched_at);
            shared.store(word, ended_at.min(now).cast_unsigned());
        }
    }
}
