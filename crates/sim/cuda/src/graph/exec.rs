//! Instantiated graphs: making, updating and launching them.

use super::plan::Plan;
use crate::prelude::*;
use crate::work::Work;
use gpufrac_sim::clock;

pub struct Exec {
    graph: GraphId,
    plan: Arc<Plan>,
    flags: u64,
    /// The end of its last launch. A graph never overlaps itself, whatever the streams.
    last_launch: Option<Fence>,
}

/// The flags that any call takes. Only one that is given a stream can upload too.
const FLAGS: u32 = CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH
    | CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH
    | CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY;

fn has(flags: u64, flag: u32) -> bool {
    flags & u64::from(flag) != 0
}

fn instantiate(out: Ptr<CUgraphExec>, graph: GraphId, flags: u64) -> Result {
    let mut driver = lock()?;
    driver.current()?;
    check_flags(flags, FLAGS)?;
    let plan = Plan::of(driver.graphs.sorted(graph)?);
    if has(flags, CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH) {
        require(!has(flags, CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH), INVALID_VALUE)?;
        require(!plan.steps.is_empty() && plan.memory_steps.is_empty(), INVALID_VALUE)?;
    }
    // A graph's allocations have one address each, so it can have only one instance.
    let is_first = || driver.graphs.execs.iter().all(|(_, exec)| exec.graph != graph);
    require(plan.memory_steps.is_empty() || is_first(), INVALID_VALUE)?;
    let exec = Exec { graph, plan, flags, last_launch: None };
    Ok(out.required()?.write(driver.graphs.execs.insert(exec).raw())?)
}

fn instantiate_with(
    out: Ptr<CUgraphExec>,
    graph: GraphId,
    described: Ptr<CUDA_GRAPH_INSTANTIATE_PARAMS>,
) -> Result {
    let mut parameters = described.read()?;
    let flags = parameters.flags & !u64::from(CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD);
    let mut outcome = instantiate(out, graph, flags);
    if outcome.is_ok() && flags != parameters.flags {
        let exec = out.follow()?;
        outcome = upload(exec, Ptr::opaque(parameters.hUploadStream));
        if outcome.is_err() {
            lock()?.graphs.execs.remove(exec)?;
        }
    }
    parameters.hErrNode_out = std::ptr::null_mut();
    parameters.result_out =
        outcome.map_or(CUDA_GRAPH_INSTANTIATE_ERROR, |()| CUDA_GRAPH_INSTANTIATE_SUCCESS);
    described.write(parameters)?;
    outcome
}

fn upload(id: ExecId, stream: StreamId) -> Result {
    let mut driver = lock()?;
    let stream = driver.usable_stream(stream)?;
    let plan = driver.graphs.execs.get(id)?.plan.clone();
    driver.reserve_graph_memory(&plan, stream).map(drop)
}

fn launch(id: ExecId, stream: StreamId) -> Result {
    clock::spend(spec().timing.launch_cpu_ns);
    let mut driver = lock()?;
    let stream = driver.usable_stream(stream)?;
    let exec = driver.graphs.execs.get(id)?;
    let (plan, last_launch) = (exec.plan.clone(), exec.last_launch);
    let auto_free = has(exec.flags, CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
    if driver.is_capturing(stream)? {
        if !plan.memory_steps.is_empty() {
            driver.forbid_capture_on(stream)?;
        }
        return driver.capture_work(stream, Work::Child(plan));
    }
    driver.free_earlier_blocks(&plan, auto_free)?;
    let needs = driver.reserve_graph_memory(&plan, stream)?;
    let own_queue = driver.streams.get(stream)?.tail().map(|tail| tail.queue);
    if let Some(fence) =
        last_launch.filter(|&fence| Some(fence.queue) != own_queue && !client().was_reached(fence))
    {
        driver.submit(stream, Command::Wait(fence))?;
    }
    driver.run(stream, &Work::Child(plan))?;
    let end = driver.streams.get(stream)?.tail();
    if let Some(exec) = driver.graphs.execs.find_mut(id) {
        exec.last_launch = end;
    }
    end.map_or(Ok(()), |end| driver.hold_graph_memory(&needs, stream, end))
}

fn update(id: ExecId, graph: GraphId, verdict: Ptr<CUgraphExecUpdateResult>) -> Result {
    let graphs = &mut lock()?.graphs;
    let (nodes, exec) = (graphs.sorted(graph)?, graphs.execs.get_mut(id)?);
    let mut kept = exec.plan.nodes.clone();
    let pairs = || nodes.iter().zip(&kept);
    let found = if nodes.len() != kept.len() || pairs().any(|(new, old)| new.after != old.after) {
        CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED
    } else if pairs().any(|(new, old)| new.work.node_type() != old.work.node_type()) {
        CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED
    } else {
        CU_GRAPH_EXEC_UPDATE_SUCCESS
    };
    verdict.write(found)?;
    require(found == CU_GRAPH_EXEC_UPDATE_SUCCESS, Error(CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE))?;
    kept.iter_mut().zip(nodes).for_each(|(old, new)| old.work = new.work);
    exec.plan = Plan::of(kept);
    Ok(())
}

fn set_work(id: ExecId, node: NodeId, work: impl FnOnce(&mut Driver) -> Result<Work>) -> Result {
    let mut driver = lock()?;
    let work = work(&mut driver)?;
    let exec = driver.graphs.execs.get_mut(id)?;
    let mut nodes = exec.plan.nodes.clone();
    nodes.iter_mut().find(|known| known.id == node).ok_or(INVALID_VALUE)?.work.replace(work)?;
    exec.plan = Plan::of(nodes);
    Ok(())
}

exports! {
    cuGraphInstantiate | cuGraphInstantiate_v2(out, graph, _bad_node, _log, _log_size) =>
        instantiate(out, graph, 0);
    cuGraphInstantiateWithFlags(out, graph, flags) => instantiate(out, graph, flags);
    cuGraphInstantiateWithParams | cuGraphInstantiateWithParams_ptsz(out, graph, parameters) =>
        instantiate_with(out, graph, parameters);
    cuGraphExecDestroy(exec) => lock()?.graphs.execs.remove(exec).map(drop);
    cuGraphExecGetFlags(exec, out) => out.write(lock()?.graphs.execs.get(exec)?.flags);
    cuGraphUpload | cuGraphUpload_ptsz(exec, stream) => upload(exec, stream);
    cuGraphLaunch | cuGraphLaunch_ptsz(exec, stream) => launch(exec, stream);
    cuGraphExecUpdate(exec, graph, bad_node, verdict) => {
        bad_node.offer(std::ptr::null_mut());
        update(exec, graph, verdict)
    };
    cuGraphExecUpdate_v2(exec, graph, info) => {
        info.write(Default::default())?;
        update(exec, graph, info.cast())
    };
    cuGraphExecKernelNodeSetParams(exec, node, kernel) =>
        set_work(exec, node, |driver| driver.kernel_work(kernel, false));
    cuGraphExecKernelNodeSetParams_v2(exec, node, kernel) =>
        set_work(exec, node, |driver| driver.kernel_work(kernel, true));
    cuGraphExecChildGraphNodeSetParams(exec, node, child) =>
        set_work(exec, node, |driver| driver.child_work(child, false));
    cuGraphExecNodeSetParams(exec, node, described) =>
        set_work(exec, node, |driver| driver.described_work(described));
}
