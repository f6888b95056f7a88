//! The memory that a graph's nodes can take: its allocations, and its kernels' stack frames.

use crate::Status;
use crate::driver::{current_context, or_if_absent, unless_rejected};
use crate::memory::map::Set;
use crate::memory::records::{Demand, Frame, Memory, NodeFrame};
use crate::memory::sizes::{PAGE_BYTES, round_up};
use crate::memory::{calls, local};
use gpufrac_driver::cuda::*;
use std::ptr::null_mut;
use std::sync::Arc;

/// What a kernel node runs, and where. A null context is the current one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeKernel(CUfunction, CUcontext);

impl NodeKernel {
    pub fn of_function(function: CUfunction) -> Self {
        Self(function, null_mut())
    }

    /// From the program's parameters for a node. With a `function` the driver ignores the other
    /// two, so they may hold anything.
    pub fn new(function: CUfunction, kernel: CUkernel, context: CUcontext) -> Self {
        if function.is_null() { Self(kernel.cast(), context) } else { Self::of_function(function) }
    }

    pub fn frame(self, memory: &Memory) -> Status<Option<Frame>> {
        let context = if self.1.is_null() { current_context() } else { self.1 };
        local::frame_of(memory, context, self.0)
    }
}

#[derive(Default)]
struct Nodes {
    /// Device, address and size.
    allocations: Vec<(CUdevice, CUdeviceptr, u64)>,
    freed: Set,
    /// Each with its node, unless it is in a child graph.
    kernels: Vec<(NodeKernel, Option<u64>)>,
}

impl Nodes {
    /// # Safety
    /// `graph` is alive.
    unsafe fn collect(&mut self, graph: CUgraph) -> Status {
        let mut count = 0;
        // SAFETY: the caller's promise. It writes one count.
        unsafe { retry!(cuGraphGetNodes(graph, null_mut(), &raw mut count)) }?;
        let mut nodes = vec![null_mut(); count];
        if count > 0 {
            // SAFETY: likewise, and `nodes` has room for `count`.
            unsafe { retry!(cuGraphGetNodes(graph, nodes.as_mut_ptr(), &raw mut count)) }?;
        }
        nodes.truncate(count);
        // SAFETY: a graph's nodes live as long as it does.
        nodes.into_iter().try_for_each(|node| unless_rejected(unsafe { self.add(node) }).map(drop))
    }

    /// # Safety
    /// `node` is alive.
    unsafe fn add(&mut self, node: CUgraphNode) -> Status {
        let mut kind = CU_GRAPH_NODE_TYPE_EMPTY;
        // SAFETY: the caller's promise. Each call writes a local, and asks only what a node of that
        // type can answer.
        unsafe {
            retry!(cuGraphNodeGetType(node, &raw mut kind))?;
            match kind {
                CU_GRAPH_NODE_TYPE_KERNEL => {
                    let mut it = CUDA_KERNEL_NODE_PARAMS::default();
                    or_if_absent(retry!(cuGraphKernelNodeGetParams_v2(node, &raw mut it)), || {
                        // The first version has the same fields, but for the last two.
                        retry!(cuGraphKernelNodeGetParams(node, (&raw mut it).cast()))
                    })?;
                    let function = if it.func.is_null() { it.kern.cast() } else { it.func };
                    self.kernels.push((NodeKernel(function, it.ctx), Some(node as u64)));
                }
                CU_GRAPH_NODE_TYPE_MEM_ALLOC => {
                    let mut it = CUDA_MEM_ALLOC_NODE_PARAMS::default();
                    retry!(cuGraphMemAllocNodeGetParams(node, &raw mut it))?;
                    let device = calls::device_at(&it.poolProps.location);
                    self.allocations
                        .extend(device.map(|device| (device, it.dptr, it.bytesize as u64)));
                }
                CU_GRAPH_NODE_TYPE_MEM_FREE => {
                    let mut address = 0;
                    retry!(cuGraphMemFreeNodeGetParams(node, &raw mut address))?;
                    self.freed.insert(address);
                }
                CU_GRAPH_NODE_TYPE_GRAPH => {
                    let mut child = null_mut();
                    retry!(cuGraphChildGraphNodeGetGraph(node, &raw mut child))?;
                    let outer = self.kernels.len();
                    self.collect(child)?;
                    self.kernels[outer..].iter_mut().for_each(|(_, node)| *node = None);
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn demand_on(&self, device: CUdevice) -> Demand {
        let (mut largest_bytes, mut kept_bytes, mut max_bytes) = (0, 0_u64, 0_u64);
        for &(_, address, bytes) in self.allocations.iter().filter(|it| it.0 == device) {
            largest_bytes = bytes.max(largest_bytes);
            max_bytes = max_bytes.saturating_add(round_up(bytes, PAGE_BYTES));
            if !self.freed.contains(&address) {
                kept_bytes = kept_bytes.saturating_add(bytes);
            }
        }
        let min_bytes = round_up(largest_bytes.max(kept_bytes), PAGE_BYTES);
        Demand { device, min_bytes, max_bytes }
    }
}

pub struct Contents {
    pub demands: Arc<[Demand]>,
    pub frames: Vec<NodeFrame>,
}

impl Contents {
    /// Empty for a graph that the driver rejects.
    ///
    /// # Safety
    /// The program has just passed `graph` to the driver.
    pub unsafe fn of(memory: &Memory, graph: CUgraph) -> Status<Self> {
        let mut nodes = Nodes::default();
        // SAFETY: the caller's promise.
        unless_rejected(calls::relaxed(|| unsafe { nodes.collect(graph) }))?;
        let mut demands: Vec<Demand> = Vec::new();
        for &(device, ..) in &nodes.allocations {
            if demands.iter().all(|known| known.device != device) {
                demands.push(nodes.demand_on(device));
            }
        }
        // Most graphs run a few kernels many times.
        nodes.kernels.sort_unstable();
        let mut frames = Vec::new();
        for alike in nodes.kernels.chunk_by(|one, next| one.0 == next.0) {
            if let Some(frame) = alike[0].0.frame(memory)? {
                frames.extend(alike.iter().map(|&(_, node)| NodeFrame { node, frame }));
            }
        }
        Ok(Self { demands: demands.into(), frames })
    }

    /// As they are once copied into the nodes of another graph.
    pub fn copied(mut self) -> Self {
        self.frames.iter_mut().for_each(|it| it.node = None);
        self
    }
}
