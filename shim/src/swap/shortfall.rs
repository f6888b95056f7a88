//! A call that its quota allows, but that the card has no room for.
//!
//! The hook fails as for any refusal, having undone what it did. The call then waits *outside* the
//! gate, where its process can be swapped out like any other, and is made again. So two processes
//! that each want what the other holds can't deadlock.

use super::{measure, report};
use crate::gpu::Gpu;
use crate::{gate, lock};
use gpufrac_policy::Bytes;
use gpufrac_policy::swap::{MARGIN, Ms, Obstacle, Plan, Residence, Verdict, Wait};
use gpufrac_table::now_ms;
use std::cell::Cell;
use std::sync::MutexGuard;
use std::time::Duration;

/// A call is made this often at most, however often others get to the room first.
const MAX_ATTEMPTS: u32 = 50;
const POLL: Duration = Duration::from_millis(50);
/// How often a waiter looks for the dead and measures the card.
pub(super) const MEASURE_PERIOD: Ms = 250;
/// The driver takes a moment to free what a dead process held, and that looks unmanaged meanwhile.
const UNMANAGED_TIMEOUT: Ms = 1000;
/// A wait that is longer than any one swap gets a line.
pub(super) const LONG_WAIT: Ms = 30_000;

#[derive(Clone, Copy)]
pub enum Need {
    /// All that the process has to have on the card.
    Exactly(Bytes),
    /// The driver has said that the card is full, and only the driver knows by how much.
    AtLeast(Bytes),
}

thread_local! {
    static SHORTFALL: Cell<Option<(&'static Gpu, Need)>> = const { Cell::new(None) };
    static IS_LAST_ATTEMPT: Cell<bool> = const { Cell::new(false) };
}

/// Notes that this thread's call is about to fail for want of room. If it returns true the call will
/// be made again, so the failure is not to be counted or reported.
pub fn defer(gpu: &'static Gpu, need: Need) -> bool {
    let is_deferred = !IS_LAST_ATTEMPT.get();
    SHORTFALL.set(is_deferred.then_some((gpu, need)));
    is_deferred
}

/// The attempts of one call. While it lives, the room that the call has waited for stays its own.
#[derive(Default)]
pub struct Attempts {
    count: u32,
    guesses: u32,
    /// A process waits for one call at a time on each GPU.
    waiting_on: Option<(&'static Gpu, MutexGuard<'static, ()>)>,
}

impl Attempts {
    /// For a call that has failed with "out of memory". Returns whether to make it again.
    #[cold]
    #[inline(never)]
    pub fn wait(this: &mut Option<Self>) -> bool {
        let Some((gpu, need)) = SHORTFALL.take() else { return false };
        let this = this.get_or_insert_default();
        if this.waiting_on.as_ref().is_none_or(|(known, _)| !std::ptr::eq(*known, gpu)) {
            this.withdraw();
            this.waiting_on = Some((gpu, lock(&gpu.swap.one_waiter)));
        }
        let quota = gpu.member.roster_snapshot().tenant().quota;
        let (goal, is_new) = match need {
            Need::Exactly(goal) => (goal, true),
            // The first time, measuring the card is likely to be enough.
            Need::AtLeast(goal) => {
                let goal_at =
                    |guess: u32| goal.saturating_add(Bytes(MARGIN.0 * ((1 << guess) - 1)));
                this.guesses += 1;
                let is_new = this.guesses == 1 || goal_at(this.guesses - 2) < quota;
                (goal_at(this.guesses - 1).min(quota), is_new)
            }
        };
        this.count += 1;
        IS_LAST_ATTEMPT.set(!(is_new && this.count < MAX_ATTEMPTS && wait_for_room(gpu, goal)));
        if IS_LAST_ATTEMPT.get() {
            this.withdraw();
        }
        true
    }

    fn withdraw(&mut self) {
        if let Some((gpu, _alone)) = self.waiting_on.take() {
            gpu.update_swap(|own| own.allocation = None);
        }
    }
}

impl Drop for Attempts {
    fn drop(&mut self) {
        IS_LAST_ATTEMPT.set(false);
        self.withdraw();
    }
}

/// False if swapping can't make the room.
fn wait_for_room(gpu: &Gpu, goal: Bytes) -> bool {
    let began_at = now_ms();
    // Before anyone acts on the last figure, which may be hours old.
    look_around(gpu);
    gpu.update_swap(|own| {
        own.allocation = Some(Wait { goal, since: own.allocation.map_or(began_at, |it| it.since) });
    });
    let (mut looked_at, mut hopeful_at) = (began_at, began_at);
    loop {
        let (futex, now) = (gpu.member.swap_futex(), now_ms());
        let (verdict, may_clear) = gpu.member.with_card(|card, own| {
            let is_swappable = gpu.member.roster_snapshot().tenant().limits.is_swappable();
            let verdict = Plan::new(card, now).verdicts.remove(&own);
            (verdict, is_swappable && card.unmanaged > MARGIN)
        });
        match verdict.unwrap_or(Verdict::Hopeless) {
            // It will never come back, and the gate has the call's answer.
            _ if gpu.member.swap_status().obstacle == Some(Obstacle::Lost) => return false,
            // If it has been swapped out meanwhile, the swapper brings it back first.
            Verdict::Go { is_first }
                if gpu.member.swap_status().residence == Residence::Resident =>
            {
                gpu.update_swap(|own| own.activity.admitted(now, is_first));
                return true;
            }
            Verdict::Hopeless if !may_clear || now > hopeful_at + UNMANAGED_TIMEOUT => {
                return false;
            }
            Verdict::Hopeless => {}
            Verdict::Wait(awaited) if now > began_at + LONG_WAIT => {
                log_once!(Warn, "{}", report::waiting(gpu, goal, now - began_at, Some(&awaited)));
                hopeful_at = now;
            }
            _ => hopeful_at = now,
        }
        futex.wait(POLL);
        if now_ms() >= looked_at + MEASURE_PERIOD {
            look_around(gpu);
            looked_at = now_ms();
        }
    }
}

fn look_around(gpu: &Gpu) {
    gpu.member.reclaim_dead();
    gate::if_open(|| gpu.nvml().and_then(|device| measure::unmanaged(gpu, device)));
}
