//! Memory pools and stream-ordered allocation.

use super::reserve::Reserve;
use super::{Allocation, Kind, Region, check_home, device_at, device_location, location_id};
use crate::graph::memory::GraphBlock;
use crate::prelude::*;
use crate::work::Work;

/// The only kind of pool that is simulated.
const PINNED: CUmemAllocationType = CU_MEM_ALLOCATION_TYPE_PINNED;
/// What a pool on the host can hold.
const HOST_LIMIT_BYTES: u64 = 128 << 30;

pub struct Pool {
    pub(super) location: CUmemLocation,
    pub(super) handle_types: CUmemAllocationHandleType,
    /// It stands for another process's pool, and can't allocate.
    pub(super) imported: bool,
    reserve: Reserve,
    release_threshold: u64,
    /// For each stream with frees still queued: the last, and what was occupied before them.
    freeing: Vec<(Fence, u64)>,
    reserved_high_bytes: u64,
    used_high_bytes: u64,
    reuse_policies: [i32; 3],
    accessors: BTreeMap<CUdevice, CUmemAccess_flags>,
    /// It lingers until its last block is freed.
    destroyed: bool,
}

impl Pool {
    pub(super) fn shareable_region(&mut self) -> Option<&mut Region> {
        self.reserve.region().ok().filter(|_| self.handle_types != CU_MEM_HANDLE_TYPE_NONE)
    }

    fn trim(&mut self, keep_bytes: u64) {
        self.freeing.retain(|&(end, _)| !client().is_reached(end));
        self.reserve.trim(self.freeing.iter().map(|&(_, bytes)| bytes).fold(keep_bytes, u64::max));
    }
}

pub struct Pools {
    table: Table<CUmemPoolHandle_st, Pool>,
    /// By device, or none for the host.
    defaults: BTreeMap<Option<CUdevice>, PoolId>,
    chosen: BTreeMap<Option<CUdevice>, PoolId>,
}

impl Pools {
    pub fn new() -> Self {
        Self {
            table: Table::new(INVALID_VALUE),
            defaults: BTreeMap::new(),
            chosen: BTreeMap::new(),
        }
    }

    pub(super) fn get(&mut self, id: PoolId) -> Result<&mut Pool> {
        Some(self.table.get_mut(id)?).filter(|pool| !pool.destroyed).ok_or(INVALID_VALUE)
    }

    /// At every synchronise, pools shrink to their release thresholds.
    pub fn release_spare(&mut self) {
        self.table.retain(|pool| {
            if !pool.destroyed {
                pool.trim(pool.release_threshold);
            }
            true
        });
        self.finish_destroying();
    }

    fn finish_destroying(&mut self) {
        self.table.retain(|pool| {
            let is_done = |&(end, _): &(Fence, u64)| client().is_reached(end);
            !(pool.destroyed && pool.reserve.used_bytes == 0 && pool.freeing.iter().all(is_done))
        });
    }

    fn destroy(&mut self, id: PoolId) -> Result {
        require(!self.defaults.values().any(|&default| default == id), INVALID_VALUE)?;
        self.get(id)?.destroyed = true;
        self.chosen.retain(|_, chosen| *chosen != id);
        self.finish_destroying();
        Ok(())
    }
}

impl Driver {
    pub(super) fn create_pool(&mut self, properties: &CUmemPoolProps) -> Result<PoolId> {
        require(properties.allocType != CU_MEM_ALLOCATION_TYPE_MANAGED, NOT_SUPPORTED)?;
        require(properties.allocType == PINNED, INVALID_VALUE)?;
        check_home(properties.location, properties.handleTypes)?;
        let gpu = self.gpu_at(properties.location)?;
        let most_bytes = gpu.map_or(HOST_LIMIT_BYTES, |_| crate::device::memory_bytes());
        let asked_bytes = Some(properties.maxSize as u64).filter(|&bytes| bytes > 0);
        let mut reserve = Reserve::new(gpu, asked_bytes.unwrap_or(most_bytes).min(most_bytes));
        match properties.handleTypes {
            CU_MEM_HANDLE_TYPE_NONE => {}
            CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR => drop(reserve.region()?.share_empty()?),
            _ => return Err(NOT_SUPPORTED),
        }
        Ok(self.memory.pools.table.insert(Pool {
            location: properties.location,
            handle_types: properties.handleTypes,
            imported: false,
            reserve,
            release_threshold: 0,
            freeing: Vec::new(),
            reserved_high_bytes: 0,
            used_high_bytes: 0,
            reuse_policies: [1; 3],
            accessors: device_at(properties.location)
                .map(|own| (own, CU_MEM_ACCESS_FLAGS_PROT_READWRITE))
                .into_iter()
                .collect(),
            destroyed: false,
        }))
    }

