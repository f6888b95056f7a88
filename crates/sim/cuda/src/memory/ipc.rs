//! Opening another process's plain or pool memory. It stays the exporter's, and goes with it.

use super::contents::Contents;
use super::{Allocation, Kind, PAGE_BYTES, Region, device_at, device_location};
use crate::prelude::*;
use std::fs::File;
use std::os::fd::{BorrowedFd, FromRawFd, IntoRawFd};
use std::os::unix::fs::FileExt;

const MAGIC: u64 = u64::from_le_bytes(*b"gpusimpt");

/// What the 64 bytes of a handle hold.
#[derive(Clone, Copy)]
#[repr(C)]
struct Shared {
    magic: u64,
    /// The allocation's own id, whose upper half names its process.
    unique_id: u64,
    contents_id: u64,
    offset: u64,
    bytes: u64,
    /// One more than the GPU's index, or 0 for the host.
    gpu: u64,
    _spare: [u64; 2],
}

pub struct Opened {
    _region: Region,
    unique_id: u64,
    opens: u32,
}

impl Driver {
    fn gpu_word(&mut self, device: Option<CUdevice>) -> Result<u64> {
        device.map_or(Ok(0), |device| Ok(self.device(device)?.gpu as u64 + 1))
    }

    fn device_of_word(&self, word: u64) -> Result<Option<CUdevice>> {
        word.checked_sub(1).map(|gpu| self.ordinal(gpu.try_into()?)).transpose()
    }

    fn share(&mut self, address: CUdeviceptr, from_pool: bool) -> Result<Shared> {
        let (start, allocation) = self.memory.find(address).ok_or(INVALID_VALUE)?;
        let Allocation { bytes, device, unique_id, .. } = *allocation;
        let region = match (&allocation.kind, allocation.context) {
            (Kind::Device, Some(context)) if !from_pool => {
                self.contexts.get_mut(context)?.heaps.device.region(start)
            }
            (&Kind::Pool(pool), _) if from_pool => self.memory.pools.get(pool)?.shareable_region(),
            _ => None,
        };
        let region = region.ok_or(INVALID_VALUE)?;
        let (contents_id, offset) = (region.share()?, start - region.address());
        Ok(Shared {
            magic: MAGIC,
            unique_id,
            contents_id,
            offset,
            bytes,
            gpu: self.gpu_word(device)?,
            _spare: [0; 2],
        })
    }

    fn open_shared(&mut self, shared: Shared, context: Option<ContextId>) -> Result<CUdeviceptr> {
        require(shared.magic == MAGIC, INVALID_VALUE)?;
        for (&address, allocation) in &mut self.memory.allocations {
            if let Kind::Opened(opened) = &mut allocation.kind
                && opened.unique_id == shared.unique_id
            {
                opened.opens += 1;
                return Ok(address);
            }
        }
        let lead_bytes = shared.offset % PAGE_BYTES;
        let mapped_bytes = shared.bytes.saturating_add(lead_bytes);
        let region = Region::new(mapped_bytes)?;
        let file = Contents::open(shared.contents_id)?;
        region.map(region.address(), mapped_bytes, Some((&file, shared.offset - lead_bytes)))?;
        let address = region.address() + lead_bytes;
        let kind = Kind::Opened(Opened { _region: region, unique_id: shared.unique_id, opens: 1 });
        let device = self.device_of_word(shared.gpu)?;
        self.memory
            .allocations
            .insert(address, Allocation::new(kind, shared.bytes, device, context));
        Ok(address)
    }

    pub(super) fn close_shared(&mut self, address: CUdeviceptr) -> Result {
        let Some(Allocation { kind: Kind::Opened(opened), .. }) =
            self.memory.allocations.get_mut(&address)
        else {
            return Err(INVALID_VALUE);
        };
        opened.opens -= 1;
        if opened.opens == 0 {
            self.release(address);
        }
        Ok(())
    }
}

