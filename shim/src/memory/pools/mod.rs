//! Stream-ordered allocation. What the card loses is a pool's reserved bytes, so those are read
//! back after every allocation and charged, whatever was asked for.

mod state;

use super::ledger::{Charge, Listing};
use super::making::{Making, making};
use super::map::Units;
use super::{Pass, admission, blocks, calls, card, hidden, limited, lock, round_up};
use crate::Status;
use crate::driver::{answered, or_if_absent};
use crate::gpu::Gpu;
use crate::loader::hook::Call;
use crate::session::Session;
use gpufrac_driver::cuda::*;
use state::{Block, Home, MOST_STEP_BYTES, State};
use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

hooks! {
    cuda::[cuMemAllocAsync, cuMemAllocAsync_ptsz](found: *mut CUdeviceptr, bytes: usize, stream: CUstream)
        => |call| making(call, found, |session, it| allocate(session, it, None, bytes as u64, call.stream(stream)));
    cuda::[cuMemAllocFromPoolAsync, cuMemAllocFromPoolAsync_ptsz](
        found: *mut CUdeviceptr, bytes: usize, pool: CUmemoryPool, stream: CUstream,
    ) => |call| making(call, found, |session, it| allocate(session, it, Some(pool), bytes as u64, call.stream(stream)));
    cuda::[cuMemFreeAsync, cuMemFreeAsync_ptsz](address: CUdeviceptr, stream: CUstream)
        => |call| limited(call, |session| {
            free(session, address, &|| call.pass())
                .or_else(|| free_plain(session, call, address))
                .unwrap_or_else(|| call.pass())
        });
    cuda::[cuMemPoolCreate](found: *mut CUmemoryPool, properties: *const CUmemPoolProps)
        => |call| making(call, found, |session, it| {
            register(session, it, properties.as_ref().and_then(|of| Home::at(&of.location, of.allocType)))
        });
    cuda::[cuDeviceGetDefaultMemPool, cuDeviceGetMemPool](found: *mut CUmemoryPool, device: CUdevice)
        => |call| making(call, found, |session, it| register(session, it, Some(Home::pinned(device))));
    cuda::[cuMemGetDefaultMemPool, cuMemGetMemPool](
        found: *mut CUmemoryPool, location: *mut CUmemLocation, kind: CUmemAllocationType,
    ) => |call| making(call, found, |session, it| {
        register(session, it, location.as_ref().and_then(|location| Home::at(location, kind)))
    });
    cuda::[cuMemPoolTrimTo](pool: CUmemoryPool, keep_bytes: usize)
        => |call| limited(call, |session| call.pass().map(|()| reread_one(session, pool as u64)));
    cuda::[cuMemPoolDestroy](pool: CUmemoryPool)
        => |call| limited(call, |session| destroy(session, call, pool as u64));
}

#[derive(Default)]
pub struct Pools {
    are_used: AtomicBool,
    state: Mutex<State>,
}

impl Pools {
    #[inline]
    pub fn are_used(&self) -> bool {
        self.are_used.load(Relaxed)
    }
}

fn register(session: &Session, making: &Making, home: Option<Home>) -> Status {
    making.pass().map(|pool| lock(&session.memory.pools.state).register(pool, home))
}

/// `pool` is `None` for the current pool of the stream's device.
///
/// # Safety
/// The program has just passed `stream` to the driver.
unsafe fn allocate(
    session: &'static Session,
    making: &Making,
    pool: Option<CUmemoryPool>,
    bytes: u64,
    stream: CUstream,
) -> Status {
    // In a capture it becomes a node, which takes memory when its graph is launched.
    // SAFETY: the caller's promise.
    if bytes == 0 || !unsafe { calls::will_run(stream) }? {
        return making.call.pass();
    }
    // SAFETY: the caller's promise.
    let chosen =
        pool.map_or_else(|| unsafe { current_pool(session, stream) }, |pool| Ok((pool, None)));
    let Some((handle, home)) = answered(chosen)? else { return making.call.pass() };
    let pools = &session.memory.pools;
    let mut state = lock(&pools.state);
    state.register(handle as u64, home);
    let step_bytes = state.step_bytes();
    let Some(pool) = state.find(handle as u64) else {
        // It is on the host, or imported.
        drop(state);
        return making.call.pass();
    };
    let (id, home, spare_bytes, was_overdrawn) =
        (pool.id, pool.home, pool.spare_bytes(), pool.is_overdrawn);
    let known = pool.charge.as_ref().map(Charge::twin);
    drop(state);
    let mut claim = match known {
        Some(claim) => claim,
        // SAFETY: the caller's promise.
        None => unsafe { first_claim(session, id, home, stream) }?,
    };
    let gpu = claim.gpu();
    hidden::settle(session, gpu);
    if was_overdrawn {
        admission::admit_at_last(session, &mut claim, 0, bytes)?;
    }
    // The spare bytes may be in pieces, so claim for the whole request if the quota allows.
    if bytes > spare_bytes && claim.try_add(round_up(bytes, step_bytes)).is_err() {
        let least_bytes = round_up(bytes - spare_bytes, step_bytes);
        admission::admit(session, &mut claim, least_bytes, bytes)?;
    }

    let busy = session.memory.activity.begin();
    let address = making.pass().inspect_err(|&error| card::report(session, &claim, error))?;
    let mut state = lock(&pools.state);
    state.insert(address, Block { size: Units::holding(bytes), pool: id });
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
    admission::ratify(session, gpu, grown_bytes)
        // SAFETY: the caller's promise, and the stream is not capturing.
        .inspect_err(|_| unsafe { undo(session, handle, address, stream, before_bytes) })
}

