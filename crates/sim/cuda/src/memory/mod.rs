//! Every way of taking memory, and the one table of addresses that they share.

pub mod array;
mod charge;
mod contents;
pub mod copy;
mod gaps;
mod heap;
pub mod ipc;
pub mod plain;
pub mod pointer;
pub mod pool;
mod region;
mod reserve;
mod shape;
pub mod transfer;
pub mod vmm;

pub use charge::Charge;
pub use region::Region;

use crate::graph::memory::GraphBlock;
use crate::prelude::*;
use array::Arrays;
use heap::Heap;
use pool::Pools;
use vmm::Vmm;

pub const PAGE_BYTES: u64 = 2 << 20;
pub const POOL_CHUNK_BYTES: u64 = 32 << 20;
const BLOCK_ALIGNMENT: u64 = 512;

pub enum Kind {
    Device,
    Array,
    Managed,
    /// A module's code or one of its variables.
    Code,
    Pinned {
        flags: u32,
    },
    /// The program's own memory, from `cuMemHostRegister`.
    Registered {
        flags: u32,
    },
    Pool(PoolId),
    Graph(Arc<GraphBlock>),
    Mapped(vmm::Mapping),
    /// Another process's memory.
    Opened(ipc::Opened),
}

pub struct Allocation {
    pub kind: Kind,
    pub bytes: u64,
    /// Absent for host memory.
    device: Option<CUdevice>,
    /// The context that takes it along when destroyed.
    context: Option<ContextId>,
    unique_id: u64,
}

impl Allocation {
    pub fn new(
        kind: Kind,
        bytes: u64,
        device: Option<CUdevice>,
        context: Option<ContextId>,
    ) -> Self {
        Self { kind, bytes, device, context, unique_id: client().unique_id() }
    }
}

/// The memory that belongs to one context.
pub struct Heaps {
    device: Heap,
    managed: Heap,
    code: Heap,
    pinned: Heap,
}

impl Heaps {
    pub fn new(gpu: usize) -> Self {
        Self {
            device: Heap::new(Some(gpu), false)
                .keeping_spares(spec().timing.allocation_cpu_ns == 0),
            managed: Heap::new(Some(gpu), true),
            code: Heap::new(Some(gpu), false),
            pinned: Heap::new(None, false),
        }
    }

    fn of(&mut self, kind: &Kind) -> Option<&mut Heap> {
        match kind {
            Kind::Device | Kind::Array => Some(&mut self.device),
            Kind::Managed => Some(&mut self.managed),
            Kind::Code => Some(&mut self.code),
            Kind::Pinned { .. } => Some(&mut self.pinned),
            _ => None,
        }
    }
}

pub struct Memory {
    pub allocations: BTreeMap<CUdeviceptr, Allocation>,
    pub pools: Pools,
    arrays: Arrays,
    vmm: Vmm,
    /// Until then, launches needn't look for managed pointers.
    pub has_had_managed: bool,
}

impl Memory {
    pub fn new() -> Self {
        Self {
            allocations: BTreeMap::new(),
            pools: Pools::new(),
            arrays: Arrays::new(),
            vmm: Vmm::new(),
            has_had_managed: false,
        }
    }

    /// The allocation that contains an address, and where it starts.
    fn find(&self, address: CUdeviceptr) -> Option<(CUdeviceptr, &Allocation)> {
        let (&start, allocation) = self.allocations.range(..=address).next_back()?;
        (address - start < allocation.bytes).then_some((start, allocation))
    }

    /// Checks that the GPU can reach a whole range, and returns the allocation where it starts.
    pub fn check_range(&self, address: CUdeviceptr, bytes: u64) -> Result<&Allocation> {
        let (start, allocation) = self.find(address).ok_or(INVALID_VALUE)?;
        let (mut part, mut end) = (allocation, start + allocation.bytes);
        // Only mappings continue into their neighbours.
        while let Kind::Mapped(mapping) = &part.kind {
            require(mapping.is_accessible(), INVALID_VALUE)?;
            let Some(next) = self.allocations.get(&end).filter(|_| end - address < bytes) else {
                break;
            };
            (part, end) = (next, end + next.bytes);
        }
        require(bytes <= end - address, INVALID_VALUE)?;
        Ok(allocation)
    }

