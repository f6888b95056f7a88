//! Stream-ordered allocation. What the card loses is a pool's reserved bytes, so those are read
//! back after every allocation and charged, whatever was asked for.

use super::gpu::{Charge, Visibility};
use super::map::Units;
use super::out_param::OutParam;
use super::records::{Memory, PoolBlock, PoolLocation};
use super::sizes::round_up;
use super::{admission, calls, full_card, implicit};
use crate::driver::{or_if_absent, unless_rejected};
use crate::{Pass, Status, gate, lock};
use gpufrac_driver::cuda::*;
use gpufrac_policy::swap::Obstacle;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;

pub fn register(memory: &Memory, out: &OutParam, location: Option<PoolLocation>) -> Status {
    if location.is_some_and(|it| it.is_managed) {
        gate::pin(Obstacle::ManagedMemory);
    }
    out.create().map(|pool| lock(&memory.pools.state).register(pool, location))
}

/// `pool` is `None` for the current pool of the stream's device.
///
/// # Safety
/// The program has just passed `stream` to the driver.
pub unsafe fn allocate(
    memory: &Memory,
    out: &OutParam,
    pool: Option<CUmemoryPool>,
    bytes: u64,
    stream: CUstream,
) -> Status {
    // In a capture it becomes a node, which takes memory when its graph is launched.
    // SAFETY: the caller's promise.
    if bytes == 0 || !unsafe { calls::will_run(stream) }? {
        return (out.pass)();
    }
    // SAFETY: the caller's promise.
    let chosen =
        pool.map_or_else(|| unsafe { current_pool(memory, stream) }, |pool| Ok((pool, None)));
    let Some((handle, location)) = unless_rejected(chosen)? else { return (out.pass)() };
    let pools = &memory.pools;
    let mut state = lock(&pools.state);
    state.register(handle as u64, location);
    let step_bytes = state.step_bytes();
    let Some(pool) = state.find(handle as u64) else {
        // It is on the host, or imported.
        drop(state);
        return (out.pass)();
    };
    let (id, location, spare_bytes, was_overdrawn) =
        (pool.id, pool.location, pool.spare_bytes(), pool.is_overdrawn);
    let known = pool.charge.as_ref().map(Charge::empty_like);
    drop(state);
    let mut claim = match known {
        Some(claim) => claim,
        // SAFETY: the caller's promise.
        None => unsafe { first_claim(memory, id, location, stream) }?,
    };
    let gpu = claim.gpu();
    implicit::refresh_if_stale(memory, gpu);
    if was_overdrawn {
        admission::admit_slow(memory, &mut claim, 0, bytes)?;
    }
    // The spare bytes may be in pieces, so claim for the whole request if the quota allows.
    if bytes > spare_bytes && claim.try_add(round_up(bytes, step_bytes)).is_err() {
        let min_bytes = round_up(bytes - spare_bytes, step_bytes);
        admission::admit(memory, &mut claim, min_bytes, bytes)?;
    }

    let busy = memory.in_flight.begin();
    let address = out.create().inspect_err(|&error| full_card::report(&claim, error))?;
    let mut state = lock(&pools.state);
    state.insert(address, PoolBlock { size: Units::holding(bytes), pool: id });
    let Some(pool) = state.by_id(id) else { return Ok(()) };
    let (before_bytes, claimed_bytes) = (pool.admitted_bytes, claim.bytes());
    if let Some(charge) = &mut pool.charge {
        charge.absorb(claim);
    }
    pool.is_overdrawn = false;
    pool.reread();
    pool.admitted_bytes = pool.charged_bytes();
    let grown_bytes = pool.admitted_bytes.saturating_sub(before_bytes);
    state.note_growth(grown_bytes);
    drop((state, busy));
    if grown_bytes <= claimed_bytes {
        return Ok(());
    }
    admission::check_after(memory, gpu, grown_bytes)
        // SAFETY: the caller's promise, and the stream is not capturing.
        .inspect_err(|_| unsafe { undo(memory, handle, address, stream, before_bytes) })
}