    fn default_pool(
        &mut self,
        location: CUmemLocation,
        kind: CUmemAllocationType,
    ) -> Result<PoolId> {
        require(kind != CU_MEM_ALLOCATION_TYPE_MANAGED, NOT_SUPPORTED)?;
        require(kind == PINNED, INVALID_VALUE)?;
        check_home(location, CU_MEM_HANDLE_TYPE_NONE)?;
        self.gpu_at(location)?;
        if let Some(&pool) = self.memory.pools.defaults.get(&device_at(location)) {
            return Ok(pool);
        }
        let pool =
            self.create_pool(&CUmemPoolProps { allocType: kind, location, ..Default::default() })?;
        self.memory.pools.defaults.insert(device_at(location), pool);
        Ok(pool)
    }

    fn current_pool(
        &mut self,
        location: CUmemLocation,
        kind: CUmemAllocationType,
    ) -> Result<PoolId> {
        let default = self.default_pool(location, kind)?;
        Ok(*self.memory.pools.chosen.get(&device_at(location)).unwrap_or(&default))
    }

    fn choose_pool(&mut self, location: CUmemLocation, id: PoolId) -> Result {
        self.gpu_at(location)?;
        let pool = self.memory.pools.get(id)?;
        require(!pool.imported && device_at(pool.location) == device_at(location), INVALID_VALUE)?;
        self.memory.pools.chosen.insert(device_at(location), id);
        Ok(())
    }

    /// The block can be reused at once, but its chunks can't be trimmed before `end`.
    pub(super) fn free_to_pool(
        &mut self,
        id: PoolId,
        address: CUdeviceptr,
        end: Option<Fence>,
    ) -> Result {
        let allocation = self.memory.allocations.remove(&address).ok_or(INVALID_VALUE)?;
        let pool = self.memory.pools.table.get_mut(id)?;
        if let Some(end) = end {
            pool.freeing.retain(|&(earlier, _)| !client().was_reached(earlier));
            let earlier = pool.freeing.extract_if(.., |(earlier, _)| earlier.queue == end.queue);
            let bytes =
                earlier.map(|(_, bytes)| bytes).fold(pool.reserve.occupied_bytes(), u64::max);
            pool.freeing.push((end, bytes));
        }
        pool.reserve.free(address, allocation.bytes);
        self.memory.pools.finish_destroying();
        Ok(())
    }
}

fn allocate(bytes: usize, pool: Option<PoolId>, stream: StreamId) -> Result<CUdeviceptr> {
    let (mut driver, bytes) = (lock()?, bytes as u64);
    let stream = driver.usable_stream(stream)?;
    let location = device_location(driver.context_of(stream)?.device);
    let id = pool.map_or_else(|| driver.current_pool(location, PINNED), Ok)?;
    let capturing = driver.is_capturing(stream)?;
    let pool = driver.memory.pools.get(id)?;
    let device = device_at(pool.location);
    require(!pool.imported, NOT_PERMITTED)?;
    if bytes == 0 {
        return Ok(0);
    }
    if capturing {
        let block = GraphBlock::new(device.ok_or(NOT_SUPPORTED)?, bytes)?;
        return driver
            .capture_work(stream, Work::Allocate(block.clone()))
            .map(|()| block.address());
    }
    let address = pool.reserve.allocate(bytes)?;
    pool.reserved_high_bytes = pool.reserved_high_bytes.max(pool.reserve.reserved_bytes());
    pool.used_high_bytes = pool.used_high_bytes.max(pool.reserve.used_bytes);
    driver.memory.allocations.insert(address, Allocation::new(Kind::Pool(id), bytes, device, None));
    Ok(address)
}

fn free(address: CUdeviceptr, stream: StreamId) -> Result {
    let mut driver = lock()?;
    let stream = driver.usable_stream(stream)?;
    if address == 0 {
        return Ok(());
    }
    if driver.is_capturing(stream)? {
        return driver.capture_work(stream, Work::Free(address));
    }
    let end = driver.streams.get(stream)?.tail();
    driver.free(address, end)
}

fn with_pool(id: PoolId, action: impl FnOnce(&mut Pool) -> Result) -> Result {
    action(lock()?.memory.pools.get(id)?)
}

const REUSE_POLICIES: std::ops::RangeInclusive<u32> =
    CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES
        ..=CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES;