    fn is_vacant(&self, address: CUdeviceptr, bytes: u64) -> bool {
        let last = self.allocations.range(..address.saturating_add(bytes)).next_back();
        last.is_none_or(|(start, allocation)| start + allocation.bytes <= address)
    }

    pub fn is_managed(&self, address: CUdeviceptr) -> bool {
        self.find(address).is_some_and(|(_, allocation)| matches!(allocation.kind, Kind::Managed))
    }

    pub fn forget_context(&mut self, context: ContextId) {
        self.allocations.retain(|_, allocation| allocation.context != Some(context));
        self.arrays.forget_context(context);
    }
}

impl Driver {
    /// Takes a block from one of a context's heaps.
    pub fn allocate(&mut self, id: ContextId, kind: Kind, bytes: u64) -> Result<CUdeviceptr> {
        let context = self.contexts.get_mut(id)?;
        let address = context.heaps.of(&kind).ok_or(INVALID_VALUE)?.allocate(bytes)?;
        let device = Some(context.device).filter(|_| !matches!(kind, Kind::Pinned { .. }));
        self.memory.has_had_managed |= matches!(kind, Kind::Managed);
        self.memory.allocations.insert(address, Allocation::new(kind, bytes, device, Some(id)));
        Ok(address)
    }

    /// Forgets an allocation, and gives it back to its heap if it came from one.
    pub fn release(&mut self, address: CUdeviceptr) {
        if let Some(allocation) = self.memory.allocations.remove(&address)
            && let Some(context) = allocation.context.and_then(|id| self.contexts.find_mut(id))
            && let Some(heap) = context.heaps.of(&allocation.kind)
        {
            heap.free(address, allocation.bytes);
        }
    }

    /// The heap behind a managed address, and the bounds of its block.
    fn managed_block(&mut self, address: CUdeviceptr) -> Option<(&mut Heap, CUdeviceptr, u64)> {
        let (start, allocation) =
            self.memory.find(address).filter(|_| self.memory.is_managed(address))?;
        Some((
            &mut self.contexts.find_mut(allocation.context?)?.heaps.managed,
            start,
            allocation.bytes,
        ))
    }

    /// Brings the whole of a managed block onto its card.
    pub fn touch_whole(&mut self, address: CUdeviceptr) {
        if let Some((heap, start, bytes)) = self.managed_block(address) {
            heap.touch(start, bytes);
        }
    }

    /// The GPU that a location names, or none for the host.
    pub fn gpu_at(&mut self, location: CUmemLocation) -> Result<Option<usize>> {
        match location.type_ {
            CU_MEM_LOCATION_TYPE_DEVICE => Ok(Some(self.device(location_id(location))?.gpu)),
            CU_MEM_LOCATION_TYPE_HOST
            | CU_MEM_LOCATION_TYPE_HOST_NUMA
            | CU_MEM_LOCATION_TYPE_HOST_NUMA_CURRENT => Ok(None),
            _ => Err(INVALID_VALUE),
        }
    }
}

/// Memory can't be made on whichever node is nearest, nor shared from the host at large.
fn check_home(location: CUmemLocation, handle_types: CUmemAllocationHandleType) -> Result {
    match location.type_ {
        CU_MEM_LOCATION_TYPE_HOST_NUMA_CURRENT => Err(INVALID_VALUE),
        CU_MEM_LOCATION_TYPE_HOST => check_flags(handle_types, 0),
        _ => Ok(()),
    }
}

fn location_id(location: CUmemLocation) -> i32 {
    // SAFETY: both variants of the union are plain numbers.
    unsafe { location.__bindgen_anon_1.id }
}

pub fn device_location(device: CUdevice) -> CUmemLocation {
    let mut location = CUmemLocation { type_: CU_MEM_LOCATION_TYPE_DEVICE, ..Default::default() };
    location.__bindgen_anon_1.id = device;
    location
}

/// The device that a valid location names, or none for the host.
fn device_at(location: CUmemLocation) -> Option<CUdevice> {
    (location.type_ == CU_MEM_LOCATION_TYPE_DEVICE).then(|| location_id(location))
}
