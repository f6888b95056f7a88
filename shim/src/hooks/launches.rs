//! Every export that launches. Memory checks a kernel's first launch, and compute sees them all.

use super::prologue::limited;
use crate::compute::launch::{schedule, schedule_afresh};
use crate::compute::{Stream, StreamEntry};
use crate::driver::device_count;
use crate::loader::hook::Call;
use crate::memory::launches::{Code, check_launch, is_checked};
use crate::memory::{Memory, graphs};
use crate::session::Session;
use crate::{Pass, Status};
use gpufrac_driver::cuda::*;
use gpufrac_scheduler::Kernel;
use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;

hooks! {
    cuda::[cuLaunchKernel, cuLaunchKernel_ptsz](
        function: CUfunction, x: c_uint, y: c_uint, z: c_uint, threads_x: c_uint, threads_y: c_uint,
        threads_z: c_uint, shared: c_uint, stream: CUstream, parameters: *mut *mut c_void,
        extra: *mut *mut c_void,
    ) shortcut try_count(Stream(stream), kernel(function, [x, y, z]))
        => |call| launch_in(call, stream, kernel(function, [x, y, z]));
    cuda::[cuLaunchCooperativeKernel, cuLaunchCooperativeKernel_ptsz](
        function: CUfunction, x: c_uint, y: c_uint, z: c_uint, threads_x: c_uint, threads_y: c_uint,
        threads_z: c_uint, shared: c_uint, stream: CUstream, parameters: *mut *mut c_void,
    ) shortcut false => |call| launch_in(call, stream, kernel(function, [x, y, z]));
    cuda::[cuLaunchKernelEx, cuLaunchKernelEx_ptsz](
        config: *const CUlaunchConfig, function: CUfunction, parameters: *mut *mut c_void, extra: *mut *mut c_void,
    ) shortcut config.as_ref().is_some_and(|it| try_count(Stream(it.hStream), configured(function, it)))
        => |call| match config.as_ref() {
            Some(config) => launch_in(call, config.hStream, configured(function, config)),
            None => call.pass(),
        };
    cuda::[cuLaunchCooperativeKernelMultiDevice](launches: *mut CUDA_LAUNCH_PARAMS, count: c_uint, flags: c_uint)
        // The driver rejects a list with more launches than there are GPUs, and need not read it.
        => |call| match launches.is_null() || i64::from(count) > device_count().into() {
            true => call.pass(),
            false => limited(call, |session| launch_on_each(session, call, std::slice::from_raw_parts(launches, count as usize))),
        };
    cuda::[cuLaunch](function: CUfunction) => |call| launch_in(call, null_mut(), grid_kernel(function, 1, 1));
    cuda::[cuLaunchGrid](function: CUfunction, x: c_int, y: c_int)
        => |call| launch_in(call, null_mut(), grid_kernel(function, x, y));
    cuda::[cuLaunchGridAsync](function: CUfunction, x: c_int, y: c_int, stream: CUstream)
        => |call| launch_in(call, stream, grid_kernel(function, x, y));
    cuda::[cuGraphLaunch, cuGraphLaunch_ptsz](graph: CUgraphExec, stream: CUstream) shortcut false => |call| limited(call, |session| {
        let stream = call.stream(stream);
        launch(session, Stream(stream), Work { code: Code::Graph(graph), blocks: 1 }, &|| {
            graphs::run(&session.memory, call.pass, graph, stream)
        })
    });
}

/// A function with its grid, or a graph.
#[derive(Clone, Copy)]
struct Work {
    code: Code,
    blocks: u32,
}

impl Work {
    #[inline]
    fn kernel(self) -> Kernel {
        Kernel::new(self.code.handle(), self.blocks)
    }
}

/// Counts a launch if that is all that it needs, as it is for most. A call would cost half as much again.
#[inline(always)]
fn try_count(stream: Stream, work: Work) -> bool {
    let Some(Session { memory, compute, .. }) = Session::running() else { return false };
    compute.cached_stream(stream).is_some_and(|entry| {
        is_checked(memory, entry.context(), work.code) && entry.try_count(work.kernel())
    })
}

fn launch_in(call: Call, stream: CUstream, kernel: Work) -> Status {
    limited(call, |session| launch(session, Stream(call.stream(stream)), kernel, call.pass))
}

/// A captured launch runs nothing. Its graph is charged when that is launched.
#[inline]
fn launch(session: &'static Session, stream: Stream, work: Work, pass: Pass) -> Status {
    match session.compute.stream(stream, Session::join) {
        Some(entry) if is_checked(&session.memory, entry.context(), work.code) => {
            schedule(entry, work.kernel(), pass)
        }
        Some(entry) => check_memory(&session.memory, entry, stream, work, pass),
        None => pass(),
    }
}

/// Comes before the scheduler, so that a refused launch waits for no lease and the check isn't timed.
#[cold]
#[inline(never)]
fn check_memory(
    memory: &Memory,
    entry: &StreamEntry,
    stream: Stream,
    work: Work,
    pass: Pass,
) -> Status {
    let pass = || schedule_afresh(entry, work.kernel(), pass);
    check_launch(memory, memory.on(entry.gpu.gpu), stream.context(), work.code, &pass)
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
fn launch_on_each(
    session: &'static Session,
    call: Call,
    launches: &[CUDA_LAUNCH_PARAMS],
) -> Status {
    match launches {
        [first, rest @ ..] if !Stream(first.hStream).is_default() => {
            let kernel = kernel(first.function, [first.gridDimX, first.gridDimY, first.gridDimZ]);
            launch(session, Stream(first.hStream), kernel, &|| launch_on_each(session, call, rest))
        }
        _ => call.pass(),
    }
}
