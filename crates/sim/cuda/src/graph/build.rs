//! Building graphs by hand.

use super::memory::GraphBlock;
use super::plan::Plan;
use crate::host::function_step;
use crate::launch::{Parameters, request};
use crate::memory::copy::{describe_3d, describe_fill};
use crate::prelude::*;
use crate::work::Work;

impl Driver {
    /// `described` is any version of the kernel parameters: later ones only add fields.
    pub(super) fn kernel_work<T>(
        &mut self,
        described: Ptr<T>,
        later_version: bool,
    ) -> Result<Work> {
        let first = described.cast::<CUDA_KERNEL_NODE_PARAMS_v1>().read()?;
        let (mut function, mut context) = (Ptr::opaque(first.func), Ptr::NULL);
        if let Some(known) = self.code.functions.find(function) {
            context = known.context;
        } else if function.is_null() && later_version {
            let full = described.cast::<CUDA_KERNEL_NODE_PARAMS>().read()?;
            (function, context) = (Ptr::opaque(full.kern).cast(), Ptr::opaque(full.ctx));
        }
        // SAFETY: a node's parameters are as `cuLaunchKernel` takes them, and are read at once.
        let parameters = unsafe { Parameters::from_raw(first.kernelParams, first.extra) }?;
        let context = self.context_id(context)?;
        Ok(Work::Kernel(self.prepare(context, &request!(first, function, parameters))?))
    }

    pub(super) fn child_work(&self, graph: GraphId, moved: bool) -> Result<Work> {
        let plan = Plan::of(self.graphs.sorted(graph)?);
        require(moved || plan.memory_steps.is_empty(), NOT_SUPPORTED)?;
        Ok(Work::Child(plan))
    }

    /// Both versions of the allocation parameters have the same fields.
    fn allocation_work(&mut self, described: Ptr<CUDA_MEM_ALLOC_NODE_PARAMS>) -> Result<Work> {
        let mut parameters = described.read()?;
        let gpu = self.gpu_at(parameters.poolProps.location)?.ok_or(INVALID_VALUE)?;
        let block = GraphBlock::new(self.ordinal(gpu)?, parameters.bytesize as u64)?;
        parameters.dptr = block.address();
        described.write(parameters)?;
        Ok(Work::Allocate(block))
    }

    pub(super) fn described_work(&mut self, described: Ptr<CUgraphNodeParams>) -> Result<Work> {
        let offset = std::mem::offset_of!(CUgraphNodeParams, __bindgen_anon_1);
        let fields = described.cast::<u8>().at(offset);
        match described.cast::<CUgraphNodeType>().read()? {
            CU_GRAPH_NODE_TYPE_KERNEL => self.kernel_work(fields, true),
            CU_GRAPH_NODE_TYPE_MEMCPY => {
                let copy = fields.cast::<CUDA_MEMCPY_NODE_PARAMS>().read()?.copyParams;
                describe_3d(self, &copy).map(Work::Transfer)
            }
            CU_GRAPH_NODE_TYPE_MEMSET => {
                describe_fill(self, &fields.cast().read()?).map(Work::Transfer)
            }
            CU_GRAPH_NODE_TYPE_HOST => host_work(fields.cast()),
            CU_GRAPH_NODE_TYPE_GRAPH => {
                let child = fields.cast::<CUDA_CHILD_GRAPH_NODE_PARAMS>().read()?;
                self.child_work(
                    Ptr::opaque(child.graph),
                    child.ownership == CU_GRAPH_CHILD_GRAPH_OWNERSHIP_MOVE,
                )
            }
            CU_GRAPH_NODE_TYPE_EMPTY => Ok(Work::Empty),
            CU_GRAPH_NODE_TYPE_WAIT_EVENT => Ok(Work::Wait(fields.cast::<CUevent>().follow()?)),
            CU_GRAPH_NODE_TYPE_EVENT_RECORD => Ok(Work::Record(fields.cast::<CUevent>().follow()?)),
            CU_GRAPH_NODE_TYPE_MEM_ALLOC => self.allocation_work(fields.cast()),
            CU_GRAPH_NODE_TYPE_MEM_FREE => Ok(Work::Free(fields.cast().read()?)),
            _ => Err(NOT_SUPPORTED),
        }
    }
}

fn host_work(described: Ptr<CUDA_HOST_NODE_PARAMS>) -> Result<Work> {
    let host = described.read()?;
    // SAFETY: the data is only passed back to the program's own function.
    Ok(Work::Host(function_step(host.fn_, unsafe { Ptr::new(host.userData) })?))
}

