//! Memory that graphs allocate.
//!
//! A node gets its address when it is made, and memory only when its graph is uploaded or launched.
//! That comes from a cache for each device, which all graphs share and only a trim shrinks.

use super::plan::Plan;
use crate::memory::{Allocation, Charge, Kind, PAGE_BYTES, POOL_CHUNK_BYTES, Region};
use crate::prelude::*;
use crate::work::Work;

pub struct GraphBlock {
    pub device: CUdevice,
    pub bytes: u64,
    region: Region,
}

impl GraphBlock {
    pub fn new(device: CUdevice, bytes: u64) -> Result<Arc<Self>> {
        require(bytes > 0, INVALID_VALUE)?;
        Ok(Arc::new(Self { device, bytes, region: Region::new(bytes)? }))
    }

    pub fn address(&self) -> CUdeviceptr {
        self.region.address()
    }

    fn footprint(&self) -> u64 {
        self.bytes.next_multiple_of(if self.bytes < PAGE_BYTES { 512 } else { PAGE_BYTES })
    }
}

pub struct GraphMemory {
    cache: Charge,
    /// Held by allocations that outlive their launch.
    live_bytes: u64,
    running: Vec<Running>,
    used_high_bytes: u64,
    reserved_high_bytes: u64,
}

/// What launches in one stream use only while they run. They take turns with it.
struct Running {
    stream: StreamId,
    end: Fence,
    bytes: u64,
}

/// What one launch takes on one device: at its peak, and for good.
#[derive(Clone, Copy, Default)]
pub struct Need {
    peak_bytes: u64,
    kept_bytes: u64,
}

impl GraphMemory {
    pub fn new(gpu: usize) -> Self {
        let cache = Charge::listed(Some(gpu));
        Self {
            cache,
            live_bytes: 0,
            running: Vec::new(),
            used_high_bytes: 0,
            reserved_high_bytes: 0,
        }
    }

    /// What a launch in this stream can't reuse, or with none what can't be trimmed.
    fn busy_bytes(&mut self, stream: Option<StreamId>) -> u64 {
        self.running.retain(|running| !client().is_reached(running.end));
        let others = self.running.iter().filter(|running| Some(running.stream) != stream);
        self.live_bytes + others.map(|running| running.bytes).sum::<u64>()
    }

    fn used_bytes(&mut self) -> u64 {
        self.busy_bytes(None).next_multiple_of(POOL_CHUNK_BYTES).min(self.cache.bytes())
    }

    fn trim(&mut self) -> Result {
        let bytes = self.used_bytes();
        self.cache.resize(bytes)
    }
}

fn needs(plan: &Plan) -> BTreeMap<CUdevice, Need> {
    let (mut needs, mut live) = (BTreeMap::<CUdevice, Need>::new(), BTreeMap::new());
    for step in &plan.memory_steps {
        if let Work::Allocate(block) = step {
            let need = needs.entry(block.device).or_default();
            need.kept_bytes += block.footprint();
            need.peak_bytes = need.peak_bytes.max(need.kept_bytes);
            live.insert(block.address(), block);
        } else if let Work::Free(address) = step
            && let Some(block) = live.remove(address)
        {
            needs.entry(block.device).or_default().kept_bytes -= block.footprint();
        }
    }
    needs
}

impl Driver {
    /// Deals with what a graph's last launch allocated and nobody has freed.
    pub(super) fn free_earlier_blocks(&mut self, plan: &Plan, auto_free: bool) -> Result {
        for step in &plan.memory_steps {
            if let Work::Allocate(block) = step
                && self.memory.allocations.contains_key(&block.address())
            {
                require(auto_free, INVALID_VALUE)?;
                self.free_graph_block(block.address())?;
            }
        }
        Ok(())
    }

    pub(super) fn reserve_graph_memory(
        &mut self,
        plan: &Plan,
        stream: StreamId,
    ) -> Result<BTreeMap<CUdevice, Need>> {
        let needs = needs(plan);
        for (&device, need) in &needs {
            let memory = &mut self.device(device)?.graph_memory;
            let bytes = (memory.busy_bytes(Some(stream)) + need.peak_bytes)
                .next_multiple_of(POOL_CHUNK_BYTES);
            memory.cache.resize(bytes.max(memory.cache.bytes()))?;
            memory.used_high_bytes = memory.used_high_bytes.max(bytes);
            memory.reserved_high_bytes = memory.reserved_high_bytes.max(memory.cache.bytes());
        }
        Ok(needs)
    }

