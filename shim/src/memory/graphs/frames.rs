//! The stack frames of an executable graph's kernels, which change as the program updates it.
//!
//! The header doesn't say which call grows local memory for a graph, so each that may is checked:
//! instantiation, an update, an upload and the first launch.

use super::contents::{Contents, NodeKernel};
use crate::memory::local;
use crate::memory::records::{Memory, NodeFrame};
use crate::{Pass, Status};
use gpufrac_driver::cuda::*;

/// Runs `pass`, which gives a graph these nodes, unless their local memory would pass the quota.
pub fn with_room_for(memory: &Memory, nodes: &[NodeFrame], pass: Pass) -> Status {
    local::with_room_for(memory, &Vec::from_iter(nodes.iter().map(|it| it.frame)), pass)
}

/// What a node is to become.
pub enum Change {
    Kernel(NodeKernel),
    Child(CUgraph),
}

impl Change {
    /// # Safety
    /// The type in `parameters` says which member of its union is in use.
    pub unsafe fn of(parameters: &CUgraphNodeParams) -> Option<Self> {
        let fields = &parameters.__bindgen_anon_1;
        // SAFETY: the caller's promise.
        unsafe {
            match parameters.type_ {
                CU_GRAPH_NODE_TYPE_KERNEL => {
                    let it = &fields.kernel;
                    Some(Self::Kernel(NodeKernel::new(it.func, it.kern, it.ctx)))
                }
                CU_GRAPH_NODE_TYPE_GRAPH => Some(Self::Child(fields.graph.graph)),
                _ => None,
            }
        }
    }
}

/// # Safety
/// The program has just passed `change`'s handles to the driver.
pub unsafe fn change_node(
    memory: &Memory,
    pass: Pass,
    exec: CUgraphExec,
    node: CUgraphNode,
    change: Option<Change>,
) -> Status {
    let (node, mut nodes) = (Some(node as u64), Vec::new());
    match change {
        Some(Change::Kernel(kernel)) => {
            nodes.extend(kernel.frame(memory)?.map(|frame| NodeFrame { node, frame }));
        }
        Some(Change::Child(graph)) => {
            // SAFETY: the caller's promise.
            nodes = unsafe { Contents::of(memory, graph) }?.copied().frames
        }
        None => return pass(),
    }
    // A frame whose node is unknown may be the one replaced, and must not get a launch refused.
    let is_other = |old: &NodeFrame| old.node.is_some() && old.node != node;
    with_room_for(memory, &nodes, &|| {
        pass().map(|()| memory.graphs.set_frames(exec as u64, nodes.iter().copied(), is_other))
    })
}
