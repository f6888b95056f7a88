//! What counts against a limit, against a reservation, and against a share.
//!
//! A limit and a reservation count the time that kernels ran. Virtual time counts the time that
//! others were kept off the GPU: all of a quantum, with its pauses, or else kernels and the switches
//! that they caused.

use crate::contention::Contention;
use crate::{Ns, Scheduler, SharedState, Status, TUNING, Word, scale};
use gpufrac_policy::Priority;

/// The bills of one step, added up.
struct Usage {
    gpu_ns: Ns,
    launches: i64,
    started_at: Ns,
    /// The most that one of their segments has been billed in all.
    max_whole_ns: Ns,
}

impl Scheduler {
    pub(crate) fn charge(&mut self, shared: &impl SharedState, now: Ns, elapsed_ns: Ns) {
        let (me, usage) = (shared.me(), self.take_bills(now));
        let absent_ns = self.tracker.probes.take_absent_ns(now);
        let taken_ns = if !self.state.has_lease() {
            usage.gpu_ns + self.switching_ns(now, &usage)
        } else if self.tracker.probes.cover(now - elapsed_ns) {
            // Any longer, and we were stopped and lost the lease.
            (elapsed_ns - absent_ns).min(TUNING.lease_ns)
        } else {
            elapsed_ns.min(TUNING.lease_ns) / (1 + self.contention.saturating_crowd)
                - absent_ns.min(0)
        };
        if taken_ns != 0 {
            let Contention { min_vtime, rival_vtime_ns, .. } = self.contention;
            me.charge_vtime(shared, min_vtime, taken_ns, rival_vtime_ns);
        }
        // Within its reservation high priority goes first, so that has to count all that it takes.
        let spent_ns =
            if me.entitlement.priority == Priority::High { taken_ns } else { usage.gpu_ns };
        if spent_ns > 0 {
            let quantum_ns =
                self.contention.rival.map_or(TUNING.min_quantum_ns, |_| self.quantum_ns(me));
            let quantum_ns = usage.max_whole_ns + quantum_ns;
            shared.payers().for_each(|payer| payer.charge_share(shared, now, spent_ns, quantum_ns));
        }
        if usage.gpu_ns > 0 {
            shared.add(Word::GpuTime(me.slot), usage.gpu_ns);
            shared.payers().for_each(|it| it.charge_limit(shared, usage.started_at, usage.gpu_ns));
        }
        if !self.state.has_lease() && self.contention.has_protected_rival() {
            self.preempted_until = self.preempted_until.max(now - TUNING.round_ns)
                + scale(taken_ns, me.share().recip()).min(TUNING.round_ns);
        }
    }

    fn take_bills(&mut self, now: Ns) -> Usage {
        let mut usage = Usage { gpu_ns: 0, launches: 0, started_at: now, max_whole_ns: 0 };
        for bill in self.tracker.bills.drain(..) {
            self.activity.add_work(&bill);
            usage.gpu_ns += bill.gpu_ns;
            usage.launches += bill.launches;
            usage.started_at = usage.started_at.min(bill.started_at);
            usage.max_whole_ns = usage.max_whole_ns.max(bill.whole_ns);
        }
        // Totals only rise, so what unfinished work was billed too much comes off the next bills.
        let due_ns = usage.gpu_ns.min(now - usage.started_at) - self.refund_ns;
        (usage.gpu_ns, self.refund_ns) = (due_ns.max(0), (-due_ns).max(0));
        usage
    }

    /// What work that ran without the lease has cost the rival. One with a backlog keeps the GPU for
    /// a slice, and any other may lose it after each of its kernels.
    fn switching_ns(&self, now: Ns, usage: &Usage) -> Ns {
        let Some(rival) = self.contention.rival else { return 0 };
        let turnover_ns = match rival.status.has(Status::BACKLOGGED) {
            true => TUNING.slice_wait_ns(1),
            false => TUNING.preemption_ns,
        };
        let max_switches = (now - usage.started_at) as f64 / turnover_ns as f64;
        scale(TUNING.preemption_ns, max_switches.min(usage.launches as f64))
    }
}
