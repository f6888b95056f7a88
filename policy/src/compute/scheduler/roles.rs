//! Whether a process needs the turn, judged from what it has in flight.

use super::{Launch, Scheduler, Work};
use crate::compute::board::{Board, Word};
use crate::compute::{MICROSECOND, MILLISECOND, SECOND};

/// A queue this long doesn't come from waiting out neighbours' time slices.
const BACKLOG_NS: u64 = 5 * MILLISECOND;
/// Backlog overrules prediction: work this late is heavy, however short it was thought to be.
const LATE_NS: u64 = 10 * MILLISECOND;
/// A kernel longer than a time slice can't be timed beside other processes.
const LONG_KERNEL_NS: u64 = 2 * MILLISECOND;
/// How long the turn is kept after a synchronise, for the launch that usually follows. About what
/// two context switches cost.
const GRACE_NS: u64 = 300 * MICROSECOND;
/// How long after it was last held back a process still counts as saturating.
const SATURATED_NS: u64 = 20 * MILLISECOND;
/// Others can't be asked to wait for this much work to run out.
const LONGEST_DRAIN_NS: u64 = 45 * MILLISECOND;
/// Work this overdue is taken to be waiting for something.
const STUCK_NS: u64 = 30 * MILLISECOND;

/// What each other process on the GPU can add to that: the longest time slice.
const SLICE_NS: u64 = 4 * MILLISECOND;
/// How long a process that keeps getting stuck stays loose. It grows while turns keep failing.
const LOOSE_NS: std::ops::RangeInclusive<u64> = 250 * MILLISECOND..=16 * SECOND;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    /// Launches freely, and wants no turn.
    #[default]
    Light,
    /// Wants the turn, and launches meanwhile.
    Asking,
    /// Its launches wait for the turn.
    Queued,
    Holding,
    /// Has work that a turn can't contain.
    Loose,
}

/// What a process has been doing lately.
#[derive(Debug, Default)]
pub(super) struct Habits {
    /// When it was last seen waiting for its results or its turn.
    pressed_at: u64,
    was_pressed: bool,
    /// The part of recent synchronises after which the grace would have been wasted.
    idles_after_blocking: f32,
    /// Until the program's next call.
    unblocked_at: Option<u64>,
    saturated_until: u64,
    loose_until: u64,
    loose_ns: u64,
}

impl Habits {
    pub fn grace_end(&self) -> u64 {
        self.pressed_at + if self.idles_after_blocking > 0.7 { 0 } else { GRACE_NS }
    }

    pub fn note_call(&mut self, now: u64) {
        if let Some(unblocked_at) = self.unblocked_at.take() {
            let idled = f32::from(u8::from(now > unblocked_at + GRACE_NS));
            self.idles_after_blocking += (idled - self.idles_after_blocking) / 4.0;
        }
    }

    /// Once is no habit: it may have been a long kernel that had not been timed yet.
    fn note_stuck(&mut self, now: u64) {
        let is_again = now < self.loose_until + SECOND;
        let (shortest_ns, longest_ns) = LOOSE_NS.into_inner();
        self.loose_ns =
            if is_again { (self.loose_ns * 4).clamp(shortest_ns, longest_ns) } else { 0 };
        self.loose_until = now + self.loose_ns;
    }
}

impl Scheduler {
    /// A thread starts to wait for results.
    pub fn note_blocking(&mut self, now: u64) {
        self.habits.note_call(now);
    }

    /// It has them.
    pub fn note_unblocked(&mut self, now: u64) {
        let habits = &mut self.habits;
        (habits.pressed_at, habits.was_pressed, habits.unblocked_at) = (now, false, Some(now));
    }

    /// A launch waits because its stream is as deep as [`Self::depth`] allows.
    pub fn note_saturated(&mut self, now: u64) {
        self.habits.saturated_until = now + SATURATED_NS;
    }

    /// A heavy process that its limit holds back comes back as a heavy one. Cutting in for each
    /// small instalment would spend the GPU on switching.
    pub(super) fn note_throttled(&mut self, until: u64) {
        if self.role != Role::Light {
            self.habits.saturated_until = until + SATURATED_NS;
            self.habits.pressed_at = 0;
        }
    }

    pub(super) fn choose_role(
        &mut self,
        board: &impl Board,
        now: u64,
        work: &Work,
        launch: Option<&Launch>,
    ) {
        let me = board.me();
        if !self.survey.is_contended || !me.terms.is_enforced {
            self.role = Role::Light;
            return;
        }
        let habits = &mut self.habits;
        let is_pressed =
            (work.is_blocked && work.is_running) || (launch.is_some() && self.is_draining);
        let is_queueing = launch.is_some() && self.role == Role::Queued;
        if is_pressed || habits.was_pressed || is_queueing {
            habits.pressed_at = now;
        }
        habits.was_pressed = work.is_blocked && work.is_running;

        // It has waited for all its work, so what comes next is a new burst.
        if habits.unblocked_at.is_some() && !work.is_running {
            habits.saturated_until = 0;
        }
        let is_saturating = launch.is_some() && now < habits.saturated_until;
        let has_backlog =
            work.is_running && (work.left.likely_ns > BACKLOG_NS || work.overdue_ns > LATE_NS);
        let is_long = launch.is_some_and(|launch| launch.cost.likely_ns > LONG_KERNEL_NS);
        let needs_turn = is_pressed || is_queueing || is_saturating || has_backlog || is_long;
        let grace_end = match launch {
            Some(_) => habits.pressed_at + GRACE_NS,
            None if work.is_parked => 0,
            None => habits.grace_end(),
        };
        let keeps_turn = self.role != Role::Light && (work.is_running || now < grace_end);
        if !needs_turn && !keeps_turn {
            self.role = Role::Light;
            return;
        }
        if self.is_loose(now, work) {
            self.role = Role::Loose;
            return;
        }
        let may_cut_in = || me.share_debt_ns(board, now) == 0 || me.lead_ns(board) <= 0;
        self.role = match self.role {
            Role::Light if !is_saturating && may_cut_in() => {
                if self.survey.contenders > 0 {
                    board.store(Word::AskedAt, now);
                }
                Role::Asking
            }
            Role::Asking if may_cut_in() => Role::Asking,
            Role::Holding => Role::Holding,
            _ => Role::Queued,
        };
    }

    fn is_loose(&mut self, now: u64, work: &Work) -> bool {
        let is_stuck = work.overdue_ns > STUCK_NS + SLICE_NS * self.survey.crowd;
        if is_stuck && self.role == Role::Holding && self.is_draining {
            self.habits.note_stuck(now);
        }
        let is_too_long = work.left.likely_ns > LONGEST_DRAIN_NS;

        // Ranks never stop at the same step, so taking turns would leave one spinning.
        self.is_coupled = work.spans_gpus || now < self.habits.loose_until;
        // Sharing the GPU makes a long kernel outlast its prediction, so only its end counts.
        let is_still_loose = self.role == Role::Loose && work.is_running && !self.has_finished_work;
        self.is_coupled
            || is_still_loose
            || ((is_stuck || is_too_long) && (self.role != Role::Holding || self.is_draining))
    }
}
