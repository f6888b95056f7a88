//! The launches that are timed, and that wait when the scheduler says so.

use super::device::{Context, Event, RelaxedCapture, Stream};
use super::kernels::{Kernel, scatter};
use super::lane::Sample;
use super::meter::{Meter, State};
use super::tally::{StreamKey, Tally};
use crate::session::Session;
use crate::{Status, memory};
use gpufrac_policy::compute::{Board, Cost, Launch, MICROSECOND, MILLISECOND, Verdict, Word, Work};
use gpufrac_table::now_ns;
use std::sync::MutexGuard;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// The fewest launches and the most predicted work between two checkpoints. Each costs about 4 µs
/// of the stream's time.
const WATCHFUL_RUN: (u64, u64) = (192, MILLISECOND);
const RELAXED_RUN: (u64, u64) = (1024, 8 * MILLISECOND);
/// Launches further apart than this are all timed.
const SPARSE_NS: u64 = MILLISECOND;
/// How long a launch waits behind its own stream's stuck work, which may be waiting for a later one.
const PATIENCE_NS: u64 = 100 * MILLISECOND;
/// A stream that is running late gets no more launches than this: their prediction may be wrong too.
const MOST_LATE_LAUNCHES: u64 = 128;

/// Passes a launch on, now or when it is due.
#[inline(always)]
pub fn launch(stream: Stream, kernel: Kernel, pass: impl Fn() -> Status) -> Status {
    let Some(session) = Session::get()? else { return pass() };
    let compute = &session.compute;
    // A captured launch runs nothing. The graph is charged when it is launched.
    if compute.captures.include(stream) {
        return pass();
    }
    let key = StreamKey::of(stream);
    if let Some(tally) = compute.tallies.get(key)
        && tally.try_count(kernel)
    {
        return pass();
    }
    launch_slowly(session, key, stream, kernel, &pass)
}

#[cold]
#[inline(never)]
fn launch_slowly(
    session: &'static Session,
    key: StreamKey,
    stream: Stream,
    kernel: Kernel,
    pass: &dyn Fn() -> Status,
) -> Status {
    // With no context or no GPU, the driver has its own answer.
    let Some(tally) = find_tally(session, key, stream) else { return pass() };
    let meter = tally.meter;
    let mut state = meter.lock();
    meter.refresh_seat(&mut state);
    let is_priced = meter.prices.get(kernel).is_some();
    if !is_priced && state.estimates.measured(kernel).is_none() {
        memory::note_new_kernel(session, meter.gpu);
    }
    if !state.seat.is_metered() {
        meter.prices.set(kernel, Cost::default());
        tally.open(RELAXED_RUN.0, u64::from(u32::MAX) * RELAXED_RUN.0);
        drop(state);
        return pass();
    }
    if !is_priced && !state.estimates.is_curious_about(kernel) {
        meter.prices.set(kernel, state.estimates.cost(kernel));
    }
    if tally.try_count(kernel) {
        drop(state);
        return pass();
    }
    let checkpoint = Checkpoint { meter, tally, stream, kernel };
    let (state, now, is_sparse) = checkpoint.wait(state);
    checkpoint.run(state, now, is_sparse, pass)
}

fn find_tally(session: &'static Session, key: StreamKey, stream: Stream) -> Option<&'static Tally> {
    let compute = &session.compute;
    compute.tallies.get(key).or_else(|| {
        let context = Some(stream.context()).filter(|context| !context.0.is_null())?;
        let gpu = context.enter(|| session.current_gpu()).ok()?;
        let tally = compute.meters.of(session, gpu).tally(key, context, stream);
        compute.tallies.insert(tally);
        Some(tally)
    })
}

/// Records `spare` or a new event. Called outside the lock, since a full queue blocks it.
fn record(spare: Option<Event>, context: Context, stream: Stream) -> Option<Event> {
    let event = spare.map_or_else(|| Event::new(context), Ok).ok()?;
    event.record(stream).inspect_err(|_| event.destroy()).ok().map(|()| event)
}

impl Meter {
    /// Ends the stream's run of launches with an event, so that what follows isn't billed with it.
    pub fn end_run<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        tally: &Tally,
        stream: Stream,
    ) -> MutexGuard<'a, State> {
        let is_open = self.is_open();
        let Some(lane) = state.lane_of(tally).filter(|lane| is_open && lane.has_room_for_marks())
        else {
            return state;
        };
        let cost = lane.collect();
        let (has_run, context) = (lane.unmarked_launches() > 0, lane.context);
        let spare = has_run.then(|| lane.spare_event()).flatten();
        lane.is_being_marked = has_run;
        let now = now_ns();
        let State { scheduler, seat, .. } = &mut *state;
        scheduler.prepay(seat, now, cost);
        if !has_run {
            return state;
        }
        drop(state);
        let event = record(spare, context, stream);
        let mut state = self.lock();
        if let Some(lane) = state.lane_of(tally) {
            let _relaxed = RelaxedCapture::new();
            lane.is_being_marked = false;
            if let Some(event) = event {
                lane.push_mark(event, None, now, now_ns());
            }
        }
        state
    }
}

