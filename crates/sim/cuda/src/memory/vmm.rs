//! Virtual memory management: addresses and physical memory, apart.
//!
//! Physical memory goes when its last handle, mapping and exported descriptor have gone. It
//! belongs to no context, and stays its creator's even where another process imports it.

use super::contents::{Contents, host_page_bytes};
use super::ipc::passed_file;
use super::region::MAX_BYTES;
use super::{Allocation, Charge, Kind, PAGE_BYTES, Region, check_home, device_at, device_location};
use crate::prelude::*;
use gpufrac_sim::client::Import;
use std::os::fd::IntoRawFd;
use std::sync::{Mutex, PoisonError};

type HandleId = Ptr<()>;

pub struct Physical {
    handle: HandleId,
    pub(super) bytes: u64,
    /// Only such memory can back an array.
    pub(super) is_tile_pool: bool,
    gpu: Option<usize>,
    location: CUmemLocation,
    handle_types: CUmemAllocationHandleType,
    contents_id: u64,
    owner: Mutex<Owner>,
}

enum Owner {
    Process(Charge, Contents),
    /// Once exported, only the machine can tell when the last user has gone.
    Machine(Import),
}

pub struct Mapping {
    physical: Arc<Physical>,
    /// By device, or none for the host.
    access: BTreeMap<Option<CUdevice>, CUmemAccess_flags>,
}

impl Mapping {
    pub fn is_accessible(&self) -> bool {
        self.access.values().any(|&flags| flags != CU_MEM_ACCESS_FLAGS_PROT_NONE)
    }
}

pub struct Vmm {
    reservations: BTreeMap<CUdeviceptr, Region>,
    /// The memory behind each handle, once for each reference to the handle.
    handles: Table<(), Vec<Arc<Physical>>>,
}

impl Vmm {
    pub fn new() -> Self {
        Self { reservations: BTreeMap::new(), handles: Table::new(INVALID_VALUE) }
    }

    pub(super) fn physical(&self, id: u64) -> Result<Arc<Physical>> {
        self.handles.get(handle(id))?.first().cloned().ok_or(INVALID_VALUE)
    }

    fn retain(&mut self, physical: Arc<Physical>) -> u64 {
        let id = physical.handle;
        match self.handles.find_mut(id) {
            Some(references) => references.push(physical),
            None => self.handles.put(id, vec![physical]),
        }
        id.address()
    }

    fn release(&mut self, id: u64) -> Result {
        let references = self.handles.get_mut(handle(id))?;
        references.pop();
        if references.is_empty() { self.handles.remove(handle(id)).map(drop) } else { Ok(()) }
    }

    fn reservation(&self, address: CUdeviceptr) -> Result<&Region> {
        Ok(self.reservations.range(..=address).next_back().ok_or(INVALID_VALUE)?.1)
    }
}

fn check_pages(address: u64, bytes: usize) -> Result<u64> {
    let bytes = bytes as u64;
    let whole = address.is_multiple_of(PAGE_BYTES) && bytes.is_multiple_of(PAGE_BYTES);
    require(whole && bytes > 0 && address <= MAX_BYTES << 1, INVALID_VALUE)?;
    require(bytes <= MAX_BYTES, OUT_OF_MEMORY).map(|()| bytes)
}

fn reserve(bytes: usize, alignment: usize, hint: CUdeviceptr) -> Result<CUdeviceptr> {
    let mut driver = lock()?;
    require(alignment == 0 || alignment.is_power_of_two(), INVALID_VALUE)?;
    let (bytes, page_bytes) = (bytes as u64, host_page_bytes());
    require(bytes > 0 && (bytes | hint).is_multiple_of(page_bytes), INVALID_VALUE)?;
    let region = Region::aligned(bytes, PAGE_BYTES.max(alignment as u64))?;
    let address = region.address();
    driver.memory.vmm.reservations.insert(address, region);
    Ok(address)
}

fn unreserve(address: CUdeviceptr, bytes: usize) -> Result {
    let memory = &mut lock()?.memory;
    let bytes = bytes as u64;
    let is_whole =
        memory.vmm.reservations.get(&address).is_some_and(|region| region.bytes() == bytes);
    require(is_whole && memory.is_vacant(address, bytes), INVALID_VALUE)?;
    memory.vmm.reservations.remove(&address);
    Ok(())
}

