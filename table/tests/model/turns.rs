//! Taking and handing over the turn, by the real scheduler on real seats.

use crate::clock::now_ns;
use crate::seat::{Bell, Seat};
use crate::*;
use gpufrac_policy::compute::{Board, Launch, Role, Scheduler, Verdict, Word, Work};

struct Process {
    seat: Seat,
    scheduler: Scheduler,
    /// What its launch sleeps on, if it was told to wait.
    bell: Option<Bell>,
}

/// One for each tenant, all of them lately at work.
fn processes<const N: usize>() -> [Process; N] {
    let members: [_; N] = std::array::from_fn(|index| join(index as u64 + 1));
    members.map(|member| {
        let seat = member.seat(None);
        seat.store(Word::ActiveAt(seat.me().seat), now_ns());
        Process { seat, scheduler: Scheduler::default(), bell: None }
    })
}

impl Process {
    /// Asks about a launch that needs the turn, as the shim does.
    fn launch(mut self) -> Self {
        let bell = self.seat.bell();
        self.scheduler.note_saturated(now_ns());
        let verdict =
            self.scheduler.admit(&self.seat, now_ns(), &Work::default(), &mut Launch::default());
        assert_eq!(verdict == Verdict::Go, self.has_turn());
        Self { bell: Some(bell).filter(|_| verdict != Verdict::Go), ..self }
    }

    /// Its work has ended, and it has no more.
    fn rest(mut self) -> Self {
        self.scheduler.review(&self.seat, now_ns(), &Work { is_parked: true, ..Work::default() });
        assert_eq!(self.scheduler.role(), Role::Light);
        self
    }

    /// Fails if it is waiting and has not been rung.
    fn wake(mut self) -> Self {
        match self.bell.take() {
            Some(bell) => {
                bell.wait(std::time::Duration::MAX);
                self.launch()
            }
            None => self,
        }
    }

    fn has_turn(&self) -> bool {
        self.scheduler.role() == Role::Holding
    }
}

/// Everyone asks again, so that an offer is taken up. Then the turn must go round them all.
fn assert_all_get_a_turn_alone(waiting: Vec<Process>) {
    assert!(waiting.iter().filter(|process| process.has_turn()).count() <= 1);
    let mut waiting: Vec<_> = waiting.into_iter().map(Process::launch).collect();
    while !waiting.is_empty() {
        let mut holders: Vec<_> = waiting.extract_if(.., |process| process.has_turn()).collect();
        assert_eq!(holders.len(), 1);
        holders.remove(0).rest();
        waiting = waiting.into_iter().map(Process::launch).collect();
    }
}

#[test]
fn of_two_that_find_the_turn_vacant_one_gets_it() {
    check(2, || {
        let [first, second] = processes();
        let other = spawn(|| first.launch());
        assert_all_get_a_turn_alone(vec![second.launch(), other.join().unwrap()]);
    });
}

#[test]
fn one_that_starts_to_wait_as_the_holder_leaves_gets_the_turn_or_is_woken() {
    check(2, || {
        let [holder, newcomer] = processes();
        let holder = holder.launch();
        assert!(holder.has_turn());
        let leaving = spawn(|| holder.rest());
        let newcomer = newcomer.launch();
        leaving.join().unwrap();
        assert!(newcomer.wake().has_turn());
    });
}

#[test]
fn a_turn_that_is_handed_over_as_two_start_to_wait_goes_to_one() {
    check(1, || {
        let [holder, first, second] = processes();
        let holder = holder.launch();
        let (leaving, other) = (spawn(|| holder.rest()), spawn(|| first.launch()));
        let waiting = vec![second.launch(), other.join().unwrap()];
        leaving.join().unwrap();
        assert_all_get_a_turn_alone(waiting);
    });
}

#[test]
fn siblings_that_open_their_account_together_end_up_with_one() {
    check(2, || {
        let members = [join(1), join(1)];
        let sibling = Arc::clone(&members[0]);
        let other = spawn(move || sibling.seat(None));
        let seats = [members[1].seat(None), other.join().unwrap()];
        let seats = seats.into_iter().zip(members.iter().rev());
        let seats: Vec<_> = seats
            .map(|(seat, member)| if seat.is_current() { seat } else { member.seat(Some(&seat)) })
            .collect();
        seats.iter().for_each(|seat| seat.add(Word::GpuTime(seat.me().seat), 1));
        assert_eq!(members[0].standing().live.totals()[&TenantKey(1)].gpu_time_ns, 2);
    });
}
