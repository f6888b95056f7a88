//! Taking, keeping and passing on the turn.

use super::roles::Role;
use super::{Launch, Scheduler, Work};
use crate::compute::board::{Board, Turn, Want, Word};
use crate::compute::survey::{Class, Contender};
use crate::compute::{MICROSECOND, MILLISECOND, SECOND};

/// A hand-over costs about 200 µs, and a share is off by up to one turn. Turns shorten as more
/// processes wait, so that a round stays near `ROUND_NS`.
const TURN_NS: std::ops::RangeInclusive<u64> = 6 * MILLISECOND..=20 * MILLISECOND;
const ROUND_NS: u64 = 160 * MILLISECOND;
/// Work this late at the end of a turn may be waiting for a launch on another stream.
const SUSPECT_NS: u64 = 300 * MICROSECOND;
/// How long a tenant goes without a turn for what its processes do without one, by its lead. They
/// can keep it in the lead for ever, and may be waiting for the very process that is queued.
const STARVED_NS: std::ops::RangeInclusive<u64> = 250 * MILLISECOND..=2 * SECOND;

impl Scheduler {
    pub(super) fn move_turn(&mut self, board: &impl Board, now: u64, work: &Work, before: Role) {
        let me = board.me().seat;
        self.note_wait(board, now);
        if self.role == Role::Light
            && before == Role::Light
            && Turn::read(board).holder() != Some(me)
        {
            return;
        }
        // Published before the turn is read. One who leaves reads wants after clearing its own, or
        // after vacating the turn, so a newcomer either is offered the turn or finds it vacant.
        Want::publish(self.want(work), board, now);
        let turn = Turn::read(board);
        let keeps = if turn.holder() == Some(me) {
            self.keep_or_pass(board, now, work, turn)
        } else {
            self.role != Role::Light
                && turn.end(now).is_none()
                && self.fill_vacancy(board, now, work, turn)
        };
        self.is_draining &= keeps;
        self.turn_started = keeps.then(|| self.turn_started.unwrap_or(now));
        match (self.role, keeps) {
            (Role::Asking | Role::Queued, true) => {
                (self.cut_in, self.role) = (self.role == Role::Asking, Role::Holding);
            }
            (Role::Holding, false) => self.role = Role::Queued,
            _ => return,
        }
        Want::publish(self.want(work), board, now);
    }

    fn note_wait(&mut self, board: &impl Board, now: u64) {
        let siblings = self.survey.siblings;
        self.queued_since = (self.role == Role::Queued).then(|| self.queued_since.unwrap_or(now));
        self.is_starved = self.queued_since.is_some_and(|since| {
            let lead_ns = board.me().lead_ns(board).max(0).cast_unsigned();
            let patience_ns = (STARVED_NS.start() + lead_ns).min(*STARVED_NS.end());
            let waited_ns = now.saturating_sub(since.max(siblings.served_at));
            siblings.has_free && !siblings.has_earlier && waited_ns > patience_ns
        });
    }

    fn want(&self, work: &Work) -> Option<Want> {
        match self.role {
            Role::Light => None,
            Role::Asking => Some(Want::Asking),
            Role::Loose => Some(Want::Loose),
            Role::Queued if !work.is_running && self.is_starved => Some(Want::Starved),
            Role::Queued if !work.is_running => Some(Want::Waiting),
            Role::Queued | Role::Holding => Some(Want::Finishing),
        }
    }

    fn as_contender(&self, board: &impl Board, now: u64, work: &Work) -> Option<Contender> {
        self.want(work).map(|want| Contender::new(board, board.me(), want, now))
    }

    /// Returns whether the turn came to us.
    fn fill_vacancy(&self, board: &impl Board, now: u64, work: &Work, turn: Turn) -> bool {
        // A holder that let its lease lapse is stopped or dead. If not, it will say so again.
        if let Some(lapsed) = turn.holder() {
            board.store(Word::Want(lapsed), 0);
        }
        let rival = self.survey.best.filter(|best| Some(best.peer.seat) != turn.holder());
        let next = self
            .as_contender(board, now, work)
            .into_iter()
            .chain(rival)
            .min_by_key(|next| next.rank);
        let next = next.map(|next| next.peer.seat);
        turn.pass(board, next, now) && next == Some(board.me().seat)
    }

    /// Returns whether we still have the turn.
    fn keep_or_pass(&mut self, board: &impl Board, now: u64, work: &Work, turn: Turn) -> bool {
        let me = board.me();
        board.store(Word::ServedAt(me.seat), now);
        let is_due = self.role == Role::Light || self.is_owed_to_another(board, now, work);
        self.is_draining = is_due && self.role == Role::Holding && work.is_running;
        if !is_due || self.is_draining {
            return turn.pass(board, Some(me.seat), now);
        }
        let next = self.survey.best.map(|best| best.peer.seat);
        if turn.pass(board, next, now) && next.is_none() {
            // Someone may have begun to wait since the survey, and seen the turn still taken.
            let waiting =
                board.peers().iter().filter(|peer| Want::of(board, peer.seat, now).is_some());
            waiting.for_each(|peer| board.ring(peer.seat));
        }
        false
    }

    fn turn_ns(&self) -> u64 {
        (ROUND_NS / (self.survey.contenders + 1)).clamp(*TURN_NS.start(), *TURN_NS.end())
    }

    fn is_owed_to_another(&self, board: &impl Board, now: u64, work: &Work) -> bool {
        let (Some(best), Some(mut me), Some(started)) =
            (self.survey.best, self.as_contender(board, now, work), self.turn_started)
        else {
            return false;
        };
        // Work in flight is as good as used, except by a loose process, which doesn't wait for it.
        let committed_ns = if self.role == Role::Loose { 0 } else { work.left.likely_ns };
        if best.peer.tenant != me.peer.tenant {
            me.rank.lead_ns =
                me.rank.lead_ns.saturating_add_unsigned(me.peer.terms.share.whole_of(committed_ns));
        }
        // Two bursts that are both within their shares may as well overlap, as they would without us.
        let is_due_too = self.cut_in && me.peer.share_debt_ns(board, now) == 0;
        let cuts_in = (best.want == Want::Asking && !is_due_too)
            || (best.rank.class == Class::Urgent && me.rank.class != Class::Urgent);
        best.rank < me.rank && (cuts_in || now - started + committed_ns >= self.turn_ns())
    }

    /// Whether a draining holder should let `launch` go, because its other work may depend on it.
    pub(super) fn may_unblock(&self, now: u64, work: &Work, launch: &Launch) -> bool {
        let has_time = self.turn_started.is_some_and(|started| now - started < 2 * self.turn_ns());
        launch.stream_is_idle && work.overdue_ns > SUSPECT_NS && has_time
    }
}
