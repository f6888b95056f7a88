//! Graph memory: a cache on each device, which grows when a graph is uploaded or launched.
//!
//! A launch can't be taken back. So unless the quota has room for the most that a graph can need,
//! it is uploaded first, which maps its memory and runs nothing, and the cache is measured.

mod contents;
mod frames;

pub use frames::{forget_context, frames_of};

use super::ledger::{Charge, Listing};
use super::making::{Making, making};
use super::map::{Map, scatter};
use super::{
    Pass, admission, calls, card, contexts, hidden, limited, local, lock, modules, round_up,
};
use crate::Status;
use crate::driver::answered;
use crate::gpu::Gpu;
use crate::loader::hook::Call;
use crate::session::Session;
use contents::{Contents, Demand, Kernel, NodeFrame};
use frames::{Change, change_node};
use gpufrac_driver::cuda::*;
use std::cell::Cell;
use std::ffi::{c_char, c_ulonglong};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

/// Allowed for on top of a graph's nodes, since the cache may grow in steps as large as a pool's.
const STEP_BYTES: u64 = 32 << 20;

hooks! {
    cuda::[cuGraphInstantiate, cuGraphInstantiate_v2](
        found: *mut CUgraphExec, graph: CUgraph, bad_node: *mut CUgraphNode, log: *mut c_char,
        log_bytes: usize,
    ) => |call| making(call, found, |session, it| instantiate(session, it, graph, None));
    cuda::[cuGraphInstantiateWithFlags](found: *mut CUgraphExec, graph: CUgraph, flags: c_ulonglong)
        => |call| making(call, found, |session, it| instantiate(session, it, graph, None));
    cuda::[cuGraphInstantiateWithParams, cuGraphInstantiateWithParams_ptsz](
        found: *mut CUgraphExec, graph: CUgraph, parameters: *mut CUDA_GRAPH_INSTANTIATE_PARAMS,
    ) => |call| making(call, found, |session, it| instantiate_with(session, it, graph, parameters));
    cuda::[cuGraphExecUpdate](
        exec: CUgraphExec, graph: CUgraph, bad_node: *mut CUgraphNode, result: *mut CUgraphExecUpdateResult,
    ) => |call| limited(call, |session| update(session, call, exec, graph, || {
        bad_node.as_mut().into_iter().for_each(|node| *node = null_mut());
        result.as_mut().into_iter().for_each(|result| *result = CU_GRAPH_EXEC_UPDATE_ERROR);
    }));
    cuda::[cuGraphExecUpdate_v2](exec: CUgraphExec, graph: CUgraph, result: *mut CUgraphExecUpdateResultInfo)
        => |call| limited(call, |session| update(session, call, exec, graph, || {
            let error = CUgraphExecUpdateResultInfo { result: CU_GRAPH_EXEC_UPDATE_ERROR, ..Default::default() };
            result.as_mut().into_iter().for_each(|result| *result = error);
        }));
    cuda::[cuGraphExecKernelNodeSetParams](
        exec: CUgraphExec, node: CUgraphNode, parameters: *const CUDA_KERNEL_NODE_PARAMS_v1,
    ) => |call| limited(call, |session| {
        let kernel = parameters.as_ref().map(|it| Kernel::of_function(it.func));
        change_node(session, call, exec, node, kernel.map(Change::Kernel))
    });
    cuda::[cuGraphExecKernelNodeSetParams_v2](
        exec: CUgraphExec, node: CUgraphNode, parameters: *const CUDA_KERNEL_NODE_PARAMS,
    ) => |call| limited(call, |session| {
        let kernel = parameters.as_ref().map(|it| Kernel::new(it.func, it.kern, it.ctx));
        change_node(session, call, exec, node, kernel.map(Change::Kernel))
    });
    cuda::[cuGraphExecChildGraphNodeSetParams](exec: CUgraphExec, node: CUgraphNode, child: CUgraph)
        => |call| limited(call, |session| change_node(session, call, exec, node, Some(Change::Child(child))));
    cuda::[cuGraphExecNodeSetParams](exec: CUgraphExec, node: CUgraphNode, parameters: *mut CUgraphNodeParams)
        => |call| limited(call, |session| {
            change_node(session, call, exec, node, parameters.as_ref().and_then(|it| Change::of(it)))
        });
    cuda::[cuGraphUpload, cuGraphUpload_ptsz](exec: CUgraphExec, stream: CUstream)
        => |call| limited(call, |session| upload(session, call, exec, call.stream(stream)));
    cuda::[cuGraphExecDestroy](exec: CUgraphExec) => |call| limited(call, |session| destroy(session, call, exec));
    cuda::[cuDeviceGraphMemTrim](device: CUdevice)
        => |call| limited(call, |session| call.pass().map(|()| _ = measure(session, device, None)));
}