struct Checkpoint {
    meter: &'static Meter,
    tally: &'static Tally,
    stream: Stream,
    kernel: Kernel,
}

impl Checkpoint {
    /// Returns once the launch may go, with the time, and whether launches have been far apart.
    fn wait(
        &self,
        mut state: MutexGuard<'static, State>,
    ) -> (MutexGuard<'static, State>, u64, bool) {
        let mut launch = Launch::default();
        let mut precise_sleep = None;
        let mut now = now_ns();
        let began = now;
        let is_sparse =
            state.lane_of(self.tally).is_some_and(|lane| lane.launch_interval_ns(now) > SPARSE_NS);
        loop {
            let bell = state.seat.bell();
            let (verdict, is_throttled) = self.judge(&mut state, &mut launch, began, now);
            let (Verdict::Wait { until } | Verdict::Drain { until }) = verdict else {
                return (state, now, is_sparse);
            };
            state.waiting_threads += 1;
            state = self.meter.end_run(state, self.tally, self.stream);
            drop(state);
            precise_sleep.get_or_insert_with(PreciseSleep::new);
            bell.wait(Duration::from_nanos(until.saturating_sub(now)));
            state = self.meter.lock();
            state.waiting_threads -= 1;
            let slept_ns = now_ns() - now;
            now += slept_ns;
            if is_throttled {
                state.seat.add(Word::Throttled(state.seat.me().seat), slept_ns);
            }
        }
    }

    /// The verdict, and whether a wait is for others' sake rather than for its own earlier work.
    fn judge(
        &self,
        state: &mut State,
        launch: &mut Launch,
        began: u64,
        now: u64,
    ) -> (Verdict, bool) {
        let work = self.meter.observe(state, now);
        let Some(progress) = state.lane_of(self.tally).map(|lane| lane.progress) else {
            return (Verdict::Go, false);
        };
        if let Some(wait_ns) = self.wait_for_room(state, now, now - began) {
            state.scheduler.note_saturated(now);
            state.scheduler.review(&state.seat, now, &Work { is_blocked: true, ..work });
            let review = state.scheduler.next_review(now, &work).filter(|_| progress.is_parked);
            return (Verdict::Wait { until: review.unwrap_or(u64::MAX).min(now + wait_ns) }, false);
        }
        launch.cost = state.estimates.cost(self.kernel);
        launch.stream_is_idle = !progress.is_running && !progress.is_parked;
        launch.stream_is_parked = progress.is_parked;
        let verdict = state.scheduler.admit(&state.seat, now, &work, launch);
        if state.scheduler.is_held_back() {
            state.lanes.iter().for_each(|lane| lane.tally.close());
        }
        (verdict, !matches!(verdict, Verdict::Drain { .. }))
    }

    /// How long to sleep if the stream is too deep to take more.
    fn wait_for_room(&self, state: &mut State, now: u64, waited_ns: u64) -> Option<u64> {
        let depth = state.scheduler.depth(&state.seat, now)?;
        let is_unmeasured = state.estimates.measured(self.kernel).is_none();
        let lane = state.lane_of(self.tally)?;
        let progress = lane.progress;
        let most_ns = if progress.is_parked { depth.parked_ns } else { depth.running_ns };
        let is_in_doubt = (is_unmeasured && lane.samples_in_flight(self.kernel) >= 2)
            || (progress.is_running
                && progress.launches_left > MOST_LATE_LAUNCHES
                && progress.overdue_ns > depth.late_ns);
        let excess_ns = progress.left.likely_ns.saturating_sub(most_ns);
        if excess_ns == 0 && !is_in_doubt {
            return None;
        }
        // Each time that patience runs out, as many launches again are let through, so a program
        // that needs a thousand of them to unstick itself waits ten times.
        let is_stuck = waited_ns.min(2 * progress.overdue_ns) > PATIENCE_NS;
        if is_stuck || !(lane.forced_launches + 1).is_power_of_two() {
            lane.forced_launches += 1;
            return None;
        }
        let surely_ns =
            gpufrac_policy::Share::ratio(progress.left.least_ns, progress.left.likely_ns)
                .of(excess_ns);
        Some(surely_ns.max(progress.overdue_ns / 16).clamp(100 * MICROSECOND, 5 * MILLISECOND))
    }

