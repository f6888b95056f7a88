//! Every export that launches, waits, copies, captures or destroys a stream.

use super::checkpoint::launch;
use super::device::{Event, Stream};
use super::kernels::Kernel;
use super::lifecycle::{begin_capture, destroy_stream, end_capture};
use super::waiting::{blocking_copy, copy, interrupt, query, synchronise, synchronise_event};
use crate::session::Session;
use crate::{Status, memory};
use gpufrac_driver::cuda::*;
use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;

/// For copies whose size would have to be worked out.
const ANY_SIZE: usize = usize::MAX;

hooks! {
    cuda::[cuLaunchKernel, cuLaunchKernel_ptsz](
        function: CUfunction, x: c_uint, y: c_uint, z: c_uint, threads_x: c_uint, threads_y: c_uint,
        threads_z: c_uint, shared: c_uint, stream: CUstream, parameters: *mut *mut c_void,
        extra: *mut *mut c_void,
    ) => |call| launch(Stream(call.stream(stream)), Kernel::new(function, [x, y, z], threads_x), move || call.pass());
    cuda::[cuLaunchCooperativeKernel, cuLaunchCooperativeKernel_ptsz](
        function: CUfunction, x: c_uint, y: c_uint, z: c_uint, threads_x: c_uint, threads_y: c_uint,
        threads_z: c_uint, shared: c_uint, stream: CUstream, parameters: *mut *mut c_void,
    ) => |call| launch(Stream(call.stream(stream)), Kernel::new(function, [x, y, z], threads_x), move || call.pass());
    cuda::[cuLaunchKernelEx, cuLaunchKernelEx_ptsz](
        config: *const CUlaunchConfig, function: CUfunction, parameters: *mut *mut c_void, extra: *mut *mut c_void,
    ) => |call| {
        let Some(&CUlaunchConfig { gridDimX, gridDimY, gridDimZ, blockDimX, hStream, .. }) = config.as_ref() else {
            return call.pass();
        };
        let kernel = Kernel::new(function, [gridDimX, gridDimY, gridDimZ], blockDimX);
        launch(Stream(call.stream(hStream)), kernel, move || call.pass())
    };
    cuda::[cuLaunchCooperativeKernelMultiDevice](launches: *mut CUDA_LAUNCH_PARAMS, count: c_uint, flags: c_uint)
        => |call| match launches.is_null() {
            true => call.pass(),
            false => launch_on_each(std::slice::from_raw_parts(launches, count as usize), &|| call.pass()),
        };
    cuda::[cuLaunch](function: CUfunction)
        => |call| launch(Stream(CU_STREAM_LEGACY), Kernel::new(function, [1; 3], 0), move || call.pass());
    cuda::[cuLaunchGrid](function: CUfunction, x: c_int, y: c_int)
        => |call| launch(Stream(CU_STREAM_LEGACY), grid_kernel(function, x, y), move || call.pass());
    cuda::[cuLaunchGridAsync](function: CUfunction, x: c_int, y: c_int, stream: CUstream)
        => |call| launch(Stream(call.stream(stream)), grid_kernel(function, x, y), move || call.pass());
    cuda::[cuGraphLaunch, cuGraphLaunch_ptsz](graph: CUgraphExec, stream: CUstream) => |call| {
        let Some(session) = Session::get()? else { return call.pass() };
        let stream = call.stream(stream);
        launch(Stream(stream), Kernel::new(graph, [0; 3], 0), move || {
            memory::with_graph_memory(session, graph, stream, || call.pass())
        })
    };

    cuda::[cuStreamSynchronize, cuStreamSynchronize_ptsz](stream: CUstream) => |call| synchronise(|| call.pass()).inspect(synchronised);
    cuda::[cuCtxSynchronize]() => |call| synchronise(|| call.pass()).inspect(synchronised);
    cuda::[cuCtxSynchronize_v2](context: CUcontext) => |call| synchronise(|| call.pass()).inspect(synchronised);
    cuda::[cuEventSynchronize](event: CUevent) => |call| synchronise_event(Event::borrowed(event), || call.pass()).inspect(synchronised);
    cuda::[cuStreamQuery, cuStreamQuery_ptsz](stream: CUstream) => |call| query(|| call.pass());
    cuda::[cuEventQuery](event: CUevent) => |call| query(|| call.pass());

    cuda::[cuStreamWaitEvent, cuStreamWaitEvent_ptsz](stream: CUstream, event: CUevent, flags: c_uint)
        => |call| interrupt(Stream(call.stream(stream)), || call.pass());
    cuda::[cuStreamWaitValue32, cuStreamWaitValue32_ptsz, cuStreamWaitValue32_v2, cuStreamWaitValue32_v2_ptsz](
        stream: CUstream, address: CUdeviceptr, value: u32, flags: c_uint,
    ) => |call| interrupt(Stream(call.stream(stream)), || call.pass());
    cuda::[cuStreamWaitValue64, cuStreamWaitValue64_ptsz, cuStreamWaitValue64_v2, cuStreamWaitValue64_v2_ptsz](
        stream: CUstream, address: CUdeviceptr, value: u64, flags: c_uint,
    ) => |call| interrupt(Stream(call.stream(stream)), || call.pass());
    cuda::[cuStreamBatchMemOp, cuStreamBatchMemOp_ptsz, cuStreamBatchMemOp_v2, cuStreamBatchMemOp_v2_ptsz](
        stream: CUstream, count: c_uint, operations: *mut CUstreamBatchMemOpParams, flags: c_uint,
    ) => |call| interrupt(Stream(call.stream(stream)), || call.pass());
    cuda::[cuWaitExternalSemaphoresAsync, cuWaitExternalSemaphoresAsync_ptsz](
        semaphores: *const CUexternalSemaphore, waits: *const CUDA_EXTERNAL_SEMAPHORE_WAIT_PARAMS, count: c_uint,
        stream: CUstream,
    ) => |call| interrupt(Stream(call.stream(stream)), || call.pass());
    cuda::[cuLaunchHostFunc, cuLaunchHostFunc_ptsz](stream: CUstream, function: CUhostFn, data: *mut c_void)
        => |call| interrupt(Stream(call.stream(stream)), || call.pass());
    cuda::[cuLaunchHostFunc_v2, cuLaunchHostFunc_v2_ptsz](stream: CUstream, function: CUhostFn, data: *mut c_void, mode: c_uint)
        => |call| interrupt(Stream(call.stream(stream)), || call.pass());
    cuda::[cuStreamAddCallback, cuStreamAddCallback_ptsz](
        stream: CUstream, callback: CUstreamCallback, data: *mut c_void, flags: c_uint,
    ) => |call| interrupt(Stream(call.stream(stream)), || call.pass());

    cuda::[cuMemcpy, cuMemcpy_ptds](to: CUdeviceptr, from: CUdeviceptr, bytes: usize)
        => |call| blocking_copy(Stream(call.stream(null_mut())), bytes, || call.pass());
    cuda::[cuMemcpyHtoD_v2, cuMemcpyHtoD_v2_ptds](to: CUdeviceptr, from: *const c_void, bytes: usize)
        => |call| blocking_copy(Stream(call.stream(null_mut())), bytes, || call.pass());
    cuda::[cuMemcpyDtoH_v2, cuMemcpyDtoH_v2_ptds](to: *mut c_void, from: CUdeviceptr, bytes: usize)
        => |call| blocking_copy(Stream(call.stream(null_mut())), bytes, || call.pass());
    cuda::[cuMemcpyDtoD_v2, cuMemcpyDtoD_v2_ptds](to: CUdeviceptr, from: CUdeviceptr, bytes: usize)
        => |call| copy(Stream(call.stream(null_mut())), bytes, || call.pass());
    cuda::[cuMemcpy2D_v2, cuMemcpy2D_v2_ptds, cuMemcpy2DUnaligned_v2, cuMemcpy2DUnaligned_v2_ptds](plan: *const CUDA_MEMCPY2D)
        => |call| blocking_copy(Stream(call.stream(null_mut())), ANY_SIZE, || call.pass());
    cuda::[cuMemcpy3D_v2, cuMemcpy3D_v2_ptds](plan: *const CUDA_MEMCPY3D)
        => |call| blocking_copy(Stream(call.stream(null_mut())), ANY_SIZE, || call.pass());
    cuda::[cuMemcpyAsync, cuMemcpyAsync_ptsz, cuMemcpyDtoDAsync_v2, cuMemcpyDtoDAsync_v2_ptsz](
        to: CUdeviceptr, from: CUdeviceptr, bytes: usize, stream: CUstream,
    ) => |call| copy(Stream(call.stream(stream)), bytes, || call.pass());
    cuda::[cuMemcpyHtoDAsync_v2, cuMemcpyHtoDAsync_v2_ptsz](to: CUdeviceptr, from: *const c_void, bytes: usize, stream: CUstream)
        => |call| copy(Stream(call.stream(stream)), bytes, || call.pass());
    // Into pageable memory this blocks, which is how frameworks read a result.
    cuda::[cuMemcpyDtoHAsync_v2, cuMemcpyDtoHAsync_v2_ptsz](to: *mut c_void, from: CUdeviceptr, bytes: usize, stream: CUstream)
        => |call| blocking_copy(Stream(call.stream(stream)), bytes, || call.pass());
    cuda::[cuMemcpyPeerAsync, cuMemcpyPeerAsync_ptsz](
        to: CUdeviceptr, to_context: CUcontext, from: CUdeviceptr, from_context: CUcontext, bytes: usize, stream: CUstream,
    ) => |call| copy(Stream(call.stream(stream)), bytes, || call.pass());
    cuda::[cuMemcpy2DAsync_v2, cuMemcpy2DAsync_v2_ptsz](plan: *const CUDA_MEMCPY2D, stream: CUstream)
        => |call| interrupt(Stream(call.stream(stream)), || call.pass());
    cuda::[cuMemcpy3DAsync_v2, cuMemcpy3DAsync_v2_ptsz](plan: *const CUDA_MEMCPY3D, stream: CUstream)
        => |call| interrupt(Stream(call.stream(stream)), || call.pass());
    cuda::[cuMemcpyBatchAsync, cuMemcpyBatchAsync_ptsz](
        to: *mut CUdeviceptr, from: *mut CUdeviceptr, sizes: *mut usize, count: usize,
        attributes: *mut CUmemcpyAttributes, starts: *mut usize, attribute_count: usize, failed: *mut usize, stream: CUstream,
    ) => |call| interrupt(Stream(call.stream(stream)), || call.pass());
    cuda::[cuMemcpyBatchAsync_v2, cuMemcpyBatchAsync_v2_ptsz](
        to: *mut CUdeviceptr, from: *mut CUdeviceptr, sizes: *mut usize, count: usize,
        attributes: *mut CUmemcpyAttributes, starts: *mut usize, attribute_count: usize, stream: CUstream,
    ) => |call| interrupt(Stream(call.stream(stream)), || call.pass());
    cuda::[cuMemPrefetchAsync, cuMemPrefetchAsync_ptsz](pointer: CUdeviceptr, bytes: usize, to: CUdevice, stream: CUstream)
        => |call| copy(Stream(call.stream(stream)), bytes, || call.pass());
    cuda::[cuMemPrefetchAsync_v2, cuMemPrefetchAsync_v2_ptsz](
        pointer: CUdeviceptr, bytes: usize, to: CUmemLocation, flags: c_uint, stream: CUstream,
    ) => |call| copy(Stream(call.stream(stream)), bytes, || call.pass());

    cuda::[cuStreamBeginCapture, cuStreamBeginCapture_ptsz](stream: CUstream) => |call| begin_capture(|| call.pass());
    cuda::[cuStreamBeginCapture_v2, cuStreamBeginCapture_v2_ptsz](stream: CUstream, mode: CUstreamCaptureMode)
        => |call| begin_capture(|| call.pass());
    cuda::[cuStreamBeginCaptureToGraph, cuStreamBeginCaptureToGraph_ptsz](
        stream: CUstream, graph: CUgraph, after: *const CUgraphNode, edges: *const CUgraphEdgeData, count: usize,
        mode: CUstreamCaptureMode,
    ) => |call| begin_capture(|| call.pass());
    cuda::[cuStreamBeginRecaptureToGraph, cuStreamBeginRecaptureToGraph_ptsz](
        stream: CUstream, mode: CUstreamCaptureMode, graph: CUgraph, callback: CUgraphRecaptureCallback, data: *mut c_void,
    ) => |call| begin_capture(|| call.pass());
    cuda::[cuStreamBeginCaptureToCig, cuStreamBeginCaptureToCig_ptsz](stream: CUstream, parameters: *mut CUstreamCigCaptureParams)
        => |call| begin_capture(|| call.pass());
    cuda::[cuStreamEndCapture, cuStreamEndCapture_ptsz](stream: CUstream, graph: *mut CUgraph)
        => |call| end_capture(Stream(call.stream(stream)), || call.pass());
    cuda::[cuStreamEndCaptureToCig, cuStreamEndCaptureToCig_ptsz](stream: CUstream)
        => |call| end_capture(Stream(call.stream(stream)), || call.pass());
    cuda::[cuStreamDestroy, cuStreamDestroy_v2](stream: CUstream) => |call| destroy_stream(Stream(stream), || call.pass());
}

fn synchronised(_: &()) {
    if let Some(session) = Session::running() {
        memory::note_synchronised(session);
    }
}

fn grid_kernel(function: CUfunction, x: c_int, y: c_int) -> Kernel {
    Kernel::new(function, [x.cast_unsigned(), y.cast_unsigned(), 1], 0)
}

/// One call that launches on several GPUs is a launch on each, nested.
fn launch_on_each(launches: &[CUDA_LAUNCH_PARAMS], pass: &dyn Fn() -> Status) -> Status {
    match launches {
        [first, rest @ ..] if !Stream(first.hStream).is_default() => {
            let kernel = Kernel::new(
                first.function,
                [first.gridDimX, first.gridDimY, first.gridDimZ],
                first.blockDimX,
            );
            launch(Stream(first.hStream), kernel, || launch_on_each(rest, pass))
        }
        _ => pass(),
    }
}
