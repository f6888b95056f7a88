//! Executable graphs. One holds implicit memory itself, its allocation nodes take from the graph
//! [`cache`], and its kernels may need local memory for their stack frames.
//!
//! The header doesn't say which call grows local memory for a graph, so each that may is checked:
//! instantiation, an update, an upload and the first launch.

mod cache;
mod contents;

pub use cache::run;
pub use contents::NodeKernel;

use super::out_param::OutParam;
use super::records::{Memory, NodeFrame};
use super::{calls, implicit, local, modules};
use crate::{Pass, Status, lock};
use cache::CacheClaims;
use contents::Contents;
use gpufrac_driver::cuda::*;
use std::cell::Cell;
use std::sync::Arc;

/// `upload` is the stream in which the driver is to upload the graph, if it is to.
///
/// # Safety
/// The program has just passed `graph` and `upload` to the driver.
pub unsafe fn instantiate(
    memory: &Memory,
    out: &OutParam,
    graph: CUgraph,
    upload: Option<CUstream>,
) -> Status {
    // SAFETY: the caller's promise.
    let Contents { demands, frames } = unsafe { Contents::of(memory, graph) }?;
    let discard = |exec: u64| {
        memory.graphs.set_demands(exec, None);
        memory.graphs.set_frames(exec, [], |_| false);
        // SAFETY: the graph is ours, since the program is told that it got none.
        calls::relaxed(|| unsafe { real!(cuda::cuGraphExecDestroy(exec as CUgraphExec)) })
    };
    let make = || {
        let exec = Cell::new(0);
        let claims = CacheClaims::new(memory, if upload.is_some() { &demands } else { &[] })?;
        let pass = || {
            exec.set(out.create()?);
            memory.graphs.set_frames(exec.get(), frames.iter().copied(), |_| false);
            Ok(())
        };
        let map = || with_room_for(memory, &frames, &pass);
        claims.check_after(memory, &map, &|| {
            _ = discard(exec.get());
            // SAFETY: the caller's promise, and the driver has just uploaded in that stream.
            upload.inspect(|&stream| unsafe { calls::let_drain(stream) });
        })?;
        memory.graphs.set_demands(exec.get(), Some(Arc::clone(&demands)));
        Ok(exec.get())
    };
    // An executable graph holds device memory of its own, as a module does.
    modules::load(memory, memory.current_gpu()?, &make, &discard)
}

/// `describe_error` tells the program of an error that the driver never saw.
///
/// # Safety
/// The program has just passed `graph` to the driver.
pub unsafe fn update(
    memory: &Memory,
    pass: Pass,
    exec: CUgraphExec,
    graph: CUgraph,
    describe_error: impl FnOnce(),
) -> Status {
    let is_passed = Cell::new(false);
    // SAFETY: the caller's promise.
    let status = unsafe { Contents::of(memory, graph) }.and_then(|contents| {
        let Contents { demands, frames } = contents.copied();
        with_room_for(memory, &frames, &|| {
            is_passed.set(true);
            pass()?;
            // An update keeps a graph's shape, so one that has no allocation node had none.
            if !demands.is_empty() {
                memory.graphs.set_demands(exec as u64, Some(Arc::clone(&demands)));
            }
            memory.graphs.set_frames(exec as u64, frames.iter().copied(), |_| false);
            Ok(())
        })
    });
    if !is_passed.get() {
        describe_error();
    }
    status
}

/// Runs `pass`, which gives a graph these nodes, unless their local memory would pass the quota.
fn with_room_for(memory: &Memory, nodes: &[NodeFrame], pass: Pass) -> Status {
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

pub fn upload(memory: &Memory, pass: Pass, exec: CUgraphExec, stream: CUstream) -> Status {
    let pass = || run(memory, pass, exec, stream);
    local::with_room_for(memory, &memory.graphs.frames_of(exec), &pass)
}

pub fn destroy(memory: &Memory, pass: Pass, exec: CUgraphExec) -> Status {
    let (graphs, exec) = (&memory.graphs, exec as u64);
    let demands = graphs.set_demands(exec, None);
    let frames = lock(&graphs.state).frames.remove(&exec);
    implicit::drop_estimates(memory, exec, pass).inspect_err(|_| {
        graphs.set_demands(exec, demands);
        graphs.set_frames(exec, frames.into_iter().flatten(), |_| false);
    })?;
    memory.gpus.iter().for_each(|gpu| gpu.implicit.mark_shrunk());
    Ok(())
}
