//! Every export that launches, waits, copies, captures or destroys a stream.

use super::device::Stream;
use super::launch::{Work, launch, try_count};
use super::waiting::{EVENT_WAIT_NS, Route, UNKNOWN_NS};
use super::{captures, lifecycle, waiting};
use crate::Status;
use crate::gpu::device_count;
use crate::loader::hook::Call;
use crate::memory::{self, Code};
use crate::session::Session;
use gpufrac_driver::cuda::*;
use gpufrac_scheduler::Ns;
use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;

hooks! {
    cuda::[cuLaunchKernel, cuLaunchKernel_ptsz](
        function: CUfunction, x: c_uint, y: c_uint, z: c_uint, threads_x: c_uint, threads_y: c_uint,
        threads_z: c_uint, shared: c_uint, stream: CUstream, parameters: *mut *mut c_void,
        extra: *mut *mut c_void,
    ) shortcut |target| try_count(Stream(target.stream(stream)), kernel(function, [x, y, z]))
        => |call| launch_in(call, stream, kernel(function, [x, y, z]));
    cuda::[cuLaunchCooperativeKernel, cuLaunchCooperativeKernel_ptsz](
        function: CUfunction, x: c_uint, y: c_uint, z: c_uint, threads_x: c_uint, threads_y: c_uint,
        threads_z: c_uint, shared: c_uint, stream: CUstream, parameters: *mut *mut c_void,
    ) => |call| launch_in(call, stream, kernel(function, [x, y, z]));
    cuda::[cuLaunchKernelEx, cuLaunchKernelEx_ptsz](
        config: *const CUlaunchConfig, function: CUfunction, parameters: *mut *mut c_void, extra: *mut *mut c_void,
    ) shortcut |target| config.as_ref().is_some_and(|it| try_count(Stream(target.stream(it.hStream)), configured(function, it)))
        => |call| match config.as_ref() {
            Some(config) => launch_in(call, config.hStream, configured(function, config)),
            None => call.pass(),
        };
    cuda::[cuLaunchCooperativeKernelMultiDevice](launches: *mut CUDA_LAUNCH_PARAMS, count: c_uint, flags: c_uint)
        // The driver rejects a list with more launches than there are GPUs, and need not read it.
        => |call| match launches.is_null() || i64::from(count) > device_count().into() {
            true => call.pass(),
            false => launch_on_each(call, std::slice::from_raw_parts(launches, count as usize)),
        };
    cuda::[cuLaunch](function: CUfunction) => |call| launch_in(call, null_mut(), grid_kernel(function, 1, 1));
    cuda::[cuLaunchGrid](function: CUfunction, x: c_int, y: c_int)
        => |call| launch_in(call, null_mut(), grid_kernel(function, x, y));
    cuda::[cuLaunchGridAsync](function: CUfunction, x: c_int, y: c_int, stream: CUstream)
        => |call| launch_in(call, stream, grid_kernel(function, x, y));
    cuda::[cuGraphLaunch, cuGraphLaunch_ptsz](graph: CUgraphExec, stream: CUstream) => |call| {
        let Some(session) = Session::get()? else { return call.pass() };
        let stream = call.stream(stream);
        launch(Stream(stream), Work { code: Code::Graph(graph), blocks: 1 }, &|| {
            memory::with_graph_memory(session, call, graph, stream)
        })
    };

    cuda::[cuStreamSynchronize, cuStreamSynchronize_ptsz](stream: CUstream) => |call| synchronise(call);
    cuda::[cuCtxSynchronize]() => |call| synchronise(call);
    cuda::[cuCtxSynchronize_v2](context: CUcontext) => |call| synchronise(call);
    cuda::[cuEventSynchronize](event: CUevent) => |call| synchronise(call);

    cuda::[cuStreamWaitEvent, cuStreamWaitEvent_ptsz](stream: CUstream, event: CUevent, flags: c_uint)
        => |call| transfer(call, stream, EVENT_WAIT_NS);
    cuda::[cuStreamWaitValue32, cuStreamWaitValue32_ptsz, cuStreamWaitValue32_v2, cuStreamWaitValue32_v2_ptsz](
        stream: CUstream, address: CUdeviceptr, value: u32, flags: c_uint,
    ) => |call| transfer(call, stream, UNKNOWN_NS);
    cuda::[cuStreamWaitValue64, cuStreamWaitValue64_ptsz, cuStreamWaitValue64_v2, cuStreamWaitValue64_v2_ptsz](
        stream: CUstream, address: CUdeviceptr, value: u64, flags: c_uint,
    ) => |call| transfer(call, stream, UNKNOWN_NS);
    cuda::[cuStreamBatchMemOp, cuStreamBatchMemOp_ptsz, cuStreamBatchMemOp_v2, cuStreamBatchMemOp_v2_ptsz](
        stream: CUstream, count: c_uint, operations: *mut CUstreamBatchMemOpParams, flags: c_uint,
    ) => |call| transfer(call, stream, UNKNOWN_NS);
    cuda::[cuWaitExternalSemaphoresAsync, cuWaitExternalSemaphoresAsync_ptsz](
        semaphores: *const CUexternalSemaphore, waits: *const CUDA_EXTERNAL_SEMAPHORE_WAIT_PARAMS, count: c_uint,
        stream: CUstream,
    ) => |call| transfer(call, stream, UNKNOWN_NS);
    cuda::[cuLaunchHostFunc, cuLaunchHostFunc_ptsz](stream: CUstream, function: CUhostFn, data: *mut c_void)
        => |call| transfer(call, stream, UNKNOWN_NS);
    cuda::[cuLaunchHostFunc_v2, cuLaunchHostFunc_v2_ptsz](stream: CUstream, function: CUhostFn, data: *mut c_void, mode: c_uint)
        => |call| transfer(call, stream, UNKNOWN_NS);
    cuda::[cuStreamAddCallback, cuStreamAddCallback_ptsz](
        stream: CUstream, callback: CUstreamCallback, data: *mut c_void, flags: c_uint,
    ) => |call| transfer(call, stream, UNKNOWN_NS);

    cuda::[cuMemcpy, cuMemcpy_ptds](to: CUdeviceptr, from: CUdeviceptr, bytes: usize)
        => |call| blocking_copy(call, null_mut(), Route::Host.copy_ns(bytes));
    cuda::[cuMemcpyHtoD_v2, cuMemcpyHtoD_v2_ptds](to: CUdeviceptr, from: *const c_void, bytes: usize)
        => |call| blocking_copy(call, null_mut(), Route::Host.copy_ns(bytes));
    cuda::[cuMemcpyDtoH_v2, cuMemcpyDtoH_v2_ptds](to: *mut c_void, from: CUdeviceptr, bytes: usize)
        => |call| blocking_copy(call, null_mut(), Route::Host.copy_ns(bytes));
    cuda::[cuMemcpyDtoD_v2, cuMemcpyDtoD_v2_ptds](to: CUdeviceptr, from: CUdeviceptr, bytes: usize)
        => |call| transfer(call, null_mut(), Route::Device.copy_ns(bytes));
    cuda::[cuMemcpy2D_v2, cuMemcpy2D_v2_ptds, cuMemcpy2DUnaligned_v2, cuMemcpy2DUnaligned_v2_ptds](plan: *const CUDA_MEMCPY2D)
        => |call| blocking_copy(call, null_mut(), UNKNOWN_NS);
    cuda::[cuMemcpy3D_v2, cuMemcpy3D_v2_ptds](plan: *const CUDA_MEMCPY3D)
        => |call| blocking_copy(call, null_mut(), UNKNOWN_NS);
    cuda::[cuMemcpyAsync, cuMemcpyAsync_ptsz](to: CUdeviceptr, from: CUdeviceptr, bytes: usize, stream: CUstream)
        => |call| transfer(call, stream, Route::Host.copy_ns(bytes));
    cuda::[cuMemcpyDtoDAsync_v2, cuMemcpyDtoDAsync_v2_ptsz](to: CUdeviceptr, from: CUdeviceptr, bytes: usize, stream: CUstream)
        => |call| transfer(call, stream, Route::Device.copy_ns(bytes));
    cuda::[cuMemsetD8Async, cuMemsetD8Async_ptsz](to: CUdeviceptr, value: u8, count: usize, stream: CUstream)
        => |call| transfer(call, stream, Route::Device.copy_ns(count));
    cuda::[cuMemsetD16Async, cuMemsetD16Async_ptsz](to: CUdeviceptr, value: u16, count: usize, stream: CUstream)
        => |call| transfer(call, stream, Route::Device.copy_ns(count.saturating_mul(2)));
    cuda::[cuMemsetD32Async, cuMemsetD32Async_ptsz](to: CUdeviceptr, value: u32, count: usize, stream: CUstream)
        => |call| transfer(call, stream, Route::Device.copy_ns(count.saturating_mul(4)));
    cuda::[cuMemcpyHtoDAsync_v2, cuMemcpyHtoDAsync_v2_ptsz](to: CUdeviceptr, from: *const c_void, bytes: usize, stream: CUstream)
        => |call| transfer(call, stream, Route::Host.copy_ns(bytes));
    // Into pageable memory this blocks, which is how frameworks read a result.
    cuda::[cuMemcpyDtoHAsync_v2, cuMemcpyDtoHAsync_v2_ptsz](to: *mut c_void, from: CUdeviceptr, bytes: usize, stream: CUstream)
        => |call| blocking_copy(call, stream, Route::Host.copy_ns(bytes));
    cuda::[cuMemcpyPeerAsync, cuMemcpyPeerAsync_ptsz](
        to: CUdeviceptr, to_context: CUcontext, from: CUdeviceptr, from_context: CUcontext, bytes: usize, stream: CUstream,
    ) => |call| transfer(call, stream, Route::Host.copy_ns(bytes));
    cuda::[cuMemcpy2DAsync_v2, cuMemcpy2DAsync_v2_ptsz](plan: *const CUDA_MEMCPY2D, stream: CUstream)
        => |call| transfer(call, stream, UNKNOWN_NS);
    cuda::[cuMemcpy3DAsync_v2, cuMemcpy3DAsync_v2_ptsz](plan: *const CUDA_MEMCPY3D, stream: CUstream)
        => |call| transfer(call, stream, UNKNOWN_NS);
    cuda::[cuMemcpyBatchAsync, cuMemcpyBatchAsync_ptsz](
        to: *mut CUdeviceptr, from: *mut CUdeviceptr, sizes: *mut usize, count: usize,
        attributes: *mut CUmemcpyAttributes, starts: *mut usize, attribute_count: usize, failed: *mut usize, stream: CUstream,
    ) => |call| transfer(call, stream, UNKNOWN_NS);
    cuda::[cuMemcpyBatchAsync_v2, cuMemcpyBatchAsync_v2_ptsz](
        to: *mut CUdeviceptr, from: *mut CUdeviceptr, sizes: *mut usize, count: usize,
        attributes: *mut CUmemcpyAttributes, starts: *mut usize, attribute_count: usize, stream: CUstream,
    ) => |call| transfer(call, stream, UNKNOWN_NS);
    cuda::[cuMemPrefetchAsync, cuMemPrefetchAsync_ptsz](pointer: CUdeviceptr, bytes: usize, to: CUdevice, stream: CUstream)
        => |call| transfer(call, stream, Route::Host.copy_ns(bytes));
    cuda::[cuMemPrefetchAsync_v2, cuMemPrefetchAsync_v2_ptsz](
        pointer: CUdeviceptr, bytes: usize, to: CUmemLocation, flags: c_uint, stream: CUstream,
    ) => |call| transfer(call, stream, Route::Host.copy_ns(bytes));

    cuda::[cuStreamBeginCapture, cuStreamBeginCapture_ptsz](stream: CUstream) => |call| begin_capture(call, stream);
    cuda::[cuStreamBeginCapture_v2, cuStreamBeginCapture_v2_ptsz](stream: CUstream, mode: CUstreamCaptureMode)
        => |call| begin_capture(call, stream);
    cuda::[cuStreamBeginCaptureToGraph, cuStreamBeginCaptureToGraph_ptsz](
        stream: CUstream, graph: CUgraph, after: *const CUgraphNode, edges: *const CUgraphEdgeData, count: usize,
        mode: CUstreamCaptureMode,
    ) => |call| begin_capture(call, stream);
    cuda::[cuStreamBeginRecaptureToGraph, cuStreamBeginRecaptureToGraph_ptsz](
        stream: CUstream, mode: CUstreamCaptureMode, graph: CUgraph, callback: CUgraphRecaptureCallback, data: *mut c_void,
    ) => |call| begin_capture(call, stream);
    cuda::[cuStreamBeginCaptureToCig, cuStreamBeginCaptureToCig_ptsz](stream: CUstream, parameters: *mut CUstreamCigCaptureParams)
        => |call| begin_capture(call, stream);
    cuda::[cuStreamEndCapture, cuStreamEndCapture_ptsz](stream: CUstream, graph: *mut CUgraph)
        => |call| end_capture(call, stream);
    cuda::[cuStreamEndCaptureToCig, cuStreamEndCaptureToCig_ptsz](stream: CUstream)
        => |call| end_capture(call, stream);
    cuda::[cuStreamDestroy, cuStreamDestroy_v2](stream: CUstream) => |call| lifecycle::destroy_stream(Stream(stream), || call.pass());
}

