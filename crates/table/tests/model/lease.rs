//! Taking and handing over the lease, by the real scheduler on the real words.

use crate::busy_process::BusyProcess;
use crate::scheduler_slot::Futex;
use crate::*;
use gpufrac_scheduler::{SharedState, State, Word};

struct Process {
    busy: BusyProcess,
    /// What its launches would sleep on, if it is waiting for the lease.
    futex: Option<Futex>,
}

/// One for each tenant.
fn processes<const N: usize>() -> [Process; N] {
    let members: [_; N] = std::array::from_fn(|index| join(index as u64 + 1));
    let slots = members.map(|member| member.scheduler_slot(None));
    BusyProcess::start(slots).map(|busy| Process { busy, futex: None })
}

impl Process {
    /// Takes a step, as the shim does.
    fn ask(mut self) -> Self {
        let futex = self.busy.slot.futex();
        self.busy.review();
        Self { futex: Some(futex).filter(|_| !self.has_lease()), ..self }
    }

    /// Its work has ended, and it has no more.
    fn rest(mut self) -> Self {
        self.busy.finish();
        assert!(matches!(self.busy.state(), State::Free | State::Throttled));
        self
    }

    /// Fails if it is waiting and has not been woken.
    fn wake(mut self) -> Self {
        match self.futex.take() {
            Some(futex) => {
                futex.wait(std::time::Duration::MAX);
                self.ask()
            }
            None => self,
        }
    }

    fn has_lease(&self) -> bool {
        matches!(self.busy.state(), State::Holding | State::Draining)
    }
}

/// Everyone asks again, so that an offer is taken up. Then the lease must go round them all.
fn assert_all_get_the_lease_alone(waiting: Vec<Process>) {
    assert!(waiting.iter().filter(|process| process.has_lease()).count() <= 1);
    let mut waiting: Vec<_> = waiting.into_iter().map(Process::ask).collect();
    while !waiting.is_empty() {
        let mut holders: Vec<_> = waiting.extract_if(.., |process| process.has_lease()).collect();
        assert_eq!(holders.len(), 1);
        holders.remove(0).rest();
        waiting = waiting.into_iter().map(Process::ask).collect();
    }
}

#[test]
fn of_two_that_find_the_lease_vacant_one_gets_it() {
    check(2, || {
        let [first, second] = processes();
        let other = spawn(|| first.ask());
        assert_all_get_the_lease_alone(vec![second.ask(), other.join().unwrap()]);
    });
}

#[test]
fn one_that_starts_to_wait_as_the_holder_leaves_gets_the_lease_or_is_woken() {
    check(2, || {
        let [holder, newcomer] = processes();
        let holder = holder.ask();
        assert!(holder.has_lease());
        let leaving = spawn(|| holder.rest());
        let newcomer = newcomer.ask();
        leaving.join().unwrap();
        assert!(newcomer.wake().has_lease());
    });
}

#[test]
fn a_lease_that_is_handed_over_as_two_start_to_wait_goes_to_one() {
    check(1, || {
        let [holder, first, second] = processes();
        let holder = holder.ask();
        let (leaving, other) = (spawn(|| holder.rest()), spawn(|| first.ask()));
        let waiting = vec![second.ask(), other.join().unwrap()];
        leaving.join().unwrap();
        assert_all_get_the_lease_alone(waiting);
    });
}

#[test]
fn siblings_that_open_their_account_together_end_up_with_one() {
    check(2, || {
        let members = [join(1), join(1)];
        let sibling = Arc::clone(&members[0]);
        let other = spawn(move || sibling.scheduler_slot(None));
        let slots = [members[1].scheduler_slot(None), other.join().unwrap()];
        for (slot, member) in slots.into_iter().zip(members.iter().rev()) {
            let slot = if slot.is_current() { slot } else { member.scheduler_slot(Some(&slot)) };
            slot.add(Word::GpuTime(slot.me().slot), 1);
        }
        assert_eq!(members[0].roster_snapshot().live.totals()[&TenantKey(1)].gpu_time_ns, 2);
    });
}