/// # Safety
/// The program has just passed `stream` to the driver.
#[inline]
unsafe fn current_pool(
    session: &Session,
    stream: CUstream,
) -> Status<(CUmemoryPool, Option<Home>)> {
    let mut pool = null_mut();
    // SAFETY: the caller's promise; the second call writes one handle.
    unsafe {
        let device = session.gpus.only_device().map_or_else(|| calls::stream_device(stream), Ok)?;
        or_if_absent(ask!(cuDeviceGetMemPool(&raw mut pool, device)), || {
            ask!(cuDeviceGetDefaultMemPool(&raw mut pool, device))
        })?;
        Ok((pool, Some(Home::pinned(device))))
    }
}

/// Gives a pool its GPU, and returns an empty claim there.
///
/// # Safety
/// The program has just passed `stream` to the driver.
#[cold]
unsafe fn first_claim(
    session: &'static Session,
    id: u32,
    home: Home,
    stream: CUstream,
) -> Status<Charge> {
    // SAFETY: the caller's promise.
    let device = home.device.map_or_else(|| unsafe { calls::stream_device(stream) }, Ok)?;
    let gpu = session.gpu(device)?;
    let listing = if home.is_managed { gpu.ledger.managed_listing() } else { Listing::Listed };
    session.memory.pools.are_used.store(true, Relaxed);
    let mut state = lock(&session.memory.pools.state);
    let pool = state.by_id(id).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    let claim = pool.charge.get_or_insert(Charge::empty(gpu, listing)).twin();
    session.helper.wake();
    Ok(claim)
}

/// Frees a block that made its pool grow past the quota. The free is stream-ordered, because part
/// of the block may still be in use by earlier work.
///
/// # Safety
/// `stream` is the one that the block was allocated in.
#[cold]
unsafe fn undo(
    session: &'static Session,
    pool: CUmemoryPool,
    address: u64,
    stream: CUstream,
    keep_bytes: u64,
) {
    // SAFETY: the caller's promise, and the program is told that it got no block.
    unsafe {
        free(session, address, &|| calls::relaxed(|| ask!(cuMemFreeAsync(address, stream))));
        calls::let_drain(stream);
    }
    if let Some(pool) = lock(&session.memory.pools.state).find(pool as u64) {
        pool.trim(keep_bytes);
        pool.is_overdrawn = pool.charged_bytes() > keep_bytes;
    }
}

/// `None`, without calling `pass`, if `address` is not a pool's.
pub fn free(session: &'static Session, address: u64, pass: Pass) -> Option<Status> {
    let state = &session.memory.pools.state;
    let (block, was_last) = {
        let mut state = lock(state);
        let block = state.blocks.remove(&address)?;
        (block, state.vacate(block))
    };
    let _busy = was_last.then(|| session.memory.activity.begin());
    let result = pass();
    if result.is_err() {
        lock(state).insert(address, block);
    } else if was_last {
        bury(session, block.pool);
    }
    Some(result)
}

/// A plain block freed in a stream stays until the stream gets there, which NVML will show.
#[cold]
fn free_plain(session: &'static Session, call: &Call, address: u64) -> Option<Status> {
    blocks::free(session, address, || call.pass())
        .inspect(|_| session.gpus.iter().for_each(|gpu| gpu.ledger.hidden.mark_stale()))
}

fn destroy(session: &'static Session, call: &Call, handle: u64) -> Status {
    let state = &session.memory.pools.state;
    let id = lock(state).find(handle).map(|pool| {
        pool.reread();
        pool.handle = None;
        pool.id
    });
    let Some(id) = id else { return call.pass() };
    let _busy = session.memory.activity.begin();
    let result = call.pass();
    if result.is_ok() {
        bury(session, id);
    } else if let Some(pool) = lock(state).by_id(id) {
        pool.handle = Some(handle);
    }
    result
}

/// Forgets a destroyed pool if it has no block left. Frees that are still queued keep its memory a
/// little longer, which NVML will show.
#[cold]
fn bury(session: &'static Session, id: u32) {
    let mut state = lock(&session.memory.pools.state);
    for pool in state.pools.extract_if(.., |pool| pool.id == id && pool.live_bytes == 0) {
        pool.charge.inspect(|charge| charge.gpu().ledger.hidden.mark_stale());
    }
}

fn reread_one(session: &'static Session, handle: u64) {
    if let Some(pool) = lock(&session.memory.pools.state).find(handle) {
        pool.reread_beside(Some(&session.memory.activity));
    }
}

/// Brings the charges for `gpu`'s pools up to date. Returns whether it has any.
pub fn reread(session: &'static Session, gpu: &Gpu) -> bool {
    let pools = &session.memory.pools;
    pools.are_used()
        && lock(&pools.state)
            .pools
            .iter_mut()
            .filter(|pool| pool.is_on(gpu))
            .map(|pool| pool.reread_beside(Some(&session.memory.activity)))
            .count()
            > 0
}

/// Trims `gpu`'s pools by `short_bytes`, if they have that much idle. Returns whether it tried.
pub fn shed(session: &'static Session, gpu: &Gpu, mut short_bytes: u64) -> bool {
    let mut state = lock(&session.memory.pools.state);
    let mut pools: Vec<_> = state.pools.iter_mut().filter(|pool| pool.is_on(gpu)).collect();
    if !(1..=pools.iter().map(|pool| pool.spare_bytes()).sum()).contains(&short_bytes) {
        return false;
    }
    for pool in &mut pools {
        let before_bytes = pool.charged_bytes();
        if short_bytes > 0 {
            // The driver keeps at least what it is asked to, in whole steps.
            pool.trim(before_bytes.saturating_sub(round_up(short_bytes, MOST_STEP_BYTES)));
        }
        short_bytes = short_bytes.saturating_sub(before_bytes.saturating_sub(pool.charged_bytes()));
    }
    true
}
