//! The record of pools and of their blocks.

use super::in_flight::InFlight;
use crate::lock;
use crate::memory::calls;
use crate::memory::gpu::{Charge, GpuMemory};
use crate::memory::map::{Map, Units};
use crate::memory::sizes::{PAGE_BYTES, round_up};
use gpufrac_driver::cuda::*;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Pools grow in steps of this on an H100. It is assumed until a smaller step has been seen.
pub const MAX_STEP_BYTES: u64 = 32 << 20;

/// Where a pool's memory lives, if that can be a GPU.
#[derive(Clone, Copy, Default)]
pub struct PoolLocation {
    /// `None` for managed memory that prefers no GPU: it goes to the one that first allocates.
    pub device: Option<CUdevice>,
    pub is_managed: bool,
}

impl PoolLocation {
    pub fn pinned(device: CUdevice) -> Self {
        Self { device: Some(device), is_managed: false }
    }

    pub fn at(location: &CUmemLocation, kind: CUmemAllocationType) -> Option<Self> {
        let (device, is_managed) =
            (calls::device_at(location), kind == CU_MEM_ALLOCATION_TYPE_MANAGED);
        (device.is_some() || is_managed).then_some(Self { device, is_managed })
    }
}

#[derive(Default)]
pub struct Pool {
    pub id: u32,
    /// `None` once destroyed. Its memory stays until its last block is freed.
    pub handle: Option<u64>,
    pub location: PoolLocation,
    /// Its reserved bytes, from its first allocation on.
    pub charge: Option<Charge>,
    /// The part of the charge that has been checked against the quota. Another thread's reading
    /// can charge for growth before the allocation that caused it has.
    pub admitted_bytes: u64,
    pub live_bytes: u64,
    /// It grew past the quota and a busy stream kept it from shrinking, so its spare isn't its own.
    pub is_overdrawn: bool,
}

impl Pool {
    pub fn charged_bytes(&self) -> u64 {
        self.charge.as_ref().map_or(0, Charge::bytes)
    }

    pub fn spare_bytes(&self) -> u64 {
        self.charged_bytes().saturating_sub(self.live_bytes)
    }

    pub fn is_on(&self, gpu: &GpuMemory) -> bool {
        self.charge.as_ref().is_some_and(|charge| charge.gpu().device == gpu.device)
    }

    pub fn trim(&mut self, keep_bytes: u64) {
        if let (Some(handle), Ok(keep_bytes)) = (self.handle, keep_bytes.try_into()) {
            // SAFETY: the pool is alive while the lock that `self` came from is held.
            _ = calls::relaxed(|| unsafe {
                retry!(cuMemPoolTrimTo(handle as CUmemoryPool, keep_bytes))
            });
            self.reread();
        }
    }

    /// Runs under the lock, which orders the readings and keeps the handle alive. It never waits
    /// for the GPU.
    #[inline]
    pub fn reread(&mut self) {
        self.reread_beside(None);
    }

    #[inline]
    pub fn reread_beside(&mut self, others: Option<&InFlight>) {
        let (Some(handle), Some(charge)) = (self.handle, &mut self.charge) else { return };
        let mut reserved_bytes = 0_u64;
        let (handle, value) = (handle as CUmemoryPool, (&raw mut reserved_bytes).cast());
        // SAFETY: the pool is alive, and this attribute is one 64-bit integer.
        let read = calls::relaxed(|| unsafe {
            retry!(cuMemPoolGetAttribute(handle, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, value))
        });
        let min_bytes = || round_up(self.live_bytes, PAGE_BYTES).max(charge.bytes());
        let bytes = read.map_or_else(|_| min_bytes(), |()| reserved_bytes);
        charge.set(others.map_or(bytes, |others| bytes.min(others.cap(charge))));
        self.admitted_bytes = self.admitted_bytes.min(charge.bytes());
    }
}

#[derive(Clone, Copy)]
pub struct PoolBlock {
    pub size: Units,
    pub pool: u32,
}

#[derive(Default)]
pub struct PoolRecords {
    pub pools: Vec<Pool>,
    last_id: u32,
    pub blocks: Map<PoolBlock>,
    /// Every growth so far, or-ed together.
    growths: u64,
}

impl PoolRecords {
    #[inline]
    pub fn find(&mut self, handle: u64) -> Option<&mut Pool> {
        self.pools.iter_mut().find(|pool| pool.handle == Some(handle))
    }

    #[inline]
    pub fn by_id(&mut self, id: u32) -> Option<&mut Pool> {
        self.pools.iter_mut().find(|pool| pool.id == id)
    }

    #[inline]
    pub fn register(&mut self, handle: u64, location: Option<PoolLocation>) {
        if let (Some(location), None) = (location, self.find(handle)) {
            self.last_id = self.last_id.wrapping_add(1);
            let (id, handle) = (self.last_id, Some(handle));
            self.pools.push(Pool { id, handle, location, ..Pool::default() });
        }
    }

    #[inline]
    pub fn insert(&mut self, address: u64, block: PoolBlock) {
        if let Some(pool) = self.by_id(block.pool) {
            pool.live_bytes += block.size.bytes();
        }
        if let Some(stale) = self.blocks.insert(address, block) {
            self.vacate(stale);
        }
    }

    /// Returns whether that was the last block of a destroyed pool.
    #[inline]
    pub fn vacate(&mut self, block: PoolBlock) -> bool {
        self.by_id(block.pool).is_some_and(|pool| {
            pool.live_bytes -= block.size.bytes();
            pool.handle.is_none() && pool.live_bytes == 0
        })
    }

    pub fn note_growth(&mut self, bytes: u64) {
        self.growths |= bytes;
    }

    /// The largest power of two that every growth has been a multiple of.
    #[inline]
    pub fn step_bytes(&self) -> u64 {
        PAGE_BYTES.max(1 << (self.growths | MAX_STEP_BYTES).trailing_zeros())
    }
}

#[derive(Default)]
pub struct Pools {
    pub are_used: AtomicBool,
    pub state: Mutex<PoolRecords>,
}

impl Pools {
    /// Brings the charges for `gpu`'s pools up to date. Returns whether it has any.
    pub fn reread(&self, gpu: &GpuMemory, in_flight: &InFlight) -> bool {
        self.are_used.load(Relaxed) && {
            let pools = &mut lock(&self.state).pools;
            let on_gpu = pools.iter_mut().filter(|pool| pool.is_on(gpu));
            on_gpu.map(|pool| pool.reread_beside(Some(in_flight))).count() > 0
        }
    }

    /// Trims `gpu`'s pools by `short_bytes`, if they have that much idle. Returns whether it tried.
    pub fn trim_idle(&self, gpu: &GpuMemory, mut short_bytes: u64) -> bool {
        let mut state = lock(&self.state);
        let mut pools: Vec<_> = state.pools.iter_mut().filter(|pool| pool.is_on(gpu)).collect();
        if !(1..=pools.iter().map(|pool| pool.spare_bytes()).sum()).contains(&short_bytes) {
            return false;
        }
        for pool in &mut pools {
            let before_bytes = pool.charged_bytes();
            if short_bytes > 0 {
                // The driver keeps at least what it is asked to, in whole steps.
                pool.trim(before_bytes.saturating_sub(round_up(short_bytes, MAX_STEP_BYTES)));
            }
            short_bytes =
                short_bytes.saturating_sub(before_bytes.saturating_sub(pool.charged_bytes()));
        }
        true
    }
}
