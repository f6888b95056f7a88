//! The GPUs that a process can see, and what they say about themselves.

use crate::driver::visible;
use crate::graph::memory::GraphMemory;
use crate::prelude::*;
use gpufrac_sim::Spec;
use gpufrac_sim::card::{self, Card};

pub const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
pub const MAX_GRID: [u32; 3] = [i32::MAX.unsigned_abs(), 65535, 65535];
pub const MAX_BLOCK_THREADS: u32 = 1024;
pub const MAX_BLOCKS_PER_MULTIPROCESSOR: u32 = 32;
pub const MAX_PITCH_BYTES: u32 = i32::MAX.unsigned_abs();
pub const DEFAULT_SHARED_BYTES: u32 = 48 << 10;
pub const MAX_SHARED_BYTES: u32 = 227 << 10;

pub struct Device {
    /// Its place in the machine's accounts, which for a whole GPU is its index.
    pub gpu: usize,
    /// Stays the same when the context is reset.
    pub primary: ContextId,
    pub primary_retains: u32,
    pub primary_flags: u32,
    pub graph_memory: GraphMemory,
}

impl Device {
    pub fn new(gpu: usize, primary: ContextId) -> Self {
        let graph_memory = GraphMemory::new(gpu);
        Self { gpu, primary, primary_retains: 0, primary_flags: 0, graph_memory }
    }
}

impl Driver {
    pub fn device(&mut self, ordinal: CUdevice) -> Result<&mut Device> {
        let index = usize::try_from(ordinal).ok();
        index.and_then(|index| self.devices.get_mut(index)).ok_or(INVALID_DEVICE)
    }

    pub fn ordinal(&self, gpu: usize) -> Result<CUdevice> {
        Ok(self
            .devices
            .iter()
            .position(|device| client().machine().share_memory(device.gpu, gpu))
            .ok_or(INVALID_DEVICE)?
            .try_into()?)
    }
}

/// Applies `CUDA_VISIBLE_DEVICES`, whose list ends at its first entry that names none of `cards`.
/// A process that could see a MIG device sees the first one, and nothing else.
pub fn visible_cards(spec: &Spec, cards: &[Card], setting: Option<&str>) -> Result<Vec<Card>> {
    let named = |entry: &str| {
        let mut by_uuid = cards.iter().filter(|card| card.uuid(spec).starts_with(entry));
        let on_gpu = |gpu: usize| Card::whole(gpu).uuid(spec) == entry || entry.parse() == Ok(gpu);
        (cards.iter().find(|card| on_gpu(card.gpu)))
            .or_else(|| by_uuid.next().filter(|_| entry.len() > 4 && by_uuid.next().is_none()))
            .copied()
    };
    let listed = |setting: &str| setting.split(',').map(str::trim).map_while(named).collect();
    let cards: Vec<Card> = setting.map_or_else(|| cards.to_vec(), listed);
    require((1..cards.len()).all(|nth| !cards[..nth].contains(&cards[nth])), INVALID_DEVICE)?;
    require(!cards.is_empty(), NO_DEVICE)?;
    Ok(cards.iter().find(|card| card.part.is_some()).map_or(cards.clone(), |card| vec![*card]))
}

/// The devices that one process sees are all alike.
pub fn multiprocessors() -> u32 {
    visible()[0].multiprocessors(spec())
}

pub fn memory_bytes() -> u64 {
    visible()[0].memory_bytes(spec())
}

fn card(device: CUdevice) -> Result<Card> {
    gpu(device)?;
    Ok(visible()[usize::try_from(device)?])
}

/// Fails if MIG has been rearranged under the process since `cuInit`.
pub fn check_present(device: CUdevice) -> Result {
    let card = visible()[usize::try_from(device)?];
    let is_present = client().machine().cards_on(card.gpu).any(|present| present == card);
    require(is_present, Error(CUDA_ERROR_DEVICE_UNAVAILABLE))
}

fn gpu(device: CUdevice) -> Result<usize> {
    Ok(lock()?.device(device)?.gpu)
}

