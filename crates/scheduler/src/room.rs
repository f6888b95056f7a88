//! How much work a process may have queued. Submitted work can't be taken back, so this is the
//! whole of the policy: whoever is behind has room, and whoever is ahead has none.

use crate::survey::{Class, Contender};
use crate::{Ns, Peer, Scheduler, SharedState, Status, TUNING, scale};
use gpufrac_policy::Priority;
use std::cmp::Ordering;

impl Scheduler {
    /// The length of a turn.
    pub(crate) fn turn_ns(&self, me: Peer) -> Ns {
        let part = me.share() / (me.share() + self.survey.rival_shares);
        (scale(TUNING.round_ns, part) / self.survey.processes()).max(TUNING.min_turn_ns)
    }

    /// This process's part of what the tenant has earned of its share and not spent.
    pub(crate) fn share_credit_ns(&self, shared: &impl SharedState, now: Ns) -> Ns {
        let credits = shared.payers().map(|it| scale(it.unspent_ns(shared, now), it.share()));
        credits.min().unwrap_or(0) / self.survey.processes()
    }

    /// The GPU time by which the tenant is ahead of a rival that leads by `rival_lead_ns`.
    fn ahead_ns(&self, shared: &impl SharedState, rival_lead_ns: Ns) -> Ns {
        let me = shared.me();
        scale(me.lead_ns(shared, self.survey.min_vtime) - rival_lead_ns, me.share())
    }

    /// How much more the holder may run before the lease is another's.
    pub(crate) fn holders_room_ns(&self, shared: &impl SharedState, now: Ns) -> Ns {
        let (me, status) = (shared.me(), self.status());
        let Some(rival) = self.survey.rival else { return Ns::MAX };
        let rank = Contender::new(shared, me, status, self.survey.min_vtime, now).rank;
        let turn_left_ns = self.turn_ns(me) - (now - self.turn_began_at);
        match rival.rank.class.cmp(&rank.class) {
            // A rank's turn ends with its leader's.
            _ if status.has(Status::DEFERRED) && rival.rank < rank => 0,
            _ if status.has(Status::FAVOURED) && rank < rival.rank => {
                turn_left_ns.max(TUNING.slice_ns / 2)
            }
            Ordering::Less if rival.rank.class == Class::Urgent => 0,
            Ordering::Equal if rival.tenant != me.tenant => {
                turn_left_ns.max(scale(rival.rank.lead_ns - rank.lead_ns, me.share()))
            }
            Ordering::Less | Ordering::Equal => turn_left_ns,
            Ordering::Greater => {
                turn_left_ns.max(self.share_credit_ns(shared, now)).max(TUNING.backlog_ns)
            }
        }
    }

    /// How much a process may queue without the lease.
    pub(crate) fn guests_room_ns(&self, shared: &impl SharedState, now: Ns) -> Ns {
        let (me, activity) = (shared.me(), &self.activity);
        if self.survey.rival.is_none() || !self.is_enforcing {
            return Ns::MAX;
        }
        // A burst need not wait for the lease, but work that goes on and on takes turns.
        let takes_turns =
            activity.is_saturating && now - activity.burst_began_at >= TUNING.credit_ns;
        if takes_turns || self.status().has(Status::DEFERRED) {
            return 0;
        }
        if self.survey.is_siblings_turn && !activity.is_saturating {
            return TUNING.backlog_ns;
        }
        let credit_ns = self.share_credit_ns(shared, now);
        if self.survey.has_protected_rival() {
            // Two that are both owed time lose less by taking turns than by switching.
            let may_intrude = !self.is_owed || me.terms.priority == Priority::High;
            // Each restart costs switches too, so pauses are few and long.
            let rest_ns = if self.state.may_launch() { 0 } else { TUNING.period_ns };
            let may_intrude = may_intrude && self.intruded_until + rest_ns < now;
            return if may_intrude { credit_ns.min(TUNING.backlog_ns) } else { 0 };
        }
        let room_ns = match self.survey.rival_lead_ns {
            _ if activity.is_saturating => credit_ns,
            None => Ns::MAX,
            Some(_) if shared.payers().any(|it| it.terms.priority == Priority::Low) => credit_ns,
            Some(lead_ns) => credit_ns.max(self.turn_ns(me) - self.ahead_ns(shared, lead_ns)),
        };
        // Hysteresis, or it would stop and start for every launch, and each start costs two switches.
        if self.state.may_launch() || room_ns > TUNING.backlog_ns { room_ns } else { 0 }
    }

    /// Whether the next launch is so long that it would take from neighbours that have only paused.
    /// A tenant that is ahead starts it once they have been idle for as long as it would run.
    pub(crate) fn is_too_long(&self, shared: &impl SharedState, now: Ns) -> bool {
        self.next_launch_ns > TUNING.min_turn_ns
            && self.survey.rival.is_none()
            && self.survey.neighbours_busy_until > now - self.next_launch_ns
            && self.ahead_ns(shared, 0) > TUNING.min_turn_ns
            && shared.me().unspent_ns(shared, now) < 0
    }

    /// How deep a queue may be, whoever's turn it is.
    pub(crate) fn depth_ns(&self, shared: &impl SharedState, now: Ns) -> Ns {
        let survey = &self.survey;
        let depth_ns = if survey.has_high_priority_neighbour && !self.is_owed {
            TUNING.urgent_depth_ns
        } else if survey.ranks.has(Status::CONTENDING) && survey.rival.is_some() {
            // Ranks can then stop within a step or two of each other.
            TUNING.backlog_ns
        } else if survey.neighbours.has(Status::PRESSED) {
            // Credit buys depth, and borrowed time comes in small pieces.
            self.share_credit_ns(shared, now).max(TUNING.backlog_ns)
        } else {
            TUNING.max_depth_ns / survey.processes()
        };
        // Half, because the kernels may take longer than predicted.
        let limited_ns = self.limit_credit_ns.map(|ns| (ns / 2 / survey.processes()).max(1));
        depth_ns.min(limited_ns.unwrap_or(Ns::MAX))
    }
}
