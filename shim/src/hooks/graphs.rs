//! Every export that makes, changes, uploads or destroys an executable graph.

use super::prologue::{creating, with_memory};
use crate::Status;
use crate::loader::hook::Call;
use crate::memory::graphs::{self, Change, NodeKernel};
use crate::memory::{Memory, OutParam};
use gpufrac_driver::cuda::*;
use std::ffi::{c_char, c_ulonglong};
use std::ptr::null_mut;

hooks! {
    cuda::[cuGraphInstantiate, cuGraphInstantiate_v2](
        found: *mut CUgraphExec, graph: CUgraph, bad_node: *mut CUgraphNode, log: *mut c_char,
        log_bytes: usize,
    ) => |call| creating(call, found, |memory, out| graphs::instantiate(memory, out, graph, None));
    cuda::[cuGraphInstantiateWithFlags](found: *mut CUgraphExec, graph: CUgraph, flags: c_ulonglong)
        => |call| creating(call, found, |memory, out| graphs::instantiate(memory, out, graph, None));
    cuda::[cuGraphInstantiateWithParams, cuGraphInstantiateWithParams_ptsz](
        found: *mut CUgraphExec, graph: CUgraph, parameters: *mut CUDA_GRAPH_INSTANTIATE_PARAMS,
    ) => |call| creating(call, found, |memory, out| instantiate_with(call, memory, out, graph, parameters));
    cuda::[cuGraphExecUpdate](
        exec: CUgraphExec, graph: CUgraph, bad_node: *mut CUgraphNode, result: *mut CUgraphExecUpdateResult,
    ) => |call| with_memory(call, |memory| graphs::update(memory, call.pass, exec, graph, || {
        bad_node.as_mut().into_iter().for_each(|node| *node = null_mut());
        result.as_mut().into_iter().for_each(|result| *result = CU_GRAPH_EXEC_UPDATE_ERROR);
    }));
    cuda::[cuGraphExecUpdate_v2](exec: CUgraphExec, graph: CUgraph, result: *mut CUgraphExecUpdateResultInfo)
        => |call| with_memory(call, |memory| graphs::update(memory, call.pass, exec, graph, || {
            let error = CUgraphExecUpdateResultInfo { result: CU_GRAPH_EXEC_UPDATE_ERROR, ..Default::default() };
            result.as_mut().into_iter().for_each(|result| *result = error);
        }));
    cuda::[cuGraphExecKernelNodeSetParams](
        exec: CUgraphExec, node: CUgraphNode, parameters: *const CUDA_KERNEL_NODE_PARAMS_v1,
    ) => |call| with_memory(call, |memory| {
        let kernel = parameters.as_ref().map(|it| NodeKernel::of_function(it.func));
        graphs::change_node(memory, call.pass, exec, node, kernel.map(Change::Kernel))
    });
    cuda::[cuGraphExecKernelNodeSetParams_v2](
        exec: CUgraphExec, node: CUgraphNode, parameters: *const CUDA_KERNEL_NODE_PARAMS,
    ) => |call| with_memory(call, |memory| {
        let kernel = parameters.as_ref().map(|it| NodeKernel::new(it.func, it.kern, it.ctx));
        graphs::change_node(memory, call.pass, exec, node, kernel.map(Change::Kernel))
    });
    cuda::[cuGraphExecChildGraphNodeSetParams](exec: CUgraphExec, node: CUgraphNode, child: CUgraph)
        => |call| with_memory(call, |memory| graphs::change_node(memory, call.pass, exec, node, Some(Change::Child(child))));
    cuda::[cuGraphExecNodeSetParams](exec: CUgraphExec, node: CUgraphNode, parameters: *mut CUgraphNodeParams)
        => |call| with_memory(call, |memory| {
            graphs::change_node(memory, call.pass, exec, node, parameters.as_ref().and_then(|it| Change::of(it)))
        });
    cuda::[cuGraphUpload, cuGraphUpload_ptsz](exec: CUgraphExec, stream: CUstream)
        => |call| with_memory(call, |memory| graphs::upload(memory, call.pass, exec, call.stream(stream)));
    cuda::[cuGraphExecDestroy](exec: CUgraphExec)
        => |call| with_memory(call, |memory| graphs::destroy(memory, call.pass, exec));
    cuda::[cuDeviceGraphMemTrim](device: CUdevice)
        => |call| with_memory(call, |memory| call.pass().map(|()| _ = memory.measure_graph_cache(device, None)));
}

/// # Safety
/// The program has just passed `graph` and `parameters` to the driver.
unsafe fn instantiate_with(
    call: Call,
    memory: &Memory,
    out: &OutParam,
    graph: CUgraph,
    parameters: *mut CUDA_GRAPH_INSTANTIATE_PARAMS,
) -> Status {
    // SAFETY: the caller's promise.
    unsafe {
        let Some(&asked) = parameters.as_ref() else { return call.pass() };
        let is_uploading = asked.flags & u64::from(CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD) != 0;
        let upload = is_uploading.then(|| call.stream(asked.hUploadStream));
        let status = graphs::instantiate(memory, out, graph, upload);
        // Any error has to be described there, and the driver has described its own.
        if status.is_err() && !out.has_driver_failed() {
            (*parameters).result_out = CUDA_GRAPH_INSTANTIATE_ERROR;
            (*parameters).hErrNode_out = null_mut();
        }
        status
    }
}