fn get_attribute(pool: &Pool, attribute: CUmemPool_attribute, out: Ptr<c_void>) -> Result {
    let bytes = match attribute {
        CU_MEMPOOL_ATTR_RELEASE_THRESHOLD => pool.release_threshold,
        CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT => pool.reserve.reserved_bytes(),
        CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH => pool.reserved_high_bytes,
        CU_MEMPOOL_ATTR_USED_MEM_CURRENT => pool.reserve.used_bytes,
        CU_MEMPOOL_ATTR_USED_MEM_HIGH => pool.used_high_bytes,
        _ if REUSE_POLICIES.contains(&attribute) => {
            return Ok(out
                .cast()
                .write(pool.reuse_policies[(attribute - REUSE_POLICIES.start()) as usize])?);
        }
        // The rest came with CUDA 13.2.
        _ if spec().driver_version < 13020 => return Err(INVALID_VALUE),
        CU_MEMPOOL_ATTR_ALLOCATION_TYPE => {
            return Ok(out.cast().write(PINNED)?);
        }
        CU_MEMPOOL_ATTR_EXPORT_HANDLE_TYPES => return Ok(out.cast().write(pool.handle_types)?),
        CU_MEMPOOL_ATTR_LOCATION_ID => return Ok(out.cast().write(location_id(pool.location))?),
        CU_MEMPOOL_ATTR_LOCATION_TYPE => return Ok(out.cast().write(pool.location.type_)?),
        _ => return Err(INVALID_VALUE),
    };
    Ok(out.cast().write(bytes)?)
}

fn set_attribute(pool: &mut Pool, attribute: CUmemPool_attribute, value: Ptr<c_void>) -> Result {
    if REUSE_POLICIES.contains(&attribute) {
        pool.reuse_policies[(attribute - REUSE_POLICIES.start()) as usize] = value.cast().read()?;
        return Ok(());
    }
    match (attribute, value.cast().read()?) {
        (CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, bytes) => pool.release_threshold = bytes,
        (CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, 0) => {
            pool.reserved_high_bytes = pool.reserve.reserved_bytes()
        }
        (CU_MEMPOOL_ATTR_USED_MEM_HIGH, 0) => pool.used_high_bytes = pool.reserve.used_bytes,
        _ => return Err(INVALID_VALUE),
    }
    Ok(())
}

fn set_access(pool: &mut Pool, grants: Vec<CUmemAccessDesc>) -> Result {
    pool.accessors
        .extend(grants.iter().filter_map(|grant| Some((device_at(grant.location)?, grant.flags))));
    Ok(())
}

fn access(pool: &Pool, location: CUmemLocation) -> CUmemAccess_flags {
    let granted = device_at(location).and_then(|device| pool.accessors.get(&device));
    granted.copied().unwrap_or(CU_MEM_ACCESS_FLAGS_PROT_NONE)
}

exports! {
    cuMemAllocAsync | cuMemAllocAsync_ptsz(out, bytes, stream) =>
        out.required()?.write(allocate(bytes, None, stream)?);
    cuMemAllocFromPoolAsync | cuMemAllocFromPoolAsync_ptsz(out, bytes, pool, stream) =>
        out.required()?.write(allocate(bytes, Some(pool), stream)?);
    cuMemFreeAsync | cuMemFreeAsync_ptsz(address, stream) => free(address, stream);
    cuMemPoolCreate(out, properties) =>
        out.required()?.write(lock()?.create_pool(&properties.read()?)?.raw());
    cuMemPoolDestroy(pool) => lock()?.memory.pools.destroy(pool);
    cuMemPoolTrimTo(pool, keep_bytes) =>
        lock()?.memory.pools.get(pool).map(|pool| pool.trim(keep_bytes as u64));
    cuMemPoolGetAttribute(pool, which, out) =>
        with_pool(pool, |pool| get_attribute(pool, which, out));
    cuMemPoolSetAttribute(pool, which, value) =>
        with_pool(pool, |pool| set_attribute(pool, which, value));
    cuMemPoolSetAccess(pool, grants, count) =>
        with_pool(pool, |pool| set_access(pool, grants.read_all(count)?));
    cuMemPoolGetAccess(out, pool, location) =>
        out.write(access(lock()?.memory.pools.get(pool)?, location.read()?));
    cuDeviceGetDefaultMemPool(out, device) =>
        out.write(lock()?.default_pool(device_location(device), PINNED)?.raw());
    cuDeviceGetMemPool(out, device) =>
        out.write(lock()?.current_pool(device_location(device), PINNED)?.raw());
    cuDeviceSetMemPool(device, pool) => lock()?.choose_pool(device_location(device), pool);
    cuMemGetDefaultMemPool(out, location, kind) =>
        out.write(lock()?.default_pool(location.read()?, kind)?.raw());
    cuMemGetMemPool(out, location, kind) =>
        out.write(lock()?.current_pool(location.read()?, kind)?.raw());
    cuMemSetMemPool(location, kind, pool) => {
        require(kind == PINNED, INVALID_VALUE)?;
        lock()?.choose_pool(location.read()?, pool)
    };
}
