//! Waiting for other processes' swaps.

use crate::gpu::Gpu;
use gpufrac_policy::Bytes;
use gpufrac_policy::swap::{Plan, Residence};
use gpufrac_table::now_ms;
use std::time::{Duration, Instant};

/// How long a process waits for another's swap that is under way, before it goes on regardless.
pub const MOVE_TIMEOUT: Duration = Duration::from_secs(120);
const MOVE_POLL: Duration = Duration::from_millis(100);

/// A fixed tenant's quota is cleared as it arrives, so that nothing it does later has to wait.
pub fn wait_for_quota(gpu: &Gpu) {
    if gpu.has_swapping() && gpu.member.with_card(|card, own| card.is_set_aside(own)) {
        gpu.member.wake_swappers();
        wait_while(gpu, || gpu.member.with_card(|card, _| Plan::new(card, now_ms()).is_clearing));
    }
}

/// For a call that may take more than was claimed for it, and so could take a restore's room.
pub fn wait_for_restores(gpu: &Gpu) {
    let is_restoring = || {
        gpu.member.with_card(|card, own| {
            let mut moving = card.processes.iter().filter(|it| it.is_moving());
            !card.is_set_aside(own) && moving.any(|it| it.status.residence == Residence::SwappingIn)
        })
    };
    if gpu.has_swapping() {
        wait_while(gpu, is_restoring);
    }
}

/// What is being swapped in. The table counts it from the start of its restore.
pub fn arriving(gpu: &Gpu) -> Bytes {
    if !gpu.has_swapping() {
        return Bytes(0);
    }
    gpu.member.with_card(|card, _| {
        let all = card.processes.iter();
        all.filter(|it| it.status.residence == Residence::SwappingIn).map(|it| it.held).sum()
    })
}

pub fn wait_while(gpu: &Gpu, condition: impl Fn() -> bool) {
    let since = Instant::now();
    loop {
        let futex = gpu.member.swap_futex();
        if !condition() || since.elapsed() > MOVE_TIMEOUT {
            return;
        }
        futex.wait(MOVE_POLL);
        gpu.member.reclaim_dead();
    }
}
