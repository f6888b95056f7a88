//! All of one process's streams on one GPU, and its scheduler there.

use super::device::{Context, RelaxedCapture, Stream};
use super::kernels::{Estimates, Prices};
use super::lane::Lane;
use super::tally::{StreamKey, Tally};
use crate::gpu::Gpu;
use crate::session::Session;
use gpufrac_policy::compute::{
    Board, Cost, Coverage, MICROSECOND, MILLISECOND, Role, SECOND, Scheduler, Work,
};
use gpufrac_table::{Elsewhere, Seat, now_ns};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

/// How often work in flight is looked at when only the statistics depend on it.
const IDLE_REVIEW_NS: u64 = 50 * MILLISECOND;
/// The same under a limit, where a kernel that has grown must be noticed however it is waited for.
const LIMITED_REVIEW_NS: u64 = 2 * MILLISECOND;
/// The helper isn't woken to save less than this.
const WAKE_SLACK_NS: u64 = 100 * MICROSECOND;
/// A tenant that had work on another GPU this recently is using both.
const SPANNING_NS: u64 = SECOND;
const SPANNING_CHECK_NS: u64 = 10 * MILLISECOND;
/// A stream that has been unused this long is forgotten. Threads' own streams are never destroyed.
const FORGET_STREAM_NS: u64 = 30 * SECOND;

/// A list that only grows, so that it can be read without a lock.
#[derive(Default)]
pub struct Meters(OnceLock<&'static Meter>);

impl Meters {
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = &'static Meter> + use<> {
        std::iter::successors(self.0.get().copied(), |meter| meter.next.0.get().copied())
    }

    pub fn of(&self, session: &'static Session, gpu: &'static Gpu) -> &'static Meter {
        let meter = *self.0.get_or_init(|| Box::leak(Box::new(Meter::new(session, gpu))));
        if std::ptr::eq(meter.gpu, gpu) { meter } else { meter.next.of(session, gpu) }
    }
}

pub struct Meter {
    pub session: &'static Session,
    pub gpu: &'static Gpu,
    pub prices: Prices,
    /// A share or a limit depends on this process, so its synchronises and copies matter too.
    pub is_watchful: AtomicBool,
    pub polled_at: AtomicU64,
    /// Held across queries, which return at once, but never across a call that can block.
    state: Mutex<State>,
    next: Meters,
}

pub struct State {
    pub lanes: Vec<Lane>,
    spare_tallies: Vec<&'static Tally>,
    pub seat: Seat,
    pub scheduler: Scheduler,
    pub estimates: Estimates,
    coverage: Coverage,
    /// Threads that are waiting for results, and threads whose launch is waiting for us.
    pub blocked_threads: u32,
    pub waiting_threads: u32,
    pub launches_at_poll: u64,
    pub random: u64,
    elsewhere: Elsewhere,
    spans_gpus: bool,
    spanning_checked_at: u64,
    logged_role: Role,
    upkeep_at: u64,
    review_at: u64,
    helper_wakes_at: u64,
}

/// What a lane needs in order to account for its finished work.
pub struct Books<'a> {
    seat: &'a Seat,
    pub scheduler: &'a mut Scheduler,
    pub estimates: &'a mut Estimates,
    pub prices: &'a Prices,
    pub coverage: &'a mut Coverage,
    pub has_outsiders: bool,
}

impl Books<'_> {
    pub fn bill(&mut self, now: u64, cost: Cost, billed_ns: u64) {
        self.scheduler.bill(self.seat, now, cost, billed_ns);
    }
}

impl State {
    pub fn lane_of(&mut self, tally: &Tally) -> Option<&mut Lane> {
        self.lanes.iter_mut().find(|lane| std::ptr::eq(lane.tally, tally))
    }

    /// Drops the lanes that `is_gone` picks. What they had in flight is billed as predicted.
    pub fn drop_lanes(&mut self, now: u64, has_context: bool, is_gone: impl Fn(&Lane) -> bool) {
        for mut lane in self.lanes.extract_if(.., |lane| is_gone(lane)) {
            self.scheduler.prepay(&self.seat, now, lane.collect());
            let cost = lane.forget_work();
            self.scheduler.bill(&self.seat, now, cost, cost.likely_ns);
            lane.lose_stream();
            if has_context {
                lane.destroy_events();
            }
            self.spare_tallies.push(lane.tally);
        }
    }
}

