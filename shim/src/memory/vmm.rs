//! Virtual memory management. Physical memory is charged once, and stays charged while any handle,
//! mapping or exported descriptor refers to it. Imported memory is its exporter's.

use super::gpu::{Charge, Visibility};
use super::out_param::OutParam;
use super::records::{Export, Memory, Physical, Region, VmmHandle, file_behind};
use super::{admission, calls, full_card, implicit};
use crate::{Pass, Status, lock};
use gpufrac_driver::cuda::*;
use std::ffi::{c_int, c_ulonglong};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub fn create(
    memory: &Memory,
    out: &OutParam,
    properties: &CUmemAllocationProp,
    bytes: u64,
    flags: c_ulonglong,
) -> Status {
    let gpu = match calls::device_at(&properties.location) {
        Some(device) if bytes > 0 && memory.is_known_to_driver(device)? => memory.gpu(device)?,
        _ => return (out.pass)(),
    };
    implicit::refresh_if_stale(memory, gpu);
    let mut charge = Charge::empty(gpu, Visibility::Reported);
    // The driver takes only sizes that need no rounding.
    if charge.try_add(bytes).is_err() {
        if gpu.is_enforced() && (flags != 0 || is_misaligned(properties, bytes)) {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        admission::admit_slow(memory, &mut charge, bytes, bytes)?;
    }
    let _busy = memory.in_flight.begin();
    let handle = out.create().inspect_err(|&error| full_card::report(&charge, error))?;
    let physical = Arc::new(Physical { charge, may_linger: AtomicBool::new(false) });
    lock(&memory.vmm).refer(handle, Some(physical));
    Ok(())
}

/// Whether the driver would reject the size, whatever room there is.
#[cold]
fn is_misaligned(properties: &CUmemAllocationProp, bytes: u64) -> bool {
    let (mut unit, least) = (0, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    // SAFETY: it reads the properties and writes one size.
    let asked = unsafe { retry!(cuMemGetAllocationGranularity(&raw mut unit, properties, least)) };
    asked.is_ok() && unit > 0 && !bytes.is_multiple_of(unit as u64)
}

pub fn release(memory: &Memory, pass: Pass, handle: VmmHandle) -> Status {
    let _busy = memory.in_flight.begin();
    let physical = {
        let handles = &mut lock(&memory.vmm).handles;
        let physical = handles.get_mut(&handle).and_then(Vec::pop);
        if handles.get(&handle).is_some_and(Vec::is_empty) {
            handles.remove(&handle);
        }
        physical
    };
    let result = pass();
    match result {
        Ok(()) => drop_references(memory, physical),
        Err(_) => lock(&memory.vmm).refer(handle, physical),
    }
    result
}

/// Drops references, and any export of the same memory whose descriptor has been closed.
fn drop_references(memory: &Memory, references: impl IntoIterator<Item = Arc<Physical>>) {
    if references.into_iter().filter(|physical| physical.may_linger.load(Relaxed)).count() > 0 {
        lock(&memory.vmm).reread();
    }
}

pub fn map(memory: &Memory, pass: Pass, address: u64, bytes: u64, handle: VmmHandle) -> Status {
    let physical = lock(&memory.vmm).physical_of(handle);
    pass()?;
    lock(&memory.vmm).mappings.extend(physical.map(|physical| (address, (bytes, physical))));
    Ok(())
}

pub fn unmap(memory: &Memory, pass: Pass, address: u64, bytes: u64) -> Status {
    let _busy = memory.in_flight.begin();
    let taken: Vec<_> = {
        let mappings = &mut lock(&memory.vmm).mappings;
        let covered = mappings.range(address..address.saturating_add(bytes));
        let starts: Vec<_> = covered.map(|(&start, _)| start).collect();
        starts.iter().filter_map(|start| mappings.remove_entry(start)).collect()
    };
    let result = pass();
    match result {
        Ok(()) => drop_references(memory, taken.into_iter().map(|(_, (_, physical))| physical)),
        Err(_) => lock(&memory.vmm).mappings.extend(taken),
    }
    result
}

pub fn retain(memory: &Memory, handle: VmmHandle, address: u64) {
    let mut vmm = lock(&memory.vmm);
    let mapping = vmm.mappings.range(..=address).next_back();
    let mapping = mapping.filter(|(start, (bytes, _))| address - **start < *bytes);
    let physical = mapping.map(|(_, (_, physical))| Arc::clone(physical));
    vmm.refer(handle, physical);
}

/// A process that imports its own memory may get the handle that it already has.
pub fn import(memory: &Memory, handle: VmmHandle) {
    let mut vmm = lock(&memory.vmm);
    let physical = vmm.physical_of(handle);
    vmm.refer(handle, physical);
}

pub fn export(memory: &Memory, handle: VmmHandle, descriptor: Option<c_int>) {
    let mut vmm = lock(&memory.vmm);
    // The number is in use again, so its last export was closed.
    vmm.exports.retain(|export| Some(export.descriptor) != descriptor);
    let Some(physical) = vmm.physical_of(handle) else { return };
    physical.may_linger.store(true, Relaxed);
    if let Some((descriptor, file)) = descriptor.zip(descriptor.and_then(file_behind)) {
        vmm.exports.push(Export { descriptor, file, _physical: physical });
    }
}

/// A tile stays charged until the same region is unmapped or mapped afresh, or its array goes.
pub fn map_array(memory: &Memory, change: &CUarrayMapInfo) {
    // SAFETY: the members of `resource` are both pointers, `memHandle` has one member, and the
    // subresource type says which member of `subresource` is in use.
    let (array, handle, region) = unsafe {
        let region = if change.subresourceType == CU_ARRAY_SPARSE_SUBRESOURCE_TYPE_MIPTAIL {
            let tail = change.subresource.miptail;
            [1, tail.layer.into(), tail.offset, tail.size, 0, 0, 0, 0, 0]
        } else {
            let at = change.subresource.sparseLevel;
            let (x, y, z) = (at.offsetX, at.offsetY, at.offsetZ);
            [0, at.level, at.layer, x, y, z, at.extentWidth, at.extentHeight, at.extentDepth]
                .map(u64::from)
        };
        (change.resource.array as u64, change.memHandle.memHandle, region)
    };
    // The driver ignores the region of an array with deferred mapping.
    let is_sparse = lock(&memory.arrays).arrays.get(&array).is_some_and(|it| it.is_sparse);
    let region = if is_sparse { region } else { Region::default() };
    let mut vmm = lock(&memory.vmm);
    let physical =
        vmm.physical_of(handle).filter(|_| change.memOperationType == CU_MEM_OPERATION_TYPE_MAP);
    let regions = vmm.arrays.entry(array).or_default();
    let replaced = match physical {
        Some(physical) => regions.insert(region, physical),
        None => regions.remove(&region),
    };
    // The change takes effect only when the stream gets there.
    replaced.inspect(|physical| physical.may_linger.store(true, Relaxed));
}
