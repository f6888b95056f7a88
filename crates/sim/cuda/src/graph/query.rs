//! Asking about graphs and their nodes.

use crate::launch::Launch;
use crate::prelude::*;
use crate::work::Work;

fn embedded_graph(id: NodeId) -> Result<GraphId> {
    let graphs = &mut lock()?.graphs;
    let node = graphs.nodes.get(id)?;
    let Work::Child(plan) = node.work.clone() else { return Err(INVALID_VALUE) };
    let graph = node.embedded.map_or_else(|| graphs.copy_of(&plan.nodes), Ok)?;
    Ok(*graphs.nodes.get_mut(id)?.embedded.insert(graph))
}

fn roots(graph: GraphId) -> Result<Vec<NodeId>> {
    let nodes = lock()?.graphs.sorted(graph)?;
    Ok(nodes.iter().filter(|node| node.after.is_empty()).map(|node| node.id).collect())
}

fn get_edges(
    graph: GraphId,
    from: Ptr<CUgraphNode>,
    to: Ptr<CUgraphNode>,
    count: Ptr<usize>,
) -> Result {
    require(from.is_null() == to.is_null(), INVALID_VALUE)?;
    let nodes = &lock()?.graphs.sorted(graph)?;
    let edges =
        nodes.iter().flat_map(|node| node.after.iter().map(|&place| (nodes[place].id, node.id)));
    let (sources, targets): (Vec<_>, Vec<_>) = edges.unzip();
    write_handles(from, count, &sources)?;
    write_handles(to, count, &targets)
}

fn get_allocation(node: NodeId, out: Ptr<CUDA_MEM_ALLOC_NODE_PARAMS>) -> Result {
    let driver = lock()?;
    let Work::Allocate(block) = &driver.graphs.nodes.get(node)?.work else {
        return Err(INVALID_VALUE);
    };
    let mut parameters = CUDA_MEM_ALLOC_NODE_PARAMS::default();
    parameters.poolProps.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    parameters.poolProps.location = crate::memory::device_location(block.device);
    (parameters.dptr, parameters.bytesize) = (block.address(), block.bytes.try_into()?);
    Ok(out.write(parameters)?)
}

/// Without the kernel's arguments, which a node doesn't keep.
fn kernel_of(node: NodeId) -> Result<CUDA_KERNEL_NODE_PARAMS> {
    let Work::Kernel(Launch { origin, .. }) = lock()?.graphs.nodes.get(node)?.work else {
        return Err(INVALID_VALUE);
    };
    let mut it = CUDA_KERNEL_NODE_PARAMS::default();
    (it.func, it.ctx) = (handle(origin.function).raw(), handle(origin.context).raw());
    [it.gridDimX, it.gridDimY, it.gridDimZ] = origin.grid;
    [it.blockDimX, it.blockDimY, it.blockDimZ] = origin.block;
    it.sharedMemBytes = origin.shared_bytes;
    Ok(it)
}

fn freed_address(node: NodeId) -> Result<CUdeviceptr> {
    match lock()?.graphs.nodes.get(node)?.work {
        Work::Free(address) => Ok(address),
        _ => Err(INVALID_VALUE),
    }
}

exports! {
    cuGraphGetNodes(graph, out, count) =>
        write_handles(out, count, lock()?.graphs.graphs.get(graph)?);
    cuGraphGetRootNodes(graph, out, count) => write_handles(out, count, &roots(graph)?);
    cuGraphGetEdges(graph, from, to, count) => get_edges(graph, from, to, count);
    cuGraphGetEdges_v2(graph, from, to, edges, count) => {
        require(edges.is_null() || !from.is_null(), INVALID_VALUE)?;
        get_edges(graph, from, to, count)?;
        let plain_edges = if edges.is_null() { 0 } else { count.read()? };
        edges.write_all(std::iter::repeat_n(Default::default(), plain_edges))
    };
    cuGraphNodeGetType(node, out) => out.write(lock()?.graphs.nodes.get(node)?.work.node_type());
    cuGraphChildGraphNodeGetGraph(node, out) => out.write(embedded_graph(node)?.raw());
    cuGraphKernelNodeGetParams_v2(node, out) => out.write(kernel_of(node)?);
    cuGraphKernelNodeGetParams(node, out) => {
        let later = kernel_of(node)?;
        // SAFETY: the first version's fields are the start of the second's.
        out.write(unsafe { std::mem::transmute_copy(&later) })
    };
    cuGraphMemAllocNodeGetParams(node, out) => get_allocation(node, out);
    cuGraphMemFreeNodeGetParams(node, out) => out.write(freed_address(node)?);
}
