//! Virtual memory management. Physical memory is charged once, and stays charged while any handle,
//! mapping or exported descriptor refers to it. Imported memory is its exporter's.

use super::ledger::{Charge, Listing};
use super::making::{Making, making};
use super::map::Map;
use super::{admission, calls, card, hidden, limited, lock};
use crate::Status;
use crate::loader::hook::Call;
use crate::session::Session;
use gpufrac_driver::cuda::*;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint, c_ulonglong, c_void};
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

type Handle = CUmemGenericAllocationHandle;

hooks! {
    cuda::[cuMemCreate](
        found: *mut Handle, bytes: usize, properties: *const CUmemAllocationProp, flags: c_ulonglong,
    ) => |call| making(call, found, |session, it| {
        properties.as_ref().map_or_else(|| call.pass(), |of| create(session, it, of, bytes as u64, flags))
    });
    cuda::[cuMemRelease](handle: Handle) => |call| limited(call, |session| release(session, call, handle));
    cuda::[cuMemMap](address: CUdeviceptr, bytes: usize, offset: usize, handle: Handle, flags: c_ulonglong)
        => |call| limited(call, |session| map(session, call, address, bytes as u64, handle));
    cuda::[cuMemUnmap](address: CUdeviceptr, bytes: usize)
        => |call| limited(call, |session| unmap(session, call, address, bytes as u64));
    cuda::[cuMemRetainAllocationHandle](found: *mut Handle, address: *mut c_void)
        => |call| making(call, found, |session, it| it.pass().map(|handle| retain(session, handle, address as u64)));
    cuda::[cuMemExportToShareableHandle](
        found: *mut c_void, handle: Handle, kind: CUmemAllocationHandleType, flags: c_ulonglong,
    ) => |call| limited(call, |session| call.pass().map(|()| {
        let is_file = kind == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && !found.is_null();
        export(session, handle, is_file.then(|| found.cast::<c_int>().read_unaligned()));
    }));
    cuda::[cuMemImportFromShareableHandle](
        found: *mut Handle, shared: *mut c_void, kind: CUmemAllocationHandleType,
    ) => |call| making(call, found, |session, it| it.pass().map(|handle| import(session, handle)));
    cuda::[cuMemMapArrayAsync, cuMemMapArrayAsync_ptsz](
        changes: *mut CUarrayMapInfo, count: c_uint, stream: CUstream,
    ) => |call| limited(call, |session| call.pass().map(|()| {
        (0..count as usize).for_each(|index| map_array(session, &*changes.add(index)));
    }));
}

struct Physical {
    charge: Charge,
    /// Something that we can't follow may keep it for longer than our references do.
    may_linger: AtomicBool,
}

impl Drop for Physical {
    fn drop(&mut self) {
        if *self.may_linger.get_mut() {
            self.charge.gpu().ledger.hidden.mark_stale();
        }
    }
}

struct Export {
    descriptor: c_int,
    file: (u64, u64),
    _memory: Arc<Physical>,
}

/// Which part of a sparse array a mapping covers. All zeros for a whole array.
type Region = [u64; 9];

#[derive(Default)]
pub struct Vmm {
    /// One entry for each reference to a handle.
    handles: Map<Vec<Arc<Physical>>>,
    /// By first address, with their length.
    mappings: BTreeMap<u64, (u64, Arc<Physical>)>,
    arrays: Map<Map<Arc<Physical>, Region>>,
    exports: Vec<Export>,
}

impl Vmm {
    fn memory_of(&self, handle: Handle) -> Option<Arc<Physical>> {
        self.handles.get(&handle)?.last().cloned()
    }

    fn refer(&mut self, handle: Handle, memory: Option<Arc<Physical>>) {
        if let Some(memory) = memory {
            self.handles.entry(handle).or_default().push(memory);
        }
    }
}

