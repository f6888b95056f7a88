//! Every export that waits, copies, captures or destroys a stream.

use super::prologue::limited;
use crate::Status;
use crate::compute::waiting::{self, CopyKind, EVENT_WAIT_NS, UNKNOWN_NS};
use crate::compute::{Compute, Stream, lifecycle};
use crate::loader::hook::Call;
use crate::session::Session;
use gpufrac_driver::cuda::*;
use gpufrac_scheduler::Ns;
use std::ffi::{c_uint, c_void};
use std::ptr::null_mut;

hooks! {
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
        => |call| blocking_copy(call, null_mut(), CopyKind::Host.copy_ns(bytes));
    cuda::[cuMemcpyHtoD_v2, cuMemcpyHtoD_v2_ptds](to: CUdeviceptr, from: *const c_void, bytes: usize)
        => |call| blocking_copy(call, null_mut(), CopyKind::Host.copy_ns(bytes));
    cuda::[cuMemcpyDtoH_v2, cuMemcpyDtoH_v2_ptds](to: *mut c_void, from: CUdeviceptr, bytes: usize)
        => |call| blocking_copy(call, null_mut(), CopyKind::Host.copy_ns(bytes));
    cuda::[cuMemcpyDtoD_v2, cuMemcpyDtoD_v2_ptds](to: CUdeviceptr, from: CUdeviceptr, bytes: usize)
        => |call| transfer(call, null_mut(), CopyKind::Device.copy_ns(bytes));
    cuda::[cuMemcpy2D_v2, cuMemcpy2D_v2_ptds, cuMemcpy2DUnaligned_v2, cuMemcpy2DUnaligned_v2_ptds](plan: *const CUDA_MEMCPY2D)
        => |call| blocking_copy(call, null_mut(), UNKNOWN_NS);
    cuda::[cuMemcpy3D_v2, cuMemcpy3D_v2_ptds](plan: *const CUDA_MEMCPY3D)
        => |call| blocking_copy(call, null_mut(), UNKNOWN_NS);
    cuda::[cuMemcpyAsync, cuMemcpyAsync_ptsz](to: CUdeviceptr, from: CUdeviceptr, bytes: usize, stream: CUstream)
        => |call| transfer(call, stream, CopyKind::Host.copy_ns(bytes));
    cuda::[cuMemcpyDtoDAsync_v2, cuMemcpyDtoDAsync_v2_ptsz](to: CUdeviceptr, from: CUdeviceptr, bytes: usize, stream: CUstream)
        => |call| transfer(call, stream, CopyKind::Device.copy_ns(bytes));
    cuda::[cuMemsetD8Async, cuMemsetD8Async_ptsz](to: CUdeviceptr, value: u8, count: usize, stream: CUstream)
        => |call| transfer(call, stream, CopyKind::Device.copy_ns(count));
    cuda::[cuMemsetD16Async, cuMemsetD16Async_ptsz](to: CUdeviceptr, value: u16, count: usize, stream: CUstream)
        => |call| transfer(call, stream, CopyKind::Device.copy_ns(count.saturating_mul(2)));
    cuda::[cuMemsetD32Async, cuMemsetD32Async_ptsz](to: CUdeviceptr, value: u32, count: usize, stream: CUstream)
        => |call| transfer(call, stream, CopyKind::Device.copy_ns(count.saturating_mul(4)));
    cuda::[cuMemcpyHtoDAsync_v2, cuMemcpyHtoDAsync_v2_ptsz](to: CUdeviceptr, from: *const c_void, bytes: usize, stream: CUstream)
        => |call| transfer(call, stream, CopyKind::Host.copy_ns(bytes));
    // Into pageable memory this blocks, which is how frameworks read a result.
    cuda::[cuMemcpyDtoHAsync_v2, cuMemcpyDtoHAsync_v2_ptsz](to: *mut c_void, from: CUdeviceptr, bytes: usize, stream: CUstream)
        => |call| blocking_copy(call, stream, CopyKind::Host.copy_ns(bytes));
    cuda::[cuMemcpyPeerAsync, cuMemcpyPeerAsync_ptsz](
        to: CUdeviceptr, to_context: CUcontext, from: CUdeviceptr, from_context: CUcontext, bytes: usize, stream: CUstream,
    ) => |call| transfer(call, stream, CopyKind::Host.copy_ns(bytes));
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
        => |call| transfer(call, stream, CopyKind::Host.copy_ns(bytes));
    cuda::[cuMemPrefetchAsync_v2, cuMemPrefetchAsync_v2_ptsz](
        pointer: CUdeviceptr, bytes: usize, to: CUmemLocation, flags: c_uint, stream: CUstream,
    ) => |call| transfer(call, stream, CopyKind::Host.copy_ns(bytes));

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
    cuda::[cuStreamDestroy, cuStreamDestroy_v2](stream: CUstream) => |call| match Session::running() {
        Some(session) => lifecycle::destroy_stream(&session.compute, Stream(stream), call.pass),
        None => call.pass(),
    };
}

/// Pools shrink when a synchronise returns.
fn synchronise(call: Call) -> Status {
    let Some(Session { memory, compute, .. }) = Session::running() else { return call.pass() };
    waiting::synchronise(compute, call.pass).map(|()| memory.reread_pools())
}

#[inline(always)]
fn note_transfer(call: Call, stream: CUstream, ns: Ns) -> Option<&'static Compute> {
    let Session { compute, .. } = Session::running()?;
    let entry = compute.stream(Stream(call.stream(stream)), Session::join);
    entry.inspect(|entry| waiting::note_transfer(entry, ns));
    Some(compute)
}

fn transfer(call: Call, stream: CUstream, ns: Ns) -> Status {
    note_transfer(call, stream, ns);
    call.pass()
}

/// A copy that may not return until the work before it has finished.
fn blocking_copy(call: Call, stream: CUstream, ns: Ns) -> Status {
    let Some(compute) = note_transfer(call, stream, ns) else { return call.pass() };
    waiting::synchronise(compute, call.pass)
}

fn begin_capture(call: Call, stream: CUstream) -> Status {
    limited(call, |it| {
        lifecycle::begin_capture(&it.compute, Stream(call.stream(stream)), call.pass)
    })
}

fn end_capture(call: Call, stream: CUstream) -> Status {
    limited(call, |it| lifecycle::end_capture(&it.compute, Stream(call.stream(stream)), call.pass))
}
