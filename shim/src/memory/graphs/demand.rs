//! How much memory a graph's allocation nodes can take.

use crate::Status;
use crate::driver::answered;
use crate::memory::map::Set;
use crate::memory::{PAGE_BYTES, calls, round_up};
use gpufrac_driver::cuda::*;
use std::ptr::null_mut;
use std::sync::Arc;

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
    freed: Set,
}

impl Nodes {
    /// # Safety
    /// `graph` is alive.
    unsafe fn collect(&mut self, graph: CUgraph) -> Status {
        let mut count = 0;
        // SAFETY: the caller's promise. It writes one count.
        unsafe { ask!(cuGraphGetNodes(graph, null_mut(), &raw mut count)) }?;
        let mut nodes = vec![null_mut(); count];
        if count > 0 {
            // SAFETY: likewise, and `nodes` has room for `count`.
            unsafe { ask!(cuGraphGetNodes(graph, nodes.as_mut_ptr(), &raw mut count)) }?;
        }
        nodes.truncate(count);
        // SAFETY: a graph's nodes live as long as it does.
        nodes.into_iter().try_for_each(|node| answered(unsafe { self.add(node) }).map(drop))
    }

    /// # Safety
    /// `node` is alive.
    unsafe fn add(&mut self, node: CUgraphNode) -> Status {
        let mut kind = CU_GRAPH_NODE_TYPE_EMPTY;
        // SAFETY: the caller's promise. Each call writes a local, and asks only what a node of that
        // type can answer.
        unsafe {
            ask!(cuGraphNodeGetType(node, &raw mut kind))?;
            match kind {
                CU_GRAPH_NODE_TYPE_MEM_ALLOC => {
                    let mut it = CUDA_MEM_ALLOC_NODE_PARAMS::default();
                    ask!(cuGraphMemAllocNodeGetParams(node, &raw mut it))?;
                    let device = calls::device_at(&it.poolProps.location);
                    self.allocations
                        .extend(device.map(|device| (device, it.dptr, it.bytesize as u64)));
                }
                CU_GRAPH_NODE_TYPE_MEM_FREE => {
                    let mut address = 0;
                    ask!(cuGraphMemFreeNodeGetParams(node, &raw mut address))?;
                    self.freed.insert(address);
                }
                CU_GRAPH_NODE_TYPE_GRAPH => {
                    let mut child = null_mut();
                    ask!(cuGraphChildGraphNodeGetGraph(node, &raw mut child))?;
                    self.collect(child)?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn demand_on(&self, device: CUdevice) -> Demand {
        let (mut largest_bytes, mut kept_bytes, mut most_bytes) = (0, 0_u64, 0_u64);
        for &(_, address, bytes) in self.allocations.iter().filter(|it| it.0 == device) {
            largest_bytes = bytes.max(largest_bytes);
            most_bytes = most_bytes.saturating_add(round_up(bytes, PAGE_BYTES));
            if !self.freed.contains(&address) {
                kept_bytes = kept_bytes.saturating_add(bytes);
            }
        }
        let least_bytes = round_up(largest_bytes.max(kept_bytes), PAGE_BYTES);
        Demand { device, least_bytes, most_bytes }
    }
}

/// Empty for a graph with no allocation node, and for one that the driver rejects.
///
/// # Safety
/// The program has just passed `graph` to the driver.
pub unsafe fn of(graph: CUgraph) -> Status<Arc<[Demand]>> {
    let mut nodes = Nodes::default();
    // SAFETY: the caller's promise.
    answered(calls::relaxed(|| unsafe { nodes.collect(graph) }))?;
    let mut demands: Vec<Demand> = Vec::new();
    for &(device, ..) in &nodes.allocations {
        if demands.iter().all(|known| known.device != device) {
            demands.push(nodes.demand_on(device));
        }
    }
    Ok(demands.into())
}