fn launch_in(call: &Call, stream: CUstream, kernel: Work) -> Status {
    launch(Stream(call.stream(stream)), kernel, &|| call.pass())
}

fn synchronise(call: &Call) -> Status {
    waiting::synchronise(&|| call.pass()).inspect(synchronised)
}

fn transfer(call: &Call, stream: CUstream, ns: Ns) -> Status {
    waiting::note_transfer(Stream(call.stream(stream)), ns);
    call.pass()
}

/// A copy that may not return until the work before it has finished.
fn blocking_copy(call: &Call, stream: CUstream, ns: Ns) -> Status {
    waiting::note_transfer(Stream(call.stream(stream)), ns);
    waiting::synchronise(&|| call.pass())
}

fn begin_capture(call: &Call, stream: CUstream) -> Status {
    captures::begin(Stream(call.stream(stream)), || call.pass())
}

fn end_capture(call: &Call, stream: CUstream) -> Status {
    captures::end(Stream(call.stream(stream)), || call.pass())
}

fn synchronised(_: &()) {
    if let Some(session) = Session::running() {
        memory::note_synchronised(session);
    }
}

fn grid_kernel(function: CUfunction, x: c_int, y: c_int) -> Work {
    kernel(function, [x.cast_unsigned(), y.cast_unsigned(), 1])
}

#[inline]
fn kernel(function: CUfunction, [x, y, z]: [u32; 3]) -> Work {
    Work { code: Code::Function(function), blocks: x.wrapping_mul(y).wrapping_mul(z) }
}

#[inline]
fn configured(function: CUfunction, config: &CUlaunchConfig) -> Work {
    kernel(function, [config.gridDimX, config.gridDimY, config.gridDimZ])
}

/// One call that launches on several GPUs is a launch on each, nested.
fn launch_on_each(call: &Call, launches: &[CUDA_LAUNCH_PARAMS]) -> Status {
    match launches {
        [first, rest @ ..] if !Stream(first.hStream).is_default() => {
            let kernel = kernel(first.function, [first.gridDimX, first.gridDimY, first.gridDimZ]);
            launch(Stream(first.hStream), kernel, &|| launch_on_each(call, rest))
        }
        _ => call.pass(),
    }
}
