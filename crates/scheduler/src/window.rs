//! The queue window: how much work a process may have queued. Submitted work can't be taken back, so
//! this is the whole policy: it is open for whoever is behind, and closed for whoever is ahead.

use crate::contention::{Class, Contender};
use crate::{Ns, Peer, Scheduler, SharedState, Status, TUNING, scale};
use gpufrac_policy::Priority;
use std::cmp::Ordering;

impl Scheduler {
    /// For how long the lease is held at a time.
    pub(crate) fn quantum_ns(&self, me: Peer) -> Ns {
        let part = me.share() / (me.share() + self.contention.rival_shares);
        (scale(TUNING.round_ns, part) / self.contention.processes()).max(TUNING.min_quantum_ns)
    }

    /// This process's part of what the tenant has earned of its share and not spent.
    pub(crate) fn share_credit_ns(&self, shared: &impl SharedState, now: Ns) -> Ns {
        let credits = shared.payers().map(|it| scale(it.unspent_ns(shared, now), it.share()));
        credits.min().unwrap_or(0) / self.contention.processes()
    }

    /// The GPU time by which the tenant is ahead of a rival whose virtual time is `rival_vtime_ns`.
    fn ahead_ns(&self, shared: &impl SharedState, rival_vtime_ns: Ns) -> Ns {
        let me = shared.me();
        scale(me.vtime_ns(shared, self.contention.min_vtime) - rival_vtime_ns, me.share())
    }

    /// How much more the holder may run before the lease is another's.
    pub(crate) fn holder_window_ns(&self, shared: &impl SharedState, now: Ns) -> Ns {
        let (me, status) = (shared.me(), self.status());
        let Some(rival) = self.contention.rival else { return Ns::MAX };
        let key = Contender::new(shared, me, status, self.contention.min_vtime, now).key;
        let quantum_left_ns = self.quantum_ns(me) - (now - self.quantum_began_at);
        match rival.key.class.cmp(&key.class) {
            // A rank's quantum ends with its leader's.
            _ if status.has(Status::DEFERRED) && rival.key < key => 0,
            _ if status.has(Status::FAVOURED) && key < rival.key => {
                quantum_left_ns.max(TUNING.slice_ns / 2)
            }
            Ordering::Less if rival.key.class == Class::Urgent => 0,
            Ordering::Equal if rival.tenant != me.tenant => {
                quantum_left_ns.max(scale(rival.key.vtime_ns - key.vtime_ns, me.share()))
            }
            Ordering::Less | Ordering::Equal => quantum_left_ns,
            Ordering::Greater => {
                quantum_left_ns.max(self.share_credit_ns(shared, now)).max(TUNING.backlog_ns)
            }
        }
    }

    /// How much a process may queue without the lease.
    pub(crate) fn opportunistic_window_ns(&self, shared: &impl SharedState, now: Ns) -> Ns {
        let (me, activity) = (shared.me(), &self.activity);
        if self.contention.rival.is_none() || !self.is_enforcing {
            return Ns::MAX;
        }
        // A burst need not wait for the lease, but work that goes on and on must.
        let must_contend =
            activity.is_saturating && now - activity.burst_began_at >= TUNING.credit_ns;
        if must_contend || self.status().has(Status::DEFERRED) {
            return 0;
        }
        if self.contention.sibling_has_lease && !activity.is_saturating {
            return TUNING.backlog_ns;
        }
        let credit_ns = self.share_credit_ns(shared, now);
        if self.contention.has_protected_rival() {
            // Two that are both lagging lose less by taking turns than by switching.
            let may_preempt = !self.is_lagging || me.entitlement.priority == Priority::High;
            // Each restart costs switches too, so pauses are few and long.
            let rest_ns = if self.state.may_launch() { 0 } else { TUNING.period_ns };
            let may_preempt = may_preempt && self.preempted_until + rest_ns < now;
            return if may_preempt { credit_ns.min(TUNING.backlog_ns) } else { 0 };
        }
        let window_ns = match self.contention.rival_vtime_ns {
            _ if activity.is_saturating => credit_ns,
            None => Ns::MAX,
            Some(_) if shared.payers().any(|it| it.entitlement.priority == Priority::Low) => {
                credit_ns
            }
            Some(vtime_ns) => credit_ns.max(self.quantum_ns(me) - self.ahead_ns(shared, vtime_ns)),
        };
        // Hysteresis, or it would stop and start for every launch, and each start costs two switches.
        if self.state.may_launch() || window_ns > TUNING.backlog_ns { window_ns } else { 0 }
    }

    /// Whether the next launch is so long that it would take from neighbours that have only paused.
    /// A tenant that is ahead starts it once they have been idle for as long as it would run.
    pub(crate) fn is_launch_too_long(&self, shared: &impl SharedState, now: Ns) -> bool {
        self.next_launch_ns > TUNING.min_quantum_ns
            && self.contention.rival.is_none()
            && self.contention.neighbours_busy_until > now - self.next_launch_ns
            && self.ahead_ns(shared, 0) > TUNING.min_quantum_ns
            && shared.me().unspent_ns(shared, now) < 0
    }

    /// How deep a queue may be, whoever has the lease.
    pub(crate) fn depth_ns(&self, shared: &impl SharedState, now: Ns) -> Ns {
        let contention = &self.contention;
        let depth_ns = if contention.has_high_priority_neighbour && !self.is_lagging {
            TUNING.urgent_depth_ns
        } else if contention.ranks.has(Status::CONTENDING) && contention.rival.is_some() {
            // Ranks can then stop within a step or two of each other.
            TUNING.backlog_ns
        } else if contention.neighbours.has(Status::NEARLY_LAGGING) {
            // Credit buys depth, and borrowed time comes in small pieces.
            self.share_credit_ns(shared, now).max(TUNING.backlog_ns)
        } else {
            TUNING.max_depth_ns / contention.processes()
        };
        // Half, because the kernels may take longer than predicted.
        let limited_ns = self.limit_credit_ns.map(|ns| (ns / 2 / contention.processes()).max(1));
        depth_ns.min(limited_ns.unwrap_or(Ns::MAX))
    }
}