/// # Safety
/// The program has just passed `stream` to the driver.
#[inline]
unsafe fn current_pool(
    memory: &Memory,
    stream: CUstream,
) -> Status<(CUmemoryPool, Option<PoolLocation>)> {
    let mut pool = null_mut();
    // SAFETY: the caller's promise; the second call writes one handle.
    unsafe {
        let device =
            if memory.has_one_gpu.load(Relaxed) { 0 } else { calls::stream_device(stream)? };
        or_if_absent(retry!(cuDeviceGetMemPool(&raw mut pool, device)), || {
            retry!(cuDeviceGetDefaultMemPool(&raw mut pool, device))
        })?;
        Ok((pool, Some(PoolLocation::pinned(device))))
    }
}

/// Gives a pool its GPU, and returns an empty claim there.
///
/// # Safety
/// The program has just passed `stream` to the driver.
#[cold]
unsafe fn first_claim(
    memory: &Memory,
    id: u32,
    location: PoolLocation,
    stream: CUstream,
) -> Status<Charge> {
    // SAFETY: the caller's promise.
    let device = location.device.map_or_else(|| unsafe { calls::stream_device(stream) }, Ok)?;
    let gpu = memory.gpu(device)?;
    let managed = gpu.managed.get().copied().unwrap_or(Visibility::Unreported);
    let visibility = if location.is_managed { managed } else { Visibility::Reported };
    memory.pools.are_used.store(true, Relaxed);
    let mut state = lock(&memory.pools.state);
    let pool = state.by_id(id).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    let claim = pool.charge.get_or_insert(Charge::empty(gpu, visibility)).empty_like();
    gpu.wake_helper();
    Ok(claim)
}

/// Frees a block that made its pool grow past the quota. The free is stream-ordered, because part
/// of the block may still be in use by earlier work.
///
/// # Safety
/// `stream` is the one that the block was allocated in.
#[cold]
unsafe fn undo(
    memory: &Memory,
    pool: CUmemoryPool,
    address: u64,
    stream: CUstream,
    keep_bytes: u64,
) {
    // SAFETY: the caller's promise, and the program is told that it got no block.
    unsafe {
        free(memory, address, &|| calls::relaxed(|| retry!(cuMemFreeAsync(address, stream))));
        calls::let_drain(stream);
    }
    if let Some(pool) = lock(&memory.pools.state).find(pool as u64) {
        pool.trim(keep_bytes);
        pool.is_overdrawn = pool.charged_bytes() > keep_bytes;
    }
}

/// `None`, without calling `pass`, if `address` is not a pool's.
pub fn free(memory: &Memory, address: u64, pass: Pass) -> Option<Status> {
    let state = &memory.pools.state;
    let (block, was_last) = {
        let mut state = lock(state);
        let block = state.blocks.remove(&address)?;
        (block, state.vacate(block))
    };
    let _busy = was_last.then(|| memory.in_flight.begin());
    let result = pass();
    if result.is_err() {
        lock(state).insert(address, block);
    } else if was_last {
        forget_if_empty(memory, block.pool);
    }
    Some(result)
}

pub fn destroy(memory: &Memory, pass: Pass, handle: u64) -> Status {
    let state = &memory.pools.state;
    let id = lock(state).find(handle).map(|pool| {
        pool.reread();
        pool.handle = None;
        pool.id
    });
    let Some(id) = id else { return pass() };
    let _busy = memory.in_flight.begin();
    let result = pass();
    if result.is_ok() {
        forget_if_empty(memory, id);
    } else if let Some(pool) = lock(state).by_id(id) {
        pool.handle = Some(handle);
    }
    result
}

/// Forgets a destroyed pool if it has no block left. Frees that are still queued keep its memory a
/// little longer, which NVML will show.
#[cold]
fn forget_if_empty(memory: &Memory, id: u32) {
    let mut state = lock(&memory.pools.state);
    for pool in state.pools.extract_if(.., |pool| pool.id == id && pool.live_bytes == 0) {
        pool.charge.inspect(|charge| charge.gpu().implicit.mark_stale());
    }
}

pub fn reread_one(memory: &Memory, handle: u64) {
    if let Some(pool) = lock(&memory.pools.state).find(handle) {
        pool.reread_beside(Some(&memory.in_flight));
    }
}
