//! How much memory a graph's allocation nodes can take.

use crate::memory::{PAGE_BYTES, calls, round_up};
use gpufrac_driver::cuda::*;
use std::collections::HashSet;
use std::ptr::null_mut;

/// On one device. The driver reuses memory within a graph, so the truth is between the two.
#[derive(Clone, Copy)]
pub struct Demand {
    pub device: CUdevice,
    pub least_bytes: u64,
    pub most_bytes: u64,
}

#[derive(Default)]
struct Nodes {
    /// Device, address and size.
    allocations: Vec<(CUdevice, CUdeviceptr, u64)>,
    freed: HashSet<CUdeviceptr>,
}

impl Nodes {
    /// # Safety
    /// `graph` is alive.
    unsafe fn collect(&mut self, graph: CUgraph) {
        let mut count = 0;
        // SAFETY: the caller's promise. Each call writes locals, `nodes` has room for `count`,
        // and each node is asked only what its type can answer.
        unsafe {
            if real!(cuda::cuGraphGetNodes(graph, null_mut(), &raw mut count)).is_err()
                || count == 0
            {
                return;
            }
            let mut nodes = vec![null_mut(); count];
            _ = real!(cuda::cuGraphGetNodes(graph, nodes.as_mut_ptr(), &raw mut count));
            for node in nodes.into_iter().filter(|node| !node.is_null()) {
                let mut kind = CU_GRAPH_NODE_TYPE_EMPTY;
                _ = real!(cuda::cuGraphNodeGetType(node, &raw mut kind));
                match kind {
                    CU_GRAPH_NODE_TYPE_MEM_ALLOC => {
                        let mut it = CUDA_MEM_ALLOC_NODE_PARAMS::default();
                        _ = real!(cuda::cuGraphMemAllocNodeGetParams(node, &raw mut it));
                        let device = calls::device_at(&it.poolProps.location);
                        self.allocations
                            .extend(device.map(|device| (device, it.dptr, it.bytesize as u64)));
                    }
                    CU_GRAPH_NODE_TYPE_MEM_FREE => {
                        let mut address = 0;
                        _ = real!(cuda::cuGraphMemFreeNodeGetParams(node, &raw mut address));
                        self.freed.insert(address);
                    }
                    CU_GRAPH_NODE_TYPE_GRAPH => {
                        let mut child = null_mut();
                        if real!(cuda::cuGraphChildGraphNodeGetGraph(node, &raw mut child)).is_ok()
                        {
                            self.collect(child);
                        }
                    }
                    _ => {}
                }
            }
        }
    }
}

/// Empty for a graph with no allocation node.
///
/// # Safety
/// The program has just passed `graph` to the driver.
pub unsafe fn of(graph: CUgraph) -> Vec<Demand> {
    let mut nodes = Nodes::default();
    // SAFETY: the caller's promise.
    calls::relaxed(|| unsafe { nodes.collect(graph) });
    nodes.allocations.sort_unstable();
    let demand = |allocations: &[(CUdevice, CUdeviceptr, u64)]| {
        let sizes = || allocations.iter().map(|&(_, _, bytes)| bytes);
        let kept = allocations.iter().filter(|(_, address, _)| !nodes.freed.contains(address));
        let kept_bytes = kept.map(|&(_, _, bytes)| bytes).fold(0, u64::saturating_add);
        Demand {
            device: allocations[0].0,
            least_bytes: round_up(sizes().fold(kept_bytes, u64::max), PAGE_BYTES),
            most_bytes: sizes()
                .map(|bytes| round_up(bytes, PAGE_BYTES))
                .fold(0, u64::saturating_add),
        }
    };
    nodes.allocations.chunk_by(|a, b| a.0 == b.0).map(demand).collect()
}
