//! One process's part in sharing one GPU. It is told what the process has in flight, and answers
//! whether a launch may go and when to ask again.

mod charges;
mod roles;
mod turns;

use super::board::{Board, Turn, Word};
use super::survey::Survey;
use super::throttle::Throttle;
use super::{Cost, MICROSECOND, MILLISECOND};
use charges::Charges;
use roles::Habits;
pub use roles::Role;

/// What a process has on the GPU.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    /// Kernels are executing, or would be but for other processes.
    pub is_running: bool,
    /// Kernels are held up behind a copy or a wait.
    pub is_parked: bool,
    /// A thread is waiting for results.
    pub is_blocked: bool,
    /// What is left of the longest queue that is running, up to its next copy or wait.
    pub left: Cost,
    /// How far the most overdue work is beyond twice its prediction.
    pub overdue_ns: u64,
    /// The tenant is working on other GPUs too, so a kernel here may be waiting for one there.
    pub spans_gpus: bool,
}

/// One launch, from when it is first asked about until it may go.
#[derive(Clone, Copy, Debug, Default)]
pub struct Launch {
    pub cost: Cost,
    /// Its stream has nothing in flight, so work on another may be waiting for it.
    pub stream_is_idle: bool,
    /// It will queue behind a copy or a wait.
    pub stream_is_parked: bool,
    /// A delay's end is fixed when it begins, and can only come sooner.
    limit_delay_end: Option<u64>,
    share_delay_end: Option<u64>,
    pub(super) was_limited: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Go,
    /// Ask again at that time, or when the seat is rung.
    Wait {
        until: u64,
    },
    /// The same, but the GPU will stand idle for as long as the answer is late.
    Drain {
        until: u64,
    },
}

/// Bounds on one stream's queue.
#[derive(Clone, Copy, Debug)]
pub struct Depth {
    pub running_ns: u64,
    /// For a stream that is behind a copy or a wait.
    pub parked_ns: u64,
    /// Work more overdue than this is probably longer than predicted, not just behind neighbours.
    pub late_ns: u64,
}

/// The longest that a process with work may go without a review. Well within a lease.
const LONGEST_REVIEW_GAP_NS: u64 = 5 * MILLISECOND;
const SHORTEST_REVIEW_GAP_NS: u64 = 250 * MICROSECOND;
/// How often the end of a turn's last kernel is looked for.
const DRAIN_POLL_NS: u64 = 40 * MICROSECOND;

#[derive(Debug, Default)]
pub struct Scheduler {
    role: Role,
    /// When it got the turn, while it has it. A loose process can have it too.
    turn_started: Option<u64>,
    /// Since when it has waited for the turn, while it does.
    queued_since: Option<u64>,
    /// It has waited so long that it goes before its tenant's lead would let it.
    is_starved: bool,
    /// It came by its latest turn by asking, not by waiting.
    cut_in: bool,
    /// Others are due the turn, so it is letting its work run out.
    is_draining: bool,
    /// Work has been billed since the last decision.
    has_finished_work: bool,
    /// Its kernels may wait for launches on other GPUs, or in other processes.
    is_coupled: bool,
    survey: Survey,
    habits: Habits,
    charges: Charges,
    throttle: Throttle,
}

impl Scheduler {
    /// Brings charges and the turn up to date, when no launch is being asked about.
    pub fn review(&mut self, board: &impl Board, now: u64, work: &Work) {
        self.look_around(board, now, work);
        self.settle(board, now, work, None);
    }

    /// The same, and says whether `launch` may go.
    pub fn admit(
        &mut self,
        board: &impl Board,
        now: u64,
        work: &Work,
        launch: &mut Launch,
    ) -> Verdict {
        board.store(Word::ActiveAt(board.me().seat), now);
        self.habits.note_call(now);
        self.look_around(board, now, work);
        let verdict = if board.me().terms.is_enforced {
            self.judge(board, now, work, launch)
        } else {
            self.settle(board, now, work, None);
            Throttle::waive(board, now, &self.survey, work, launch);
            Verdict::Go
        };
        if verdict == Verdict::Go {
            self.throttle.admitted(now, launch);
        }
        verdict
    }