fn create(bytes: usize, properties: CUmemAllocationProp) -> Result<u64> {
    let mut driver = lock()?;
    let CUmemAllocationProp { type_: kind, requestedHandleTypes: handle_types, location, .. } =
        properties;
    require(kind == CU_MEM_ALLOCATION_TYPE_PINNED, INVALID_VALUE)?;
    driver.check_no_fault()?;
    check_home(location, handle_types)?;
    require(handle_types <= CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, NOT_SUPPORTED)?;
    let (bytes, gpu) = (check_pages(0, bytes)?, driver.gpu_at(location)?);
    let (mut charge, contents) = (Charge::listed(gpu), Contents::new());
    charge.resize(bytes)?;
    let vmm = &mut driver.memory.vmm;
    let (handle, contents_id) = (vmm.handles.issue(), contents.id);
    let owner = Mutex::new(Owner::Process(charge, contents));
    Ok(vmm.retain(Arc::new(Physical {
        handle,
        bytes,
        is_tile_pool: u32::from(properties.allocFlags.usage) & CU_MEM_CREATE_USAGE_TILE_POOL != 0,
        gpu,
        location,
        handle_types,
        contents_id,
        owner,
    })))
}

fn map(address: CUdeviceptr, bytes: usize, offset: usize, id: u64) -> Result {
    let memory = &mut lock()?.memory;
    let (bytes, physical) = (check_pages(address, bytes)?, memory.vmm.physical(id)?);
    require(offset == 0, NOT_SUPPORTED)?;
    require(bytes <= physical.bytes && memory.is_vacant(address, bytes), INVALID_VALUE)?;
    let file = Contents::create(physical.contents_id, physical.bytes)?;
    memory.vmm.reservation(address)?.map(address, bytes, Some((&file, 0)))?;
    let device = device_at(physical.location);
    let kind = Kind::Mapped(Mapping { physical, access: BTreeMap::new() });
    memory.allocations.insert(address, Allocation::new(kind, bytes, device, None));
    Ok(())
}

/// The starts of the mappings that make up a range exactly.
fn mappings(driver: &Driver, address: CUdeviceptr, bytes: usize) -> Result<Vec<CUdeviceptr>> {
    let end = address + check_pages(address, bytes)?;
    let (mut starts, mut next) = (Vec::new(), address);
    while next < end {
        let mapped = driver
            .memory
            .allocations
            .get(&next)
            .filter(|found| matches!(found.kind, Kind::Mapped(_)));
        starts.push(next);
        next += mapped.ok_or(INVALID_VALUE)?.bytes;
    }
    require(next == end, INVALID_VALUE).map(|()| starts)
}

fn unmap(address: CUdeviceptr, bytes: usize) -> Result {
    let mut driver = lock()?;
    for start in mappings(&driver, address, bytes)? {
        let mapped = driver.memory.allocations.remove(&start).ok_or(INVALID_VALUE)?;
        driver.memory.vmm.reservation(start)?.map(start, mapped.bytes, None)?;
    }
    Ok(())
}

fn mapping_at(driver: &mut Driver, address: CUdeviceptr) -> Result<&mut Mapping> {
    let (start, _) = driver.memory.find(address).ok_or(INVALID_VALUE)?;
    match driver.memory.allocations.get_mut(&start) {
        Some(Allocation { kind: Kind::Mapped(mapping), .. }) => Ok(mapping),
        _ => Err(INVALID_VALUE),
    }
}

fn set_access(address: CUdeviceptr, bytes: usize, grants: &[CUmemAccessDesc]) -> Result {
    let mut driver = lock()?;
    grants.iter().try_for_each(|grant| driver.gpu_at(grant.location).map(drop))?;
    for start in mappings(&driver, address, bytes)? {
        let access = &mut mapping_at(&mut driver, start)?.access;
        access.extend(grants.iter().map(|grant| (device_at(grant.location), grant.flags)));
    }
    Ok(())
}

