//! What counts against a share and against a limit.
//!
//! A limit is on computing, so it takes the metered time. A share is charged for the time that
//! others were kept off the GPU, or the metered time where that is more. Otherwise a process that
//! holds the turn through its own pauses would take those from its neighbours' shares.

use super::roles::Role;
use super::{Scheduler, Work};
use crate::Share;
use crate::compute::board::{Board, Want, Word, lease};
use crate::compute::survey::{Class, Contender};
use crate::compute::{Cost, Exposure, MILLISECOND};

/// Work is metered up to about this long after it ran.
const METER_LAG_NS: u64 = 2 * MILLISECOND;
/// Pauses during a turn are paid for too. No more than this of them offsets later work.
const MOST_PREPAID_NS: u64 = 50 * MILLISECOND;
/// Others' use arrives in lumps. No more than this of it is carried forward.
const MOST_CARRIED_NS: u64 = 25 * MILLISECOND;
/// The own part of the GPU is averaged over about this long.
const AVERAGED_NS: u64 = 30 * MILLISECOND;

#[derive(Debug, Default)]
pub(super) struct Charges {
    charged_until: u64,
    light_time_seen: u64,
    /// Time that others ran during our turn, still to be taken off it.
    carried_ns: u64,
    /// Time already charged by the clock that metered work has yet to account for.
    prepaid_ns: u64,
    /// Time that the statistics have been given ahead of its bill.
    reported_ns: u64,
    /// The recent part of our time on the GPU that went to others.
    lost: Share,
    /// Since when spans have said something about our own time, if they do.
    measurable_since: Option<u64>,
}

impl Scheduler {
    /// Launches have been submitted.
    pub fn prepay(&mut self, board: &impl Board, now: u64, cost: Cost) {
        self.throttle.prepay(board, now, cost);
    }

    /// Work that isn't billed yet has probably run for `done_ns`. Only the statistics take that on
    /// trust: a deep queue's bill can be seconds away.
    pub fn report_progress(&mut self, board: &impl Board, done_ns: u64) {
        if done_ns > self.charges.reported_ns {
            board.add(Word::GpuTime(board.me().seat), done_ns - self.charges.reported_ns);
            self.charges.reported_ns = done_ns;
        }
    }

    /// Launches that were prepaid as `cost` have finished, and took `billed_ns`.
    pub fn bill(&mut self, board: &impl Board, now: u64, cost: Cost, billed_ns: u64) {
        let me = board.me();
        let reported_ns = billed_ns.min(self.charges.reported_ns);
        self.charges.reported_ns -= reported_ns;
        board.add(Word::GpuTime(me.seat), billed_ns - reported_ns);
        self.throttle.settle(board, now, cost, billed_ns);
        // The clock has to catch up first, or the work that just ended would be charged twice.
        self.charge_elapsed(board, now, &Work { is_running: true, ..Work::default() });
        self.has_finished_work = true;
        let unpaid_ns = billed_ns.saturating_sub(self.charges.prepaid_ns);
        self.charges.prepaid_ns =
            self.charges.prepaid_ns.saturating_sub(billed_ns).min(MOST_PREPAID_NS);
        if unpaid_ns > 0 && self.role != Role::Loose {
            me.charge_share(board, now, unpaid_ns, false);
            if self.role == Role::Light {
                board.add(Word::LightTime, unpaid_ns);
            }
        }
    }

    pub(super) fn charge_elapsed(&mut self, board: &impl Board, now: u64, work: &Work) {
        let charges = &mut self.charges;
        // Any longer, and we were stopped and lost the turn.
        let elapsed_ns = now.saturating_sub(charges.charged_until).min(lease::TURN_NS);
        let light_time = board.load(Word::LightTime);
        let others_ns = light_time.wrapping_sub(charges.light_time_seen);
        (charges.charged_until, charges.light_time_seen) = (now, light_time);
        if self.role != Role::Holding && !work.is_running {
            charges.prepaid_ns = charges.prepaid_ns.min(METER_LAG_NS);
            return;
        }
        // Light processes take what they need, and the driver slices the rest evenly.
        let is_timed = matches!(self.role, Role::Holding | Role::Loose);
        let light_ns = if is_timed { charges.carried_ns.saturating_add(others_ns) } else { 0 };
        let own_ns = elapsed_ns.saturating_sub(light_ns) / (1 + self.survey.running);
        let kept_ns = AVERAGED_NS.saturating_sub(elapsed_ns);
        charges.lost =
            Share::ratio(charges.lost.of(kept_ns) + elapsed_ns - own_ns, kept_ns + elapsed_ns);
        if !is_timed {
            return;
        }
        charges.carried_ns = light_ns.saturating_sub(elapsed_ns).min(MOST_CARRIED_NS);
        charges.prepaid_ns += own_ns;
        let was_taken = self.role == Role::Loose && self.survey.contenders > 0;
        board.me().charge_share(board, now, own_ns, was_taken);
    }

    /// Moves the clock up to the least lead among those who want the GPU. With none, whoever runs
    /// carries it along, so that time that nobody else wanted is never owed.
    pub(super) fn advance_clock(&mut self, board: &impl Board, now: u64) {
        let me = Contender::new(board, board.me(), Want::Waiting, now).rank;
        let counts = self.role != Role::Light && me.class != Class::Last;
        let step_ns = match self.survey.least_lead_ns {
            Some(least_ns) if counts => least_ns.min(me.lead_ns),
            Some(least_ns) => least_ns,
            None => me.lead_ns,
        };
        // Only from the clock that the survey saw, or two processes would each take the same step.
        let step =
            |clock: u64| (clock == self.survey.clock).then(|| clock.wrapping_add_signed(step_ns));
        if step_ns > 0 && board.update(Word::Clock, step) {
            self.survey.rebase(step_ns);
        }
    }

    pub(super) fn note_exposure(&mut self, now: u64) {
        let is_measurable =
            !self.survey.is_contended || matches!(self.role, Role::Holding | Role::Loose);
        self.charges.measurable_since =
            is_measurable.then(|| self.charges.measurable_since.unwrap_or(now));
    }

    /// How far to trust a span of work that was submitted at `since` and has just finished.
    pub fn exposure(&self, since: u64) -> Exposure {
        let own =
            Share::from_billionths(Share::WHOLE.billionths() - self.charges.lost.billionths());
        // The driver's slices go round. With no floor, one sample could price a kernel at nothing.
        let own = own.max(Share::ratio(1, 2 + self.survey.crowd + self.survey.contenders));
        if self.charges.measurable_since.is_none_or(|measurable| measurable > since) {
            Exposure::contending(own)
        } else if self.survey.is_contended && self.survey.crowd > 0 {
            Exposure::sharing(own)
        } else {
            Exposure::ALONE
        }
    }
}
