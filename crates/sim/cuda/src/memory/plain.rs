//! Memory that belongs to a context: plain, pitched, managed and pinned.

use super::{Allocation, BLOCK_ALIGNMENT, Kind};
use crate::device::saturate;
use crate::prelude::*;
use gpufrac_sim::clock;

impl Locked {
    /// Runs a call that uses a context's device heap. Changing what the card holds is slow.
    fn at_heap_cost<T>(&mut self, context: ContextId, call: impl FnOnce(&mut Driver) -> T) -> T {
        let runs = |driver: &Driver| {
            driver.contexts.find(context).map(|context| context.heaps.device.runs())
        };
        let before = runs(self);
        let outcome = call(self);
        if runs(self) != before {
            self.unlocked(|| clock::spend(client().timing().allocation_cpu_ns));
        }
        outcome
    }

    /// Frees a block of a context's heap, once the GPU can no longer be using it.
    fn free_when_idle(&mut self, address: CUdeviceptr, is_freeable: fn(&Kind) -> bool) -> Result {
        let allocation =
            self.memory.allocations.get(&address).filter(|known| is_freeable(&known.kind));
        let allocation = allocation.ok_or(INVALID_VALUE)?;
        let (context, unique_id) = (allocation.context.ok_or(INVALID_VALUE)?, allocation.unique_id);
        self.drain_context(context)?;
        let still_there =
            self.memory.allocations.get(&address).is_some_and(|now| now.unique_id == unique_id);
        require(still_there, INVALID_VALUE)?;
        self.at_heap_cost(context, |driver| driver.release(address));
        Ok(())
    }

    /// Frees device memory of any origin. `end` is the work that may still use a pool's block.
    pub(super) fn free(&mut self, address: CUdeviceptr, end: Option<Fence>) -> Result {
        match self.memory.allocations.get(&address).map(|allocation| &allocation.kind) {
            Some(&Kind::Pool(pool)) => self.free_to_pool(pool, address, end),
            Some(Kind::Graph(_)) => self.free_graph_block(address),
            Some(Kind::Opened(_)) => self.close_shared(address),
            _ => self.free_when_idle(address, |kind| matches!(kind, Kind::Device | Kind::Managed)),
        }
    }
}

fn allocate(kind: Kind, bytes: usize) -> Result<CUdeviceptr> {
    let mut driver = lock()?;
    let context = driver.current()?;
    driver.check_unsafe_call()?;
    require(bytes > 0, INVALID_VALUE)?;
    driver.at_heap_cost(context, |driver| driver.allocate(context, kind, bytes as u64))
}

fn allocate_pitched(
    out: Ptr<CUdeviceptr>,
    pitch_out: Ptr<usize>,
    width: usize,
    height: usize,
    element: u32,
) -> Result {
    require(
        [4, 8, 16].contains(&element) && !out.is_null() && !pitch_out.is_null(),
        INVALID_VALUE,
    )?;
    let pitch = width.checked_next_multiple_of(BLOCK_ALIGNMENT.try_into()?).ok_or(OUT_OF_MEMORY)?;
    out.write(allocate(Kind::Device, pitch.saturating_mul(height))?)?;
    Ok(pitch_out.write(pitch)?)
}

fn allocate_managed(bytes: usize, flags: u32) -> Result<CUdeviceptr> {
    require([CU_MEM_ATTACH_GLOBAL, CU_MEM_ATTACH_HOST].contains(&flags), INVALID_VALUE)?;
    allocate(Kind::Managed, bytes)
}

fn allocate_pinned(out: Ptr<*mut c_void>, bytes: usize, flags: u32) -> Result {
    check_flags(flags, 2 * CU_MEMHOSTALLOC_WRITECOMBINED - 1)?;
    Ok(out.required()?.write(allocate(Kind::Pinned { flags }, bytes)? as *mut c_void)?)
}

fn free(address: CUdeviceptr) -> Result {
    let mut driver = lock()?;
    driver.check_unsafe_call()?;
    if address == 0 {
        return driver.current().map(drop);
    }
    driver.free(address, None)?;
    driver.memory.pools.release_spare();
    Ok(())
}

fn free_host(pointer: Ptr<c_void>, is_freeable: fn(&Kind) -> bool) -> Result {
    let mut driver = lock()?;
    driver.check_unsafe_call()?;
    if pointer.is_null() { Ok(()) } else { driver.free_when_idle(pointer.address(), is_freeable) }
}

fn register(pointer: Ptr<c_void>, bytes: usize, flags: u32) -> Result {
    let mut driver = lock()?;
    let context = driver.current()?;
    check_flags(flags, 2 * CU_MEMHOSTREGISTER_READ_ONLY - 1)?;
    let start = pointer.required()?.address();
    let end = start.checked_add(bytes as u64).filter(|&end| end > start).ok_or(INVALID_VALUE)?;
    require(
        driver.memory.is_vacant(start, end - start),
        Error(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED),
    )?;
    driver.memory.allocations.insert(
        start,
        Allocation::new(Kind::Registered { flags }, end - start, None, Some(context)),
    );
    Ok(())
}

fn unregister(pointer: Ptr<c_void>) -> Result {
    let outcome = free_host(pointer.required()?, |kind| matches!(kind, Kind::Registered { .. }));
    outcome.map_err(|error| {
        if error == INVALID_VALUE { Error(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED) } else { error }
    })
}