impl Meter {
    fn new(session: &'static Session, gpu: &'static Gpu) -> Self {
        let seat = gpu.member.seat(None);
        if !seat.is_shared() {
            log_once!(
                Warn,
                "{} is scheduled by another version of gpufrac, so shares can't hold there",
                gpu.id
            );
        }
        let state = State {
            lanes: Vec::new(),
            spare_tallies: Vec::new(),
            seat,
            scheduler: Scheduler::default(),
            estimates: Estimates::default(),
            coverage: Coverage::default(),
            blocked_threads: 0,
            waiting_threads: 0,
            launches_at_poll: 0,
            random: now_ns(),
            elsewhere: gpu.member.elsewhere(),
            spans_gpus: false,
            spanning_checked_at: 0,
            logged_role: Role::default(),
            upkeep_at: 0,
            review_at: u64::MAX,
            helper_wakes_at: u64::MAX,
        };
        Self {
            session,
            gpu,
            prices: Prices::default(),
            is_watchful: AtomicBool::new(false),
            polled_at: AtomicU64::new(0),
            state: Mutex::new(state),
            next: Meters::default(),
        }
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// False while a context may be being destroyed, when no stream or event may be touched.
    pub fn is_open(&self) -> bool {
        self.session.compute.closing_contexts.load(SeqCst) == 0
    }

    /// The stream's tally, with a lane opened for it if need be.
    pub fn tally(
        &'static self,
        key: StreamKey,
        context: Context,
        stream: Stream,
    ) -> &'static Tally {
        let mut state = self.lock();
        if let Some(lane) = state.lanes.iter().find(|lane| lane.tally.key() == key) {
            return lane.tally;
        }
        let tally = state.spare_tallies.pop().unwrap_or_else(|| Tally::new(self));
        tally.assign(key);
        state.lanes.push(Lane::new(tally, context, stream, now_ns()));
        tally
    }

    pub fn refresh_seat(&self, state: &mut State) {
        if state.seat.is_current() {
            return;
        }
        let was_metered = state.seat.is_metered();
        state.seat = self.gpu.member.seat(Some(&state.seat));
        if state.seat.is_metered() && !was_metered {
            // Launches that were left alone were priced at nothing.
            self.prices.clear();
            state.lanes.iter().for_each(|lane| lane.tally.close());
        }
    }

    /// Bills what has finished, and says what is still in flight.
    pub fn observe(&self, state: &mut State, now: u64) -> Work {
        self.refresh_seat(state);
        if now.abs_diff(state.spanning_checked_at) > SPANNING_CHECK_NS {
            state.spanning_checked_at = now;
            state.spans_gpus = state.elsewhere.was_active(now.saturating_sub(SPANNING_NS));
        }
        let mut work = Work {
            is_blocked: state.blocked_threads > 0,
            spans_gpus: state.spans_gpus,
            ..Work::default()
        };
        let (is_open, _relaxed) = (self.is_open(), RelaxedCapture::new());
        // A stream that is capturing can't be queried, and any stream may join a capture.
        let may_query = self.is_watchful.load(Relaxed) && !self.session.compute.captures.are_open();
        let State { lanes, seat, scheduler, estimates, coverage, .. } = state;
        let has_outsiders = self.gpu.ledger.has_outsiders();
        let mut books =
            Books { seat, scheduler, estimates, prices: &self.prices, coverage, has_outsiders };
        for lane in lanes.iter_mut() {
            let cost = lane.collect();
            if cost.likely_ns > 0 {
                books.scheduler.prepay(seat, now, cost);
            }
            if is_open && lane.harvest(&mut books, now).is_err() {
                let cost = lane.forget_work();
                books.bill(now, cost, cost.likely_ns);
            }
            lane.look(now, may_query && is_open);
            let progress = lane.progress;
            work.is_parked |= progress.is_parked;
            if progress.is_running {
                work.is_running = true;
                work.left.likely_ns = work.left.likely_ns.max(progress.runnable.likely_ns);
                work.left.least_ns = work.left.least_ns.max(progress.runnable.least_ns);
                work.overdue_ns = work.overdue_ns.max(progress.overdue_ns);
            }
        }
        if !self.is_watchful.load(Relaxed) {
            let done_ns = lanes.iter().map(|lane| lane.probably_done_ns(now)).max();
            books.scheduler.report_progress(seat, done_ns.unwrap_or(0));
        }
        let role = books.scheduler.role();
        if std::mem::replace(&mut state.logged_role, role) != role {
            log!(
                Debug,
                "{} ms: process {} is {role:?} on {}, with {work:?}",
                now / MILLISECOND,
                self.session.identity.pid,
                self.gpu.id
            );
        }
        if is_open {
            state.drop_lanes(now, true, |lane| {
                lane.is_abandoned() && !lane.has_marks() && !lane.is_being_marked
            });
        }
        work
    }

