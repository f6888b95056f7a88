//! Executable graphs. One holds implicit memory itself, its allocation nodes take from the graph
//! [`cache`], and its kernels may need local memory for their stack [`frames`].

mod cache;
mod contents;
mod frames;

pub use cache::run;
pub use contents::NodeKernel;
pub use frames::{Change, change_node};

use super::out_param::OutParam;
use super::records::Memory;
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
        let map = || frames::with_room_for(memory, &frames, &pass);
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
        frames::with_room_for(memory, &frames, &|| {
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