    /// Lets launches through until the next checkpoint.
    fn open_run(&self, state: &mut State, is_sparse: bool) {
        state.random = scatter(state.random).rotate_left(29).wrapping_add(1);
        let (fewest, work_ns) =
            if self.meter.is_watchful.load(Relaxed) { WATCHFUL_RUN } else { RELAXED_RUN };
        // A random length, so that samples don't keep falling on one kernel of a repeating step.
        let launches = if is_sparse || state.scheduler.is_held_back() {
            0
        } else {
            fewest + state.random % fewest
        };
        self.tally.open(launches, work_ns);
    }

    /// Launches between two events.
    fn run(
        &self,
        mut state: MutexGuard<State>,
        now: u64,
        is_sparse: bool,
        pass: &dyn Fn() -> Status,
    ) -> Status {
        let cost = state.estimates.cost(self.kernel);
        let is_open = self.meter.is_open();
        let Some(lane) =
            state.lane_of(self.tally).filter(|lane| is_open && lane.has_room_for_marks())
        else {
            self.tally.count(cost);
            self.open_run(&mut state, false);
            let work = self.meter.observe(&mut state, now);
            self.meter.follow_up(&mut state, now, &work);
            drop(state);
            return pass();
        };
        let (context, needs_start) = (lane.context, !lane.ends_with_mark());
        let spares = (needs_start.then(|| lane.spare_event()).flatten(), lane.spare_event());
        lane.is_being_marked = true;
        let State { scheduler, seat, .. } = &mut *state;
        scheduler.prepay(seat, now, cost);
        let mut work = Work { is_running: true, ..Default::default() };
        work.left = state.lane_of(self.tally).map_or(cost, |lane| lane.progress.runnable + cost);
        self.meter.follow_up(&mut state, now, &work);
        drop(state);

        let start_at = now_ns();
        let start = needs_start.then(|| record(spares.0, context, self.stream)).flatten();
        let called_at = now_ns();
        let status = pass();
        let returned_at = now_ns();
        let end = record(spares.1, context, self.stream);

        let mut state = self.meter.lock();
        let now = now_ns();
        self.open_run(&mut state, is_sparse);
        let Some(lane) = state.lane_of(self.tally) else { return status };
        lane.is_being_marked = false;
        lane.note_checkpoint(now);
        let _relaxed = RelaxedCapture::new();
        if let Some(start) = start {
            lane.push_mark(start, None, start_at, called_at);
        }
        let sample = Sample { kernel: self.kernel, cost, call_ns: returned_at - called_at };
        let is_timed = status.is_ok() && start.is_some() == needs_start;
        if let Some(end) = end {
            lane.push_mark(end, is_timed.then_some(sample), returned_at, now);
        }

        if !is_timed || end.is_none() {
            let State { scheduler, seat, .. } = &mut *state;
            scheduler.bill(seat, now, cost, if status.is_ok() { cost.likely_ns } else { 0 });
        }
        status
    }
}

/// Drops the thread's timer slack while it lives. The default 50 µs would be idle GPU time.
struct PreciseSleep(libc::c_int);

impl PreciseSleep {
    fn new() -> Self {
        // SAFETY: these options take at most one integer and affect this thread alone.
        unsafe {
            let before = libc::prctl(libc::PR_GET_TIMERSLACK);
            libc::prctl(libc::PR_SET_TIMERSLACK, 1000 as libc::c_ulong);
            Self(before)
        }
    }
}

impl Drop for PreciseSleep {
    fn drop(&mut self) {
        // SAFETY: as in `new`.
        unsafe { libc::prctl(libc::PR_SET_TIMERSLACK, libc::c_long::from(self.0)) };
    }
}