    /// Observes, and lets the scheduler act on it.
    pub fn review(&self, state: &mut State, now: u64) {
        let work = self.observe(state, now);
        state.scheduler.review(&state.seat, now, &work);
        self.follow_up(state, now, &work);
    }

    /// Carries out what the scheduler last decided, and has the helper look again in time.
    pub fn follow_up(&self, state: &mut State, now: u64, work: &Work) {
        let is_limited = state.seat.me().terms.limit.is_some();
        let is_watchful = state.seat.is_metered() && (is_limited || state.scheduler.is_contended());
        self.is_watchful.store(is_watchful, Relaxed);
        for lane in &state.lanes {
            if state.scheduler.is_held_back()
                || (is_watchful && lane.progress.overdue_ns > 10 * MILLISECOND)
            {
                lane.tally.close();
            }
        }
        let period_ns = if is_limited { LIMITED_REVIEW_NS } else { IDLE_REVIEW_NS };
        let routine = (work.is_running || work.is_parked).then_some(now + period_ns);
        state.review_at = state
            .scheduler
            .next_review(now, work)
            .into_iter()
            .chain(routine)
            .min()
            .unwrap_or(u64::MAX);
        // A waiting thread does the reviews itself.
        if state.waiting_threads == 0
            && state.review_at.saturating_add(WAKE_SLACK_NS) < state.helper_wakes_at
        {
            state.helper_wakes_at = state.review_at;
            self.session.helper.wake();
        }
    }

    /// The helper thread's turn. Returns when it next wants one.
    pub fn tick(&self) -> Option<u64> {
        let mut state = self.lock();
        let now = now_ns();
        let needs_upkeep = now >= state.upkeep_at;
        if state.waiting_threads == 0 && (needs_upkeep || now >= state.review_at) {
            // The helper is awake already.
            state.helper_wakes_at = 0;
            self.review(&mut state, now);
        }
        if needs_upkeep && self.is_open() {
            let _relaxed = RelaxedCapture::new();
            let is_unused = |lane: &Lane| now.saturating_sub(lane.checkpoint_at) > FORGET_STREAM_NS;
            state.drop_lanes(now, true, |lane| {
                is_unused(lane) && !lane.has_marks() && !lane.is_being_marked
            });
        }
        state.helper_wakes_at = if state.waiting_threads == 0 { state.review_at } else { u64::MAX };
        let next = Some(state.helper_wakes_at).filter(|&next| next != u64::MAX);
        if needs_upkeep {
            state.upkeep_at = now + SECOND * 9 / 10;
            // Only a process that is competing needs to know, and an idle one should cost nothing.
            let is_competing = state.scheduler.is_contended() && state.review_at != u64::MAX;
            drop(state);
            let is_current = |changed_at| self.lock().elsewhere.is_current(changed_at);
            if is_competing && !is_current(self.gpu.member.folder_changed_at()) {
                let elsewhere = self.gpu.member.elsewhere();
                let _stale = std::mem::replace(&mut self.lock().elsewhere, elsewhere);
            }
        }
        next
    }
}