fn open_handle(handle: CUipcMemHandle) -> Result<CUdeviceptr> {
    let mut driver = lock()?;
    let context = driver.current()?;
    // SAFETY: both are 64 bytes of plain numbers.
    let shared = unsafe { std::mem::transmute::<CUipcMemHandle, Shared>(handle) };
    require(shared.unique_id >> 32 != client().unique_id() >> 32, INVALID_CONTEXT)?;
    driver.open_shared(shared, Some(context))
}

/// A pool's handle only says where the pool is. Its blocks are shared one by one.
fn export_pool(id: PoolId, kind: CUmemAllocationHandleType) -> Result<i32> {
    let mut driver = lock()?;
    let pool = driver.memory.pools.get(id)?;
    require(
        kind == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && pool.handle_types & kind != 0,
        INVALID_VALUE,
    )?;
    let device = device_at(pool.location);
    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(c"cuda-pool".as_ptr(), libc::MFD_CLOEXEC) };
    require(descriptor >= 0, OPERATING_SYSTEM)?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    let file = unsafe { File::from_raw_fd(descriptor) };
    file.write_all_at([MAGIC, driver.gpu_word(device)?].map(u64::to_ne_bytes).as_flattened(), 0)?;
    Ok(file.into_raw_fd())
}

/// A copy of the descriptor that an import function gets in place of a pointer.
pub(super) fn passed_file(handle: Ptr<c_void>, kind: CUmemAllocationHandleType) -> Result<File> {
    require(kind == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, NOT_SUPPORTED)?;
    // SAFETY: the descriptor is only duplicated, which fails cleanly if it isn't open.
    let descriptor = unsafe { BorrowedFd::borrow_raw(handle.address().try_into()?) };
    Ok(descriptor.try_clone_to_owned()?.into())
}

fn import_pool(file: &File) -> Result<PoolId> {
    let mut driver = lock()?;
    let mut words = [[0; 8]; 2];
    file.read_exact_at(words.as_flattened_mut(), 0).map_err(|_| INVALID_VALUE)?;
    let [magic, gpu] = words.map(u64::from_ne_bytes);
    require(magic == MAGIC, INVALID_VALUE)?;
    let host = CUmemLocation { type_: CU_MEM_LOCATION_TYPE_HOST_NUMA, ..Default::default() };
    let location = driver.device_of_word(gpu)?.map_or(host, device_location);
    let properties =
        CUmemPoolProps { allocType: CU_MEM_ALLOCATION_TYPE_PINNED, location, ..Default::default() };
    let id = driver.create_pool(&properties)?;
    driver.memory.pools.get(id)?.imported = true;
    Ok(id)
}

fn import_pointer(pool: PoolId, shared: Shared) -> Result<CUdeviceptr> {
    let mut driver = lock()?;
    require(driver.memory.pools.get(pool)?.imported, INVALID_VALUE)?;
    driver.open_shared(shared, None)
}

exports! {
    cuIpcGetMemHandle(out, address) => out.cast().write(lock()?.share(address, false)?);
    cuIpcOpenMemHandle | cuIpcOpenMemHandle_v2(out, handle, flags) => {
        require(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, INVALID_VALUE)?;
        out.required()?.write(open_handle(handle)?)
    };
    cuIpcCloseMemHandle(address) => lock()?.close_shared(address);
    cuMemPoolExportToShareableHandle(out, pool, kind, flags) => {
        check_flags(flags, 0)?;
        out.required()?.cast().write(export_pool(pool, kind)?)
    };
    cuMemPoolImportFromShareableHandle(out, handle, kind, flags) => {
        check_flags(flags, 0)?;
        out.required()?.write(import_pool(&passed_file(handle, kind)?)?.raw())
    };
    cuMemPoolExportPointer(out, address) => out.cast().write(lock()?.share(address, true)?);
    cuMemPoolImportPointer(out, pool, shared) =>
        out.required()?.write(import_pointer(pool, shared.cast().read()?)?);
}