fn attribute(attribute: CUdevice_attribute, gpu: usize) -> Result<i32> {
    let value = match attribute {
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR => {
            return Ok(spec().model.compute_capability.0);
        }
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR => {
            return Ok(spec().model.compute_capability.1);
        }
        CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK => MAX_BLOCK_THREADS,
        CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X => MAX_BLOCK[0],
        CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y => MAX_BLOCK[1],
        CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z => MAX_BLOCK[2],
        CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X => MAX_GRID[0],
        CU_DEVICE_ATTRIBUTE_MAX_PITCH => MAX_PITCH_BYTES,
        CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y => MAX_GRID[1],
        CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z => MAX_GRID[2],
        CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK => DEFAULT_SHARED_BYTES,
        CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN => MAX_SHARED_BYTES,
        CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR => MAX_SHARED_BYTES + 1024,
        CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY
        | CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK
        | CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR => 65536,
        CU_DEVICE_ATTRIBUTE_WARP_SIZE | CU_DEVICE_ATTRIBUTE_TEXTURE_PITCH_ALIGNMENT => 32,
        CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT | CU_DEVICE_ATTRIBUTE_SURFACE_ALIGNMENT => 512,
        CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT => multiprocessors(),
        CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR => card::THREADS_PER_MULTIPROCESSOR,
        CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR => MAX_BLOCKS_PER_MULTIPROCESSOR,
        CU_DEVICE_ATTRIBUTE_CLOCK_RATE => 1_980_000,
        CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE => 2_619_000,
        CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH => 5120,
        CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE => 50 << 20,
        CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT => 3,
        CU_DEVICE_ATTRIBUTE_PCI_BUS_ID => card::pci_bus(gpu).into(),
        CU_DEVICE_ATTRIBUTE_MEMPOOL_SUPPORTED_HANDLE_TYPES => {
            CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        }
        CU_DEVICE_ATTRIBUTE_GPU_OVERLAP
        | CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY
        | CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS
        | CU_DEVICE_ATTRIBUTE_ECC_ENABLED
        | CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING
        | CU_DEVICE_ATTRIBUTE_STREAM_PRIORITIES_SUPPORTED
        | CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY
        | CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS
        | CU_DEVICE_ATTRIBUTE_COMPUTE_PREEMPTION_SUPPORTED
        | CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
        | CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH
        | CU_DEVICE_ATTRIBUTE_COOPERATIVE_MULTI_DEVICE_LAUNCH
        | CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED
        | CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
        | CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED
        | CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED
        | CU_DEVICE_ATTRIBUTE_HOST_MEMORY_POOLS_SUPPORTED
        | CU_DEVICE_ATTRIBUTE_HOST_NUMA_MEMORY_POOLS_SUPPORTED
        | CU_DEVICE_ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
        | CU_DEVICE_ATTRIBUTE_DEFERRED_MAPPING_CUDA_ARRAY_SUPPORTED
        | CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS
        | CU_DEVICE_ATTRIBUTE_CAN_USE_STREAM_WAIT_VALUE_NOR => 1,
        _ if (1..CU_DEVICE_ATTRIBUTE_MAX).contains(&attribute) => 0,
        _ => return Err(INVALID_VALUE),
    };
    Ok(value.try_into()?)
}

fn get_compute_capability(major: Ptr<i32>, minor: Ptr<i32>) -> Result {
    major.write(spec().model.compute_capability.0)?;
    Ok(minor.write(spec().model.compute_capability.1)?)
}

fn pci_address(device: CUdevice) -> Result<String> {
    Ok(format!("0000:{:02X}:00.0", card::pci_bus(card(device)?.gpu)))
}

fn at_pci_address(address: Ptr<c_char>) -> Result<CUdevice> {
    let gpu = card::at_pci_address(spec(), &address.text()?);
    Ok(visible().iter().position(|card| Some(card.gpu) == gpu).ok_or(INVALID_DEVICE)?.try_into()?)
}

/// For the first versions of functions, whose sizes have 32 bits.
pub fn saturate(bytes: u64) -> u32 {
    bytes.try_into().unwrap_or(u32::MAX)
}

exports! {
    cuDeviceGetCount(out) => out.write(lock()?.devices.len().try_into()?);
    cuDeviceGet(out, ordinal) => out.write(gpu(ordinal).map(|_| ordinal)?);
    cuDeviceGetName(out, length, device) =>
        out.write_text(&card(device)?.name(spec()), length.try_into()?);
    cuDeviceGetUuid(out, device) => out.cast().write(Card::whole(card(device)?.gpu).uuid_bytes());
    cuDeviceGetUuid_v2(out, device) => out.cast().write(card(device)?.uuid_bytes());
    cuDeviceGetAttribute(out, which, device) => out.write(attribute(which, card(device)?.gpu)?);
    cuDeviceComputeCapability(major, minor, device) =>
        gpu(device).and_then(|_| get_compute_capability(major, minor));
    cuDeviceTotalMem(out, device) => out.write(gpu(device).map(|_| saturate(memory_bytes()))?);
    cuDeviceTotalMem_v2(out, device) =>
        out.write(gpu(device).map(|_| memory_bytes())?.try_into()?);
    cuDeviceGetPCIBusId(out, length, device) =>
        out.write_text(&pci_address(device)?, length.try_into()?);
    cuDeviceGetByPCIBusId(out, address) => out.write(at_pci_address(address)?);
    cuDeviceCanAccessPeer(out, device, peer) => out.write((gpu(device)? != gpu(peer)?).into());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn visible_devices_reorder_and_stop_at_a_bad_entry() {
        let spec = Spec { gpus: 3, ..Spec::default() };
        let cards = [0, 1, 2].map(Card::whole);
        let visible = |setting: &str| {
            let cards = visible_cards(&spec, &cards, Some(setting));
            cards.map(|cards| cards.iter().map(|card| card.gpu).collect::<Vec<_>>())
        };
        assert_eq!(visible_cards(&spec, &cards, None), Ok(cards.to_vec()));
        assert_eq!(visible("2, 0"), Ok(vec![2, 0]));
        assert_eq!(visible("1,-1,0"), Ok(vec![1]));
        assert_eq!(visible(&cards[2].uuid(&spec)[..10]), Ok(vec![2]));
        assert_eq!(visible("GPU-5"), Err(NO_DEVICE));
        assert_eq!(visible(""), Err(NO_DEVICE));
        assert_eq!(visible("1,1"), Err(INVALID_DEVICE));
    }
}