fn host_flags(pointer: Ptr<c_void>) -> Result<u32> {
    match lock()?.memory.check_range(pointer.address(), 1)?.kind {
        Kind::Pinned { flags } | Kind::Registered { flags } => Ok(flags),
        _ => Err(INVALID_VALUE),
    }
}

fn get_info<T>(free: Ptr<T>, total: Ptr<T>, narrow: fn(u64) -> T) -> Result {
    let mut driver = lock()?;
    let gpu = driver.contexts.get(driver.current()?)?.gpu;
    driver.check_unsafe_call()?;
    drop(driver);
    free.offer(narrow(client().free_bytes(gpu)));
    total.offer(narrow(crate::device::memory_bytes()));
    Ok(())
}

/// The first versions have 32-bit addresses, which no context of a 64-bit driver has.
const NARROW_ADDRESS: Result = Err(INVALID_CONTEXT);

fn prefetch(address: CUdeviceptr, bytes: usize, to: CUmemLocation, stream: StreamId) -> Result {
    let mut driver = lock()?;
    driver.usable_stream(stream)?;
    let to_device = driver.gpu_at(to)?.is_some();
    driver.memory.check_range(address, bytes as u64)?;
    let (heap, ..) = driver.managed_block(address).ok_or(INVALID_VALUE)?;
    if to_device {
        heap.touch(address, bytes as u64)
    } else {
        heap.evict(address, bytes as u64)
    }
    Ok(())
}

/// The first version of a prefetch names the host by -1.
fn location_of(device: CUdevice) -> CUmemLocation {
    match device {
        -1 => CUmemLocation { type_: CU_MEM_LOCATION_TYPE_HOST, ..Default::default() },
        _ => super::device_location(device),
    }
}

/// Advice and attachment are checked, and change nothing.
fn check_managed(address: CUdeviceptr) -> Result {
    require(lock()?.memory.is_managed(address), INVALID_VALUE)
}

fn attach(stream: StreamId, address: CUdeviceptr, bytes: usize, flags: u32) -> Result {
    check_managed(address)?;
    let mut driver = lock()?;
    let id = driver.usable_stream(stream)?;
    let is_legacy = driver.streams.get(id)?.kind == crate::stream::Kind::Legacy;
    let is_known = matches!(flags, CU_MEM_ATTACH_GLOBAL | CU_MEM_ATTACH_HOST);
    require(is_known || (flags == CU_MEM_ATTACH_SINGLE && !is_legacy), INVALID_VALUE)?;
    require(
        [0, driver.memory.check_range(address, 1)?.bytes].contains(&(bytes as u64)),
        INVALID_VALUE,
    )
}

exports! {
    cuMemAlloc_v2(out, bytes) => out.required()?.write(allocate(Kind::Device, bytes)?);
    cuMemAllocPitch_v2(out, pitch, width, height, element) =>
        allocate_pitched(out, pitch, width, height, element);
    cuMemAllocManaged(out, bytes, flags) => out.required()?.write(allocate_managed(bytes, flags)?);
    cuMemFree_v2(address) => free(address);
    cuMemAlloc(_out, _bytes) => NARROW_ADDRESS;
    cuMemAllocPitch(_out, _pitch, _width, _height, _element) => NARROW_ADDRESS;
    cuMemFree(_address) => NARROW_ADDRESS;
    cuMemGetInfo(free, total) => get_info(free, total, saturate);
    cuMemGetInfo_v2(free, total) =>
        get_info(free, total, |bytes| bytes.try_into().unwrap_or(usize::MAX));
    cuMemAllocHost(out, bytes) => allocate_pinned(out, bytes as usize, 0);
    cuMemAllocHost_v2(out, bytes) => allocate_pinned(out, bytes, 0);
    cuMemHostAlloc(out, bytes, flags) => allocate_pinned(out, bytes, flags);
    cuMemFreeHost(pointer) => free_host(pointer, |kind| matches!(kind, Kind::Pinned { .. }));
    cuMemHostRegister | cuMemHostRegister_v2(pointer, bytes, flags) =>
        register(pointer, bytes, flags);
    cuMemHostUnregister(pointer) => unregister(pointer);
    cuMemHostGetFlags(out, pointer) => out.write(host_flags(pointer)?);
    cuMemHostGetDevicePointer_v2(out, pointer, flags) =>
        out.write(check_flags(flags, 0).and(host_flags(pointer)).map(|_| pointer.address())?);
    cuMemPrefetchAsync | cuMemPrefetchAsync_ptsz(address, bytes, device, stream) =>
        prefetch(address, bytes, location_of(device), stream);
    cuMemPrefetchAsync_v2 | cuMemPrefetchAsync_v2_ptsz(address, bytes, location, flags, stream) =>
        check_flags(flags, 0).and_then(|()| prefetch(address, bytes, location, stream));
    cuMemAdvise | cuMemAdvise_v2(address, _bytes, _advice, _location) => check_managed(address);
    cuStreamAttachMemAsync | cuStreamAttachMemAsync_ptsz(stream, address, bytes, flags) =>
        attach(stream, address, bytes, flags);
}