#[derive(Default)]
pub struct Graphs {
    /// A bit for each executable graph that allocates. Most find theirs clear and go no further.
    filter: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    demands: Map<Arc<[Demand]>>,
    frames: Map<Vec<NodeFrame>>,
    /// One for each device, with the part of it that has been checked against the quota. Another
    /// thread's reading can charge for growth before the launch that caused it has.
    caches: Vec<(Charge, u64)>,
    /// The last graph launched, and its stream. Its memory is still mapped, unless a cache shrank.
    last_launch: Option<(u64, u64)>,
}

#[inline]
fn filter_bit(exec: u64) -> u64 {
    1 << (scatter(exec) >> 58)
}

impl Graphs {
    /// Returns the demands that these replace.
    fn set_demands(&self, exec: u64, demands: Option<Arc<[Demand]>>) -> Option<Arc<[Demand]>> {
        let mut state = lock(&self.state);
        let old = state.demands.remove(&exec);
        state.demands.extend(demands.filter(|it| !it.is_empty()).map(|demands| (exec, demands)));
        state.last_launch = None;
        self.filter
            .store(state.demands.keys().fold(0, |bits, &exec| bits | filter_bit(exec)), Relaxed);
        old
    }
}

/// Charges for `device`'s cache as it is now, in place of `claim`. Returns what had been
/// admitted before, and the charge now.
fn measure(session: &'static Session, device: CUdevice, claim: Option<Charge>) -> (u64, u64) {
    // Read under the lock, which orders the readings. The call never waits for the GPU.
    let state = &mut *lock(&session.memory.graphs.state);
    let index =
        state.caches.iter().position(|(cache, _)| cache.gpu().device == device).or_else(|| {
            state.caches.push((claim.as_ref()?.twin(), 0));
            Some(state.caches.len() - 1)
        });
    let Some((cache, admitted_bytes)) = index.map(|index| &mut state.caches[index]) else {
        return (0, 0);
    };
    let (before_bytes, is_admitting) = (cache.bytes(), claim.is_some());
    claim.into_iter().for_each(|claim| cache.absorb(claim));
    let mut reserved_bytes = 0_u64;
    let value = (&raw mut reserved_bytes).cast();
    // SAFETY: this attribute is one 64-bit integer.
    let read = calls::relaxed(|| unsafe {
        ask!(cuDeviceGetGraphMemAttribute(device, CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT, value))
    });
    // With no reading the cache counts as hidden memory.
    let most_bytes = if is_admitting { u64::MAX } else { session.memory.activity.cap(cache) };
    cache.set(read.map_or(before_bytes, |()| reserved_bytes.min(most_bytes)));
    if read.is_err() {
        cache.gpu().ledger.hidden.mark_stale();
    }
    if cache.bytes() < before_bytes {
        state.last_launch = None;
    }
    let now_admitted =
        if is_admitting { cache.bytes() } else { cache.bytes().min(*admitted_bytes) };
    (std::mem::replace(admitted_bytes, now_admitted), cache.bytes())
}

pub fn reread(session: &'static Session, gpu: &Gpu) {
    measure(session, gpu.device, None);
}

/// Claims on every device of a graph.
struct Claims {
    claims: Vec<Charge>,
    cover_the_most: bool,
}

