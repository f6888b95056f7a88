//! Delays that need no turn: for a tenant over its limit, and for one that leads without turns.
//!
//! A delay is no longer than the GPU time that was overspent, plus what the launches since the last
//! one were sure to cost. So a surprise is repaid over several launches, not in one long stall.

use super::board::{Board, Word};
use super::echo::Echoes;
use super::estimate::Cost;
use super::survey::{Class, Survey};
use super::{Launch, MICROSECOND, MILLISECOND, Work};
use crate::Priority;

/// The GPU time by which a tenant may lead before it is slowed. Leads move a turn at a time.
const TOLERATED_LEAD_NS: u64 = 10 * MILLISECOND;
/// Each restart costs the others two context switches, so pauses are few and long.
const SHORTEST_PAUSE_NS: u64 = 10 * MILLISECOND;
/// Beyond the time that the launch's own cost takes to earn.
const LONGEST_PAUSE_NS: u64 = 250 * MILLISECOND;
/// While its work on another stream is stuck, that work may be waiting for this very launch.
const PAUSE_WHEN_STUCK_NS: u64 = 5 * MILLISECOND;

/// How long after a delay a program has to restart its other streams.
const RESUMING_NS: u64 = 300 * MICROSECOND;

#[derive(Debug, Default)]
pub(super) struct Throttle {
    /// The least that the launches since the last admitted one can have cost.
    certain_ns: u64,
    echoes: Echoes,
    /// When the last delay under the limit ended.
    resumed_at: u64,
}

impl Throttle {
    /// Takes predicted work out of the limit's bucket.
    pub fn prepay(&mut self, board: &impl Board, now: u64, cost: Cost) {
        self.certain_ns = self.certain_ns.saturating_add(cost.least_ns);
        board
            .me()
            .update_limit(board, |bucket, word| bucket.spend(word, now, self.prepayment_ns(cost)));
    }

    fn prepayment_ns(&self, cost: Cost) -> u64 {
        if self.echoes.is_truce() { cost.least_ns } else { cost.likely_ns }
    }

    /// Work that was prepaid as `cost` took `billed_ns`.
    pub fn settle(&mut self, board: &impl Board, now: u64, cost: Cost, billed_ns: u64) {
        let me = board.me();
        let Some(limit) = me.terms.limit else { return };
        let (prepaid_ns, was_truce) = (self.prepayment_ns(cost), self.echoes.is_truce());
        let surprise_ns = billed_ns.saturating_sub(cost.least_ns);
        let owed_ns = billed_ns - surprise_ns
            + self.echoes.hear(now, surprise_ns, limit.whole_of(surprise_ns));
        let begins_truce = self.echoes.is_truce() && !was_truce;
        me.update_limit(board, |bucket, word| match begins_truce {
            true => word.min(now),
            false => bucket.correct(word, now, prepaid_ns, owed_ns),
        });
    }

    pub fn admitted(&mut self, now: u64, launch: &Launch) {
        self.certain_ns = 0;
        if launch.was_limited {
            self.resumed_at = now;
        }
    }

    /// The whole delay that the limit asks of the next launch.
    pub fn limit_delay_ns(
        &self,
        board: &impl Board,
        now: u64,
        work: &Work,
        launch: &Launch,
    ) -> u64 {
        let me = board.me();
        // Streams that overlap count once. Delayed one by one, they would never overlap.
        let overlaps =
            work.is_running && launch.stream_is_idle && now < self.resumed_at + RESUMING_NS;
        let Some(limit) = me.terms.limit.filter(|_| !overlaps) else { return 0 };
        let debt_ns = me.limit_debt_ns(board, now);
        let rest_ns = limit.whole_of(self.certain_ns) - self.certain_ns;
        debt_ns.min(limit.of(debt_ns).saturating_add(rest_ns))
    }

    /// The whole delay for a launch that takes no turn, while others are waiting for the GPU.
    pub fn share_delay_ns(
        board: &impl Board,
        now: u64,
        survey: &Survey,
        work: &Work,
        launch: &Launch,
    ) -> u64 {
        let me = board.me();
        let debt_ns = me.share_debt_ns(board, now);
        let Some(best) = survey.best.filter(|_| debt_ns > 0) else { return 0 };
        let ahead_ns = survey.least_lead_ns.map_or(0, |least| me.lead_ns(board) - least.max(0));
        let ahead_ns = ahead_ns.max(0).cast_unsigned();
        let earning_ns = me.terms.share.whole_of(launch.cost.likely_ns);
        let delay_ns = if me.terms.priority == Priority::Low && best.rank.class != Class::Last {
            me.terms.share.of(debt_ns)
        } else {
            me.terms.share.of(ahead_ns).saturating_sub(TOLERATED_LEAD_NS)
        };
        match delay_ns {
            0 => 0,
            _ if launch.stream_is_idle && work.overdue_ns > PAUSE_WHEN_STUCK_NS => {
                PAUSE_WHEN_STUCK_NS
            }
            // A pause that ends while a long kernel is still running would hold nothing back.
            _ => (delay_ns.max(earning_ns.min(ahead_ns)))
                .clamp(SHORTEST_PAUSE_NS, LONGEST_PAUSE_NS.saturating_add(earning_ns)),
        }
    }

    /// The longest share delay for a process whose kernels wait for peers. Part of what it is
    /// charged is spinning through their delays, so it is held to its certain work instead.
    /// It has only its part of the share, or each sibling would bring the tenant another.
    pub fn longest_coupled_delay_ns(&self, board: &impl Board, survey: &Survey) -> u64 {
        let certain_ns = self.certain_ns.saturating_mul(1 + survey.siblings.count);
        board.me().terms.share.whole_of(certain_ns).max(SHORTEST_PAUSE_NS)
    }

    /// For `observe` mode: counts the delays that are due, then drops the debts behind them.
    pub fn waive(board: &impl Board, now: u64, survey: &Survey, work: &Work, launch: &Launch) {
        let me = board.me();
        let share_delay_ns = Self::share_delay_ns(board, now, survey, work, launch);
        board.add(Word::Throttled(me.seat), me.limit_debt_ns(board, now).max(share_delay_ns));
        me.update_limit(board, |_, word| word.min(now));
        board.add(
            Word::VirtualTime(me.seat),
            me.terms.share.whole_of(share_delay_ns).wrapping_neg(),
        );
    }
}
