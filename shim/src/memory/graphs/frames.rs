//! The stack frames of an executable graph's kernels, which change as the program updates it.
//!
//! The header doesn't say which call grows local memory for a graph, so each that may is checked:
//! instantiation, an update, an upload and the first launch.

use super::contents::{Contents, Kernel, NodeFrame};
use crate::Status;
use crate::loader::hook::Call;
use crate::memory::local::{self, Frame};
use crate::memory::{Pass, lock};
use crate::session::Session;
use gpufrac_driver::cuda::*;

pub fn frames_of(session: &Session, exec: CUgraphExec) -> Vec<Frame> {
    let state = lock(&session.memory.graphs.state);
    state.frames.get(&(exec as u64)).into_iter().flatten().map(|it| it.frame).collect()
}

/// Runs `pass`, which gives a graph these nodes, unless their local memory would pass the quota.
pub fn with_room_for(session: &'static Session, nodes: &[NodeFrame], pass: Pass) -> Status {
    local::with_room_for(session, &Vec::from_iter(nodes.iter().map(|it| it.frame)), pass)
}

/// Gives `exec` these frames, beside those of its old ones that `keep` accepts.
pub fn set(
    session: &Session,
    exec: u64,
    nodes: impl IntoIterator<Item = NodeFrame>,
    keep: impl Fn(&NodeFrame) -> bool,
) {
    let frames = &mut lock(&session.memory.graphs.state).frames;
    let kept = frames.remove(&exec).into_iter().flatten().filter(keep);
    let all: Vec<_> = kept.chain(nodes).collect();
    frames.extend((!all.is_empty()).then_some((exec, all)));
}

pub fn forget_context(session: &Session, context: CUcontext) {
    for nodes in lock(&session.memory.graphs.state).frames.values_mut() {
        nodes.retain(|it| it.frame.context != context as u64);
    }
}

/// What a node is to become.
pub enum Change {
    Kernel(Kernel),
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
                    Some(Self::Kernel(Kernel::new(it.func, it.kern, it.ctx)))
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
    session: &'static Session,
    call: &Call,
    exec: CUgraphExec,
    node: CUgraphNode,
    change: Option<Change>,
) -> Status {
    let (node, mut nodes) = (Some(node as u64), Vec::new());
    match change {
        Some(Change::Kernel(kernel)) => {
            nodes.extend(kernel.frame(session)?.map(|frame| NodeFrame { node, frame }));
        }
        Some(Change::Child(graph)) => {
            // SAFETY: the caller's promise.
            nodes = unsafe { Contents::of(session, graph) }?.copied().frames
        }
        None => return call.pass(),
    }
    // A frame whose node is unknown may be the one replaced, and must not get a launch refused.
    let is_other = |old: &NodeFrame| old.node.is_some() && old.node != node;
    with_room_for(session, &nodes, &|| {
        call.pass().map(|()| set(session, exec as u64, nodes.iter().copied(), is_other))
    })
}