    fn judge(&mut self, board: &impl Board, now: u64, work: &Work, launch: &mut Launch) -> Verdict {
        let delay_ns = self.throttle.limit_delay_ns(board, now, work, launch);
        let until = *launch.limit_delay_end.get_or_insert(now + delay_ns);
        // A limit that has been raised since leaves less to wait for.
        let until = until.min(now + board.me().limit_debt_ns(board, now));
        if now < until && delay_ns > 0 {
            launch.was_limited = true;
            self.note_throttled(until);
            self.settle(board, now, work, None);
            // Finished work may have cost less than was prepaid.
            let refund = work.is_running.then(|| now + work.left.likely_ns.max(MILLISECOND));
            let next =
                [self.next_review(now, work), refund].into_iter().flatten().fold(until, u64::min);
            return Verdict::Wait { until: next };
        }
        let will_run = work.is_running || !launch.stream_is_parked;
        self.settle(board, now, work, Some(&*launch).filter(|_| will_run));
        match self.role {
            Role::Holding if self.is_draining && !self.may_unblock(now, work, launch) => {
                Verdict::Drain { until: now + poll_ns(work, DRAIN_POLL_NS) }
            }
            Role::Queued if will_run => {
                let lease_end = Turn::read(board).end(now).unwrap_or(now);
                let finishing = work.is_running.then_some(now + LONGEST_REVIEW_GAP_NS);
                Verdict::Wait { until: finishing.map_or(lease_end, |next| next.min(lease_end)) }
            }
            Role::Holding | Role::Asking => Verdict::Go,
            Role::Light | Role::Loose | Role::Queued => {
                let mut delay_ns = Throttle::share_delay_ns(board, now, &self.survey, work, launch);
                if self.is_coupled {
                    delay_ns =
                        delay_ns.min(self.throttle.longest_coupled_delay_ns(board, &self.survey));
                }
                let end = *launch.share_delay_end.get_or_insert(now + delay_ns);
                if now < end && self.survey.contenders > 0 {
                    // In short steps, since those who are owed the time may stop wanting it.
                    Verdict::Wait { until: end.min(now + 2 * MILLISECOND) }
                } else {
                    Verdict::Go
                }
            }
        }
    }

    fn look_around(&mut self, board: &impl Board, now: u64, work: &Work) {
        if work.is_running {
            board.store(Word::ActiveAt(board.me().seat), now);
        }
        self.charge_elapsed(board, now, work);
        self.survey = Survey::take(board, now);
        self.advance_clock(board, now);
    }

    fn settle(&mut self, board: &impl Board, now: u64, work: &Work, launch: Option<&Launch>) {
        let before = self.role;
        self.choose_role(board, now, work, launch);
        self.move_turn(board, now, work, before);
        self.note_exposure(now);
        self.has_finished_work = false;
    }

    /// When to call [`Self::review`] if the program makes no call before then.
    pub fn next_review(&self, now: u64, work: &Work) -> Option<u64> {
        if work.is_running && self.role != Role::Light {
            let shortest_ns =
                if self.is_draining { 2 * DRAIN_POLL_NS } else { SHORTEST_REVIEW_GAP_NS };
            Some(now + poll_ns(work, shortest_ns))
        } else if self.role != Role::Light {
            Some(self.habits.grace_end().max(now + DRAIN_POLL_NS))
        } else {
            (self.survey.is_contended && work.is_parked).then_some(now + 2 * SHORTEST_REVIEW_GAP_NS)
        }
    }

    /// Whether other processes' shares or this one's limit depend on what it does.
    pub fn is_contended(&self) -> bool {
        self.survey.is_contended
    }

    pub fn role(&self) -> Role {
        self.role
    }

    /// Whether its very next launch has to be asked about.
    pub fn is_held_back(&self) -> bool {
        self.role == Role::Queued || self.is_draining
    }

    /// How much a stream may have in flight when more is added. Submitted work can't be taken back,
    /// but deep queues hide a program's pauses, so this is as much as others can bear.
    pub fn depth(&self, board: &impl Board, now: u64) -> Option<Depth> {
        const DEEP_NS: u64 = 100 * MILLISECOND;
        let me = board.me();
        let has_neighbours = board.peers().iter().any(|peer| peer.tenant != me.tenant);
        if !me.terms.is_enforced || !(has_neighbours || me.terms.limit.is_some()) {
            return None;
        }
        let was_cut_in_on = now.abs_diff(board.load(Word::AskedAt)) < 500 * MILLISECOND;
        let running_ns = match self.role {
            Role::Light => DEEP_NS,
            Role::Loose if self.is_coupled => DEEP_NS,
            _ if self.survey.has_high_priority_neighbour => 400 * MICROSECOND,
            _ if was_cut_in_on => MILLISECOND,
            _ if self.survey.contenders > 0 => 4 * MILLISECOND,
            _ => 20 * MILLISECOND,
        };
        let has_gpu = !self.survey.is_contended || self.role == Role::Holding;
        Some(Depth {
            running_ns,
            parked_ns: DEEP_NS,
            late_ns: if has_gpu { 200 * MICROSECOND } else { 10 * MILLISECOND },
        })
    }
}

/// Sleeps to the earliest that the work can end, then looks less often the later it is.
fn poll_ns(work: &Work, shortest_ns: u64) -> u64 {
    work.left.least_ns.max(work.overdue_ns / 32).clamp(shortest_ns, LONGEST_REVIEW_GAP_NS)
}