fn create(
    session: &'static Session,
    making: &Making,
    properties: &CUmemAllocationProp,
    bytes: u64,
    flags: c_ulonglong,
) -> Status {
    let gpu = match calls::device_at(&properties.location) {
        Some(device) if bytes > 0 && session.gpus.is_known_to_driver(device)? => {
            session.gpu(device)?
        }
        _ => return making.call.pass(),
    };
    hidden::settle(session, gpu);
    let mut charge = Charge::empty(gpu, Listing::Listed);
    // The driver takes only sizes that need no rounding.
    if charge.try_add(bytes).is_err() {
        if admission::is_enforced(gpu) && (flags != 0 || is_misaligned(properties, bytes)) {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        admission::admit_at_last(session, &mut charge, bytes, bytes)?;
    }
    let _busy = session.memory.activity.begin();
    let handle = making.pass().inspect_err(|&error| card::report(session, &charge, error))?;
    let memory = Arc::new(Physical { charge, may_linger: AtomicBool::new(false) });
    lock(&session.memory.vmm).refer(handle, Some(memory));
    Ok(())
}

/// Whether the driver would reject the size, whatever room there is.
#[cold]
fn is_misaligned(properties: &CUmemAllocationProp, bytes: u64) -> bool {
    let (mut unit, least) = (0, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    // SAFETY: it reads the properties and writes one size.
    let asked = unsafe { ask!(cuMemGetAllocationGranularity(&raw mut unit, properties, least)) };
    asked.is_ok() && unit > 0 && !bytes.is_multiple_of(unit as u64)
}

fn release(session: &'static Session, call: &Call, handle: Handle) -> Status {
    let _busy = session.memory.activity.begin();
    let memory = {
        let handles = &mut lock(&session.memory.vmm).handles;
        let memory = handles.get_mut(&handle).and_then(Vec::pop);
        if handles.get(&handle).is_some_and(Vec::is_empty) {
            handles.remove(&handle);
        }
        memory
    };
    let result = call.pass();
    match result {
        Ok(()) => let_go(session, memory),
        Err(_) => lock(&session.memory.vmm).refer(handle, memory),
    }
    result
}

/// Drops references, and any export of the same memory whose descriptor has been closed.
fn let_go(session: &'static Session, references: impl IntoIterator<Item = Arc<Physical>>) {
    if references.into_iter().filter(|memory| memory.may_linger.load(Relaxed)).count() > 0 {
        reread(session);
    }
}

fn map(session: &'static Session, call: &Call, address: u64, bytes: u64, handle: Handle) -> Status {
    let memory = lock(&session.memory.vmm).memory_of(handle);
    call.pass()?;
    lock(&session.memory.vmm).mappings.extend(memory.map(|memory| (address, (bytes, memory))));
    Ok(())
}

fn unmap(session: &'static Session, call: &Call, address: u64, bytes: u64) -> Status {
    let _busy = session.memory.activity.begin();
    let taken: Vec<_> = {
        let mappings = &mut lock(&session.memory.vmm).mappings;
        let covered = mappings.range(address..address.saturating_add(bytes));
        let starts: Vec<_> = covered.map(|(&start, _)| start).collect();
        starts.iter().filter_map(|start| mappings.remove_entry(start)).collect()
    };
    let result = call.pass();
    match result {
        Ok(()) => let_go(session, taken.into_iter().map(|(_, (_, memory))| memory)),
        Err(_) => lock(&session.memory.vmm).mappings.extend(taken),
    }
    result
}

fn retain(session: &'static Session, handle: Handle, address: u64) {
    let mut vmm = lock(&session.memory.vmm);
    let mapping = vmm.mappings.range(..=address).next_back();
    let mapping = mapping.filter(|(start, (bytes, _))| address - **start < *bytes);
    let memory = mapping.map(|(_, (_, memory))| Arc::clone(memory));
    vmm.refer(handle, memory);
}

/// A process that imports its own memory may get the handle that it already has.
fn import(session: &'static Session, handle: Handle) {
    let mut vmm = lock(&session.memory.vmm);
    let memory = vmm.memory_of(handle);
    vmm.refer(handle, memory);
}

fn file_behind(descriptor: c_int) -> Option<(u64, u64)> {
    let mut found = MaybeUninit::<libc::stat>::uninit();
    // SAFETY: `fstat` takes any integer, and has filled `found` if it succeeds.
    let found =
        unsafe { (libc::fstat(descriptor, found.as_mut_ptr()) == 0).then(|| found.assume_init()) }?;
    Some((found.st_dev, found.st_ino))
}

fn export(session: &'static Session, handle: Handle, descriptor: Option<c_int>) {
    let mut vmm = lock(&session.memory.vmm);
    // The number is in use again, so its last export was closed.
    vmm.exports.retain(|export| Some(export.descriptor) != descriptor);
    let Some(memory) = vmm.memory_of(handle) else { return };
    memory.may_linger.store(true, Relaxed);
    if let Some((descriptor, file)) = descriptor.zip(descriptor.and_then(file_behind)) {
        vmm.exports.push(Export { descriptor, file, _memory: memory });
    }
}

/// Forgets exports whose descriptors have been closed.
pub fn reread(session: &'static Session) {
    let exports = &mut lock(&session.memory.vmm).exports;
    exports.retain(|export| file_behind(export.descriptor) == Some(export.file));
}

/// A tile stays charged until the same region is unmapped or mapped afresh, or its array goes.
fn map_array(session: &'static Session, change: &CUarrayMapInfo) {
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
    let region = if super::arrays::is_sparse(session, array) { region } else { Region::default() };
    let mut vmm = lock(&session.memory.vmm);
    let memory =
        vmm.memory_of(handle).filter(|_| change.memOperationType == CU_MEM_OPERATION_TYPE_MAP);
    let regions = vmm.arrays.entry(array).or_default();
    let replaced = match memory {
        Some(memory) => regions.insert(region, memory),
        None => regions.remove(&region),
    };
    // The change takes effect only when the stream gets there.
    replaced.inspect(|memory| memory.may_linger.store(true, Relaxed));
}

/// What is mapped into an array. Dropping it lets go of that memory.
pub struct Tiles(Option<Map<Arc<Physical>, Region>>);

impl Tiles {
    pub fn take(session: &'static Session, array: u64) -> Self {
        Self(lock(&session.memory.vmm).arrays.remove(&array))
    }

    pub fn put_back(self, session: &'static Session, array: u64) {
        lock(&session.memory.vmm).arrays.extend(self.0.map(|regions| (array, regions)));
    }
}