fn add(
    out: Ptr<CUgraphNode>,
    graph: GraphId,
    after: Ptr<CUgraphNode>,
    count: usize,
    work: impl FnOnce(&mut Driver) -> Result<Work>,
) -> Result {
    let mut driver = lock()?;
    let work = work(&mut driver)?;
    Ok(out.required()?.write(driver.add_node(graph, read_handles(after, count)?, work)?.raw())?)
}

fn set_work(id: NodeId, work: impl FnOnce(&mut Driver) -> Result<Work>) -> Result {
    let mut driver = lock()?;
    let work = work(&mut driver)?;
    let node = driver.graphs.nodes.get_mut(id)?;
    let embedded = node.work.replace(work).map(|()| node.embedded.take())?;
    embedded.map_or(Ok(()), |child| driver.graphs.destroy(child))
}

fn add_edges(graph: GraphId, from: Ptr<CUgraphNode>, to: Ptr<CUgraphNode>, count: usize) -> Result {
    let graphs = &mut lock()?.graphs;
    for (from, to) in read_handles(from, count)?.into_iter().zip(read_handles(to, count)?) {
        graphs.check_nodes(graph, &[from, to])?;
        let dependencies = &mut graphs.nodes.get_mut(to)?.dependencies;
        require(from != to && !dependencies.contains(&from), INVALID_VALUE)?;
        dependencies.push(from);
    }
    Ok(())
}

fn clone(original: GraphId) -> Result<GraphId> {
    let graphs = &mut lock()?.graphs;
    let plan = Plan::of(graphs.sorted(original)?);
    require(plan.memory_steps.is_empty(), NOT_SUPPORTED)?;
    graphs.copy_of(&plan.nodes)
}

exports! {
    cuGraphCreate(out, flags) => {
        check_flags(flags, 0)?;
        out.required()?.write(lock()?.graphs.create().raw())
    };
    cuGraphDestroy(graph) => lock()?.graphs.destroy(graph);
    cuGraphClone(out, graph) => out.required()?.write(clone(graph)?.raw());
    cuGraphAddKernelNode(out, graph, after, count, kernel) =>
        add(out, graph, after, count, |driver| driver.kernel_work(kernel, false));
    cuGraphAddKernelNode_v2(out, graph, after, count, kernel) =>
        add(out, graph, after, count, |driver| driver.kernel_work(kernel, true));
    cuGraphAddMemcpyNode(out, graph, after, count, copy, _context) =>
        add(out, graph, after, count, |driver| {
            describe_3d(driver, &copy.read()?).map(Work::Transfer)
        });
    cuGraphAddMemsetNode(out, graph, after, count, fill, _context) =>
        add(out, graph, after, count, |driver| {
            describe_fill(driver, &fill.read()?).map(Work::Transfer)
        });
    cuGraphAddHostNode(out, graph, after, count, host) =>
        add(out, graph, after, count, |_| host_work(host));
    cuGraphAddChildGraphNode(out, graph, after, count, child) =>
        add(out, graph, after, count, |driver| driver.child_work(child, false));
    cuGraphAddEmptyNode(out, graph, after, count) =>
        add(out, graph, after, count, |_| Ok(Work::Empty));
    cuGraphAddEventRecordNode(out, graph, after, count, event) =>
        add(out, graph, after, count, |_| Ok(Work::Record(event)));
    cuGraphAddEventWaitNode(out, graph, after, count, event) =>
        add(out, graph, after, count, |_| Ok(Work::Wait(event)));
    cuGraphAddMemAllocNode(out, graph, after, count, allocation) =>
        add(out, graph, after, count, |driver| driver.allocation_work(allocation));
    cuGraphAddMemFreeNode(out, graph, after, count, address) =>
        add(out, graph, after, count, |_| Ok(Work::Free(address)));
    cuGraphAddNode(out, graph, after, count, node) =>
        add(out, graph, after, count, |driver| driver.described_work(node));
    cuGraphAddNode_v2 | cuGraphAddNode_v3(out, graph, after, _edges, count, node) =>
        add(out, graph, after, count, |driver| driver.described_work(node));
    cuGraphAddDependencies(graph, from, to, count) => add_edges(graph, from, to, count);
    cuGraphAddDependencies_v2(graph, from, to, _edges, count) => add_edges(graph, from, to, count);
    cuGraphKernelNodeSetParams(node, kernel) =>
        set_work(node, |driver| driver.kernel_work(kernel, false));
    cuGraphKernelNodeSetParams_v2(node, kernel) =>
        set_work(node, |driver| driver.kernel_work(kernel, true));
    cuGraphNodeSetParams(node, described) =>
        set_work(node, |driver| driver.described_work(described));
}