impl Claims {
    fn new(session: &'static Session, demands: &[Demand]) -> Status<Self> {
        let mut all = Self { claims: Vec::new(), cover_the_most: true };
        for demand in demands {
            let gpu = session.gpu(demand.device)?;
            hidden::settle(session, gpu);
            let mut claim = Charge::empty(gpu, Listing::Listed);
            if claim.try_add(round_up(demand.most_bytes, STEP_BYTES)).is_err() {
                all.cover_the_most = false;
                let beyond_cache =
                    demand.least_bytes.saturating_sub(measure(session, gpu.device, None).1);
                if beyond_cache > 0 {
                    let least_bytes = round_up(beyond_cache, STEP_BYTES);
                    admission::admit(session, &mut claim, least_bytes, demand.least_bytes)?;
                }
            }
            all.claims.push(claim);
        }
        Ok(all)
    }

    /// Runs `map`, and charges what it added to the caches. If that passed the quota, `unmap` runs
    /// and the caches are trimmed.
    fn ratify(self, session: &'static Session, map: Pass, unmap: &dyn Fn()) -> Status {
        let busy = session.memory.activity.begin();
        let result = map().inspect_err(|&error| {
            self.claims.iter().for_each(|claim| card::report(session, claim, error))
        });
        let settle = |claim: Charge| {
            let (gpu, claimed_bytes) = (claim.gpu(), claim.bytes());
            let (before_bytes, after_bytes) = measure(session, gpu.device, Some(claim));
            (
                gpu,
                Some(after_bytes.saturating_sub(before_bytes))
                    .filter(|&grown| grown > claimed_bytes),
            )
        };
        let growths: Vec<_> = self.claims.into_iter().map(settle).collect();
        drop(busy);
        result?;
        let verdict = (growths.iter()).try_for_each(|&(gpu, grown)| {
            grown.map_or(Ok(()), |bytes| admission::ratify(session, gpu, bytes))
        });
        verdict.inspect_err(|_| {
            unmap();
            for (gpu, _) in growths {
                // SAFETY: it takes an integer.
                _ = calls::relaxed(|| unsafe { ask!(cuDeviceGraphMemTrim(gpu.device)) });
                reread(session, gpu);
            }
        })
    }
}

/// Launches or uploads a graph, unless its allocations would pass the quota.
#[inline]
pub fn with_graph_memory(
    session: &'static Session,
    call: &Call,
    graph: CUgraphExec,
    stream: CUstream,
) -> Status {
    if session.memory.graphs.filter.load(Relaxed) & filter_bit(graph as u64) == 0 {
        return call.pass();
    }
    launch_allocating(session, call, graph, stream)
}

#[cold]
fn launch_allocating(
    session: &'static Session,
    call: &Call,
    exec: CUgraphExec,
    stream: CUstream,
) -> Status {
    let state = &session.memory.graphs.state;
    let demands = lock(state).demands.get(&(exec as u64)).cloned();
    let Some(demands) = demands else { return call.pass() };
    // SAFETY: the program has just passed the stream to the driver.
    if !unsafe { calls::will_run(stream) }? {
        return call.pass();
    }
    let this_launch = Some((exec as u64, stream as u64));
    let mut claims = Vec::new();
    if lock(state).last_launch != this_launch {
        let all = Claims::new(session, &demands)?;
        if all.cover_the_most {
            claims = all.claims;
        } else {
            // If the driver objects, it will to the launch too, which then reports why.
            let upload = || {
                // SAFETY: the program has just passed both handles to the driver.
                answered(calls::relaxed(|| unsafe { ask!(cuGraphUpload(exec, stream)) })).map(drop)
            };
            // SAFETY: likewise, and the stream is not capturing.
            all.ratify(session, &upload, &|| unsafe { calls::let_drain(stream) })?;
        }
    }
    let _busy = session.memory.activity.begin();
    let result = call
        .pass()
        .inspect_err(|&error| claims.iter().for_each(|claim| card::report(session, claim, error)));
    let mut claims = claims.into_iter();
    for &Demand { device, .. } in demands.iter() {
        let empty = || Some(Charge::empty(session.gpu(device).ok()?, Listing::Listed));
        measure(session, device, claims.next().or_else(empty));
    }
    lock(state).last_launch = this_launch.filter(|_| result.is_ok());
    result
}

