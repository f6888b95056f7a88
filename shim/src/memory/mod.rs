//! The memory quota.
//!
//! Every path has one shape: claim bytes from the tenant's quota, call the driver, and keep only
//! what the card really lost. A record is taken out *before* the driver frees its object and its
//! bytes are given back *after*, so an address that another thread gets meanwhile confuses nothing.
//! What passes no allocation hook is measured instead, by [`implicit`].
//!
//! A `GpuMemory` has one GPU's charges, and [`Memory`] has the process's records. The other files
//! each handle one kind of call.

mod admission;
pub mod arrays;
pub mod blocks;
mod calls;
pub mod contexts;
mod full_card;
mod gpu;
pub mod graphs;
mod implicit;
pub mod launches;
mod local;
mod map;
pub mod modules;
mod out_param;
pub mod pools;
mod records;
mod sizes;
#[cfg(test)]
mod tests;
pub mod vmm;

pub use gpu::GpuRef;
pub use out_param::{OutParam, OutPtr};
pub use records::{Memory, PoolLocation, VmmHandle};

use crate::{Pass, Status, gate, lock};
use gpufrac_policy::Bytes;
use gpufrac_policy::swap::Obstacle;
use std::time::{Duration, Instant};

/// A pool shrinks with no call of ours. This is how long siblings may wait to hear of it.
const POOL_PERIOD: Duration = Duration::from_millis(100);

/// A tenant's memory on one GPU, before it is capped by what the card really has free.
#[derive(Clone, Copy)]
pub struct MemoryInfo {
    pub total: Bytes,
    pub used: Bytes,
    pub free: Bytes,
    /// Neighbours are swapped out to make room for it, so what the card has free is no limit.
    pub is_swappable: bool,
}

impl MemoryInfo {
    /// What the tenant can have of a card that has `card_free`.
    pub fn free_of(&self, card_free: u64) -> u64 {
        if self.is_swappable { self.free.0 } else { self.free.0.min(card_free) }
    }
}

/// Up to date. `None` in `observe` mode, where a program must size itself as it would without us.
pub fn info(memory: &Memory, gpu: GpuRef) -> Option<MemoryInfo> {
    if !gate::is_away() {
        implicit::refresh_if_stale(memory, gpu);
        implicit::refresh_before_query(memory, gpu);
        memory.reread(gpu);
    }
    if gpu.is_quota_shared() {
        gpu.member.reclaim_dead();
    }
    let (used, free) = gpu.member.used_and_free();
    let snapshot = gpu.member.roster_snapshot();
    let (total, obstacle) = (snapshot.tenant().quota, gpu.member.swap_status().obstacle);
    let is_swappable =
        snapshot.tenant().limits.is_swappable() && !obstacle.is_some_and(Obstacle::binds_everyone);
    gpu.is_enforced().then_some(MemoryInfo { total, used, free, is_swappable })
}

/// For the swapper, while no call is under way: makes the charge exact. Fails if work has faulted.
pub fn settle(memory: &Memory, gpu: GpuRef) -> Status {
    implicit::refresh_after_free(memory, gpu);
    let contexts: Vec<_> = lock(&memory.records).contexts.iter().map(|it| it.handle).collect();
    let health = |handle| calls::in_context(handle as _, || Some(calls::check_health()));
    contexts.into_iter().filter_map(health).collect()
}

/// `cuMemFree` takes a pool's blocks too.
#[inline]
pub fn free(memory: &Memory, address: u64, pass: Pass) -> Status {
    let freed = blocks::free(memory, address, pass).or_else(|| pools::free(memory, address, pass));
    freed.unwrap_or_else(pass)
}

/// `cuMemFreeAsync` takes plain blocks too.
#[inline(always)]
pub fn free_async(memory: &Memory, address: u64, pass: Pass) -> Status {
    pools::free(memory, address, pass).unwrap_or_else(|| free_plain_async(memory, address, pass))
}

/// The block stays until the stream gets there, which NVML will show.
#[cold]
fn free_plain_async(memory: &Memory, address: u64, pass: Pass) -> Status {
    blocks::free(memory, address, pass).inspect(|_| mark_stale(memory)).unwrap_or_else(pass)
}

/// Makes the next allocation or query on each GPU measure its implicit memory first.
pub fn mark_stale(memory: &Memory) {
    memory.gpus.iter().for_each(|gpu| gpu.implicit.mark_stale());
}

/// Sends the next launch, allocation and query down slow paths that they have anyway. Those call
/// `note_call` once they have opened the fast path again, so that no use of it goes unreported.
pub fn expect_call(memory: &Memory) {
    memory.checked.empty_cache();
    memory.gpus.iter().for_each(|gpu| gpu.implicit.expect_call());
}

/// For the helper thread. Returns when to call it next.
pub fn tick(memory: &Memory) -> Option<Instant> {
    let now = Instant::now();
    let next_of = |gpu| {
        let has_pools = memory.pools.reread(gpu, &memory.in_flight);
        let next_sample = implicit::tick(memory, gpu, now);
        let is_awaited = has_pools && gpu.is_quota_shared();
        if is_awaited { next_sample.min(now + POOL_PERIOD) } else { next_sample }
    };
    memory.gpus.iter().map(next_of).min()
}