fn access(address: CUdeviceptr, location: CUmemLocation) -> Result<u64> {
    let mut driver = lock()?;
    Ok(mapping_at(&mut driver, address)?
        .access
        .get(&device_at(location))
        .copied()
        .unwrap_or(0)
        .into())
}

fn retain_mapped(address: CUdeviceptr) -> Result<u64> {
    let mut driver = lock()?;
    let physical = mapping_at(&mut driver, address)?.physical.clone();
    Ok(driver.memory.vmm.retain(physical))
}

fn properties(id: u64) -> Result<CUmemAllocationProp> {
    let physical = lock()?.memory.vmm.physical(id)?;
    Ok(CUmemAllocationProp {
        type_: CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: physical.handle_types,
        location: physical.location,
        ..Default::default()
    })
}

fn export_handle(id: u64, kind: CUmemAllocationHandleType) -> Result<i32> {
    let physical = lock()?.memory.vmm.physical(id)?;
    require(
        kind == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && physical.handle_types == kind,
        INVALID_VALUE,
    )?;
    let mut owner = physical.owner.lock().unwrap_or_else(PoisonError::into_inner);
    let export_id = match &*owner {
        Owner::Machine(export) => export.id,
        Owner::Process(..) => {
            let export = client().export(physical.gpu, physical.bytes, physical.contents_id)?;
            let export_id = export.id;
            if let Owner::Process(charge, contents) =
                std::mem::replace(&mut *owner, Owner::Machine(export))
            {
                // The machine has taken both over.
                std::mem::forget((charge, contents));
            }
            export_id
        }
    };
    Ok(client().shareable_handle(export_id)?.into_raw_fd())
}

fn import_handle(passed: Ptr<c_void>, handle_types: CUmemAllocationHandleType) -> Result<u64> {
    let mut driver = lock()?;
    let import = client().import(&passed_file(passed, handle_types)?)?;
    let Import { gpu, bytes, contents_id, .. } = import;
    let host = CUmemLocation { type_: CU_MEM_LOCATION_TYPE_HOST_NUMA, ..Default::default() };
    let location = gpu.map(|gpu| driver.ordinal(gpu)).transpose()?.map_or(host, device_location);
    let vmm = &mut driver.memory.vmm;
    let (handle, owner) = (vmm.handles.issue(), Mutex::new(Owner::Machine(import)));
    Ok(vmm.retain(Arc::new(Physical {
        handle,
        bytes,
        is_tile_pool: false,
        gpu,
        location,
        handle_types,
        contents_id,
        owner,
    })))
}

exports! {
    cuMemGetAllocationGranularity(out, properties, option) => {
        check_flags(option, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED)?;
        out.write(lock()?.gpu_at(properties.read()?.location).map(|_| PAGE_BYTES)?.try_into()?)
    };
    cuMemAddressReserve(out, bytes, alignment, hint, flags) => {
        check_flags(flags, 0)?;
        out.required()?.write(reserve(bytes, alignment, hint)?)
    };
    cuMemAddressFree(address, bytes) => unreserve(address, bytes);
    cuMemCreate(out, bytes, properties, flags) => {
        check_flags(flags, 0)?;
        out.required()?.write(create(bytes, properties.read()?)?)
    };
    cuMemRelease(id) => lock()?.memory.vmm.release(id);
    cuMemMap(address, bytes, offset, id, flags) =>
        check_flags(flags, 0).and_then(|()| map(address, bytes, offset, id));
    cuMemUnmap(address, bytes) => unmap(address, bytes);
    cuMemSetAccess(address, bytes, grants, count) =>
        set_access(address, bytes, &grants.read_all(count)?);
    cuMemGetAccess(out, location, address) => out.write(access(address, location.read()?)?);
    cuMemRetainAllocationHandle(out, address) =>
        out.required()?.write(retain_mapped(address.address())?);
    cuMemGetAllocationPropertiesFromHandle(out, id) => out.write(properties(id)?);
    cuMemExportToShareableHandle(out, id, kind, flags) => {
        check_flags(flags, 0)?;
        out.required()?.cast().write(export_handle(id, kind)?)
    };
    cuMemImportFromShareableHandle(out, passed, kind) =>
        out.required()?.write(import_handle(passed, kind)?);
}