/// `upload` is the stream in which the driver is to upload the graph, if it is to.
///
/// # Safety
/// The program has just passed `graph` and `upload` to the driver.
unsafe fn instantiate(
    session: &'static Session,
    making: &Making,
    graph: CUgraph,
    upload: Option<CUstream>,
) -> Status {
    // SAFETY: the caller's promise.
    let Contents { demands, frames } = unsafe { Contents::of(session, graph) }?;
    let discard = |exec: u64| {
        session.memory.graphs.set_demands(exec, None);
        frames::set(session, exec, [], |_| false);
        // SAFETY: the graph is ours, since the program is told that it got none.
        calls::relaxed(|| unsafe { real!(cuda::cuGraphExecDestroy(exec as CUgraphExec)) })
    };
    let make = || {
        let exec = Cell::new(0);
        let claims = Claims::new(session, if upload.is_some() { &demands } else { &[] })?;
        let pass = || {
            exec.set(making.pass()?);
            frames::set(session, exec.get(), frames.iter().copied(), |_| false);
            Ok(())
        };
        claims.ratify(session, &|| frames::with_room_for(session, &frames, &pass), &|| {
            _ = discard(exec.get());
            // SAFETY: the caller's promise, and the driver has just uploaded in that stream.
            upload.inspect(|&stream| unsafe { calls::let_drain(stream) });
        })?;
        session.memory.graphs.set_demands(exec.get(), Some(Arc::clone(&demands)));
        Ok(exec.get())
    };
    // An executable graph holds device memory of its own, as a module does.
    modules::load(session, &make, &discard)
}

/// # Safety
/// The program has just passed `graph` and `parameters` to the driver.
unsafe fn instantiate_with(
    session: &'static Session,
    making: &Making,
    graph: CUgraph,
    parameters: *mut CUDA_GRAPH_INSTANTIATE_PARAMS,
) -> Status {
    // SAFETY: the caller's promise.
    unsafe {
        let Some(&asked) = parameters.as_ref() else { return making.call.pass() };
        let is_uploading = asked.flags & u64::from(CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD) != 0;
        let upload = is_uploading.then(|| making.call.stream(asked.hUploadStream));
        let status = instantiate(session, making, graph, upload);
        // Any error has to be described there, and the driver has described its own.
        if status.is_err() && !making.has_driver_failed() {
            (*parameters).result_out = CUDA_GRAPH_INSTANTIATE_ERROR;
            (*parameters).hErrNode_out = null_mut();
        }
        status
    }
}

/// `describe_error` tells the program of an error that the driver never saw.
///
/// # Safety
/// The program has just passed `graph` to the driver.
unsafe fn update(
    session: &'static Session,
    call: &Call,
    exec: CUgraphExec,
    graph: CUgraph,
    describe_error: impl FnOnce(),
) -> Status {
    let is_passed = Cell::new(false);
    // SAFETY: the caller's promise.
    let status = unsafe { Contents::of(session, graph) }.and_then(|contents| {
        let Contents { demands, frames } = contents.copied();
        frames::with_room_for(session, &frames, &|| {
            is_passed.set(true);
            call.pass()?;
            // An update keeps a graph's shape, so one that has no allocation node had none.
            if !demands.is_empty() {
                session.memory.graphs.set_demands(exec as u64, Some(Arc::clone(&demands)));
            }
            frames::set(session, exec as u64, frames.iter().copied(), |_| false);
            Ok(())
        })
    });
    if !is_passed.get() {
        describe_error();
    }
    status
}

fn upload(session: &'static Session, call: &Call, exec: CUgraphExec, stream: CUstream) -> Status {
    let pass = || with_graph_memory(session, call, exec, stream);
    local::with_room_for(session, &frames_of(session, exec), &pass)
}

fn destroy(session: &'static Session, call: &Call, exec: CUgraphExec) -> Status {
    let (graphs, exec) = (&session.memory.graphs, exec as u64);
    let demands = graphs.set_demands(exec, None);
    let frames = lock(&graphs.state).frames.remove(&exec);
    contexts::drop_estimates(session, exec, &|| call.pass()).inspect_err(|_| {
        graphs.set_demands(exec, demands);
        frames::set(session, exec, frames.into_iter().flatten(), |_| false);
    })?;
    session.gpus.iter().for_each(|gpu| gpu.ledger.hidden.mark_shrunk());
    Ok(())
}