    pub(super) fn hold_graph_memory(
        &mut self,
        needs: &BTreeMap<CUdevice, Need>,
        stream: StreamId,
        end: Fence,
    ) -> Result {
        for (&device, need) in needs {
            let running = &mut self.device(device)?.graph_memory.running;
            let earlier = running.extract_if(.., |running| running.stream == stream);
            let bytes = earlier
                .map(|running| running.bytes)
                .fold(need.peak_bytes - need.kept_bytes, u64::max);
            running.push(Running { stream, end, bytes });
        }
        Ok(())
    }

    pub fn place_graph_block(&mut self, block: &Arc<GraphBlock>) -> Result {
        self.device(block.device)?.graph_memory.live_bytes += block.footprint();
        let allocation =
            Allocation::new(Kind::Graph(block.clone()), block.bytes, Some(block.device), None);
        self.memory.allocations.insert(block.address(), allocation);
        Ok(())
    }

    pub fn free_graph_block(&mut self, address: CUdeviceptr) -> Result {
        let Some(Allocation { kind: Kind::Graph(block), .. }) =
            self.memory.allocations.get(&address)
        else {
            return Err(INVALID_VALUE);
        };
        let block = block.clone();
        self.memory.allocations.remove(&address);
        self.device(block.device)?.graph_memory.live_bytes -= block.footprint();
        Ok(())
    }

    /// A graph can free only what a graph allocates, and only once. If the allocating graph frees
    /// it, no other may.
    pub(super) fn check_free_node(&self, graph: GraphId, address: CUdeviceptr) -> Result {
        let (mut owner, mut freers) = (None, Vec::new());
        for (_, node) in self.graphs.nodes.iter() {
            match &node.work {
                Work::Allocate(block) if block.address() == address => owner = Some(node.graph),
                Work::Free(freed) if *freed == address => freers.push(node.graph),
                _ => {}
            }
        }
        let live = self.memory.allocations.get(&address);
        let is_known = owner.is_some() || live.is_some_and(|it| matches!(it.kind, Kind::Graph(_)));
        let clashes = |&freer| freer == graph || owner == Some(freer) || owner == Some(graph);
        require(is_known && !freers.iter().any(clashes), INVALID_VALUE)
    }

    /// Whether an address belongs to an allocation node, which a graph may be yet to run.
    pub fn graph_block_bytes(&self, address: CUdeviceptr) -> Option<u64> {
        self.graphs.nodes.iter().find_map(|(_, node)| match &node.work {
            Work::Allocate(block) => {
                let offset = address.checked_sub(block.address())?;
                block.bytes.checked_sub(offset).filter(|&left| left > 0)
            }
            _ => None,
        })
    }
}

fn attribute(device: CUdevice, attribute: CUgraphMem_attribute) -> Result<u64> {
    let mut driver = lock()?;
    let memory = &mut driver.device(device)?.graph_memory;
    match attribute {
        CU_GRAPH_MEM_ATTR_USED_MEM_CURRENT => Ok(memory.used_bytes()),
        CU_GRAPH_MEM_ATTR_USED_MEM_HIGH => Ok(memory.used_high_bytes),
        CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT => Ok(memory.cache.bytes()),
        CU_GRAPH_MEM_ATTR_RESERVED_MEM_HIGH => Ok(memory.reserved_high_bytes),
        _ => Err(INVALID_VALUE),
    }
}

fn reset_high_mark(device: CUdevice, attribute: CUgraphMem_attribute, value: u64) -> Result {
    let mut driver = lock()?;
    let memory = &mut driver.device(device)?.graph_memory;
    match (attribute, value) {
        (CU_GRAPH_MEM_ATTR_USED_MEM_HIGH, 0) => memory.used_high_bytes = memory.used_bytes(),
        (CU_GRAPH_MEM_ATTR_RESERVED_MEM_HIGH, 0) => {
            memory.reserved_high_bytes = memory.cache.bytes()
        }
        _ => return Err(INVALID_VALUE),
    }
    Ok(())
}

exports! {
    cuDeviceGraphMemTrim(device) => lock()?.device(device)?.graph_memory.trim();
    cuDeviceGetGraphMemAttribute(device, which, out) => out.cast().write(attribute(device, which)?);
    cuDeviceSetGraphMemAttribute(device, which, value) =>
        reset_high_mark(device, which, value.cast().read()?);
}
