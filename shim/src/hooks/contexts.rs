//! Every export that creates, destroys or resizes a context.

use super::prologue::{creating, limited, with_memory};
use crate::Status;
use crate::compute::lifecycle;
use crate::driver::nvml;
use crate::loader::hook::Call;
use crate::memory::contexts::primary::{self, ReleaseKind};
use crate::memory::contexts::{self, Teardown, green, limits};
use crate::memory::{GpuRef, Memory, OutParam};
use crate::session::Session;
use gpufrac_driver::cuda::*;
use std::ffi::{c_int, c_uint};

hooks! {
    cuda::[cuCtxCreate, cuCtxCreate_v2](found: *mut CUcontext, flags: c_uint, device: CUdevice)
        => |call| opening(call, found, device, contexts::create);
    cuda::[cuCtxCreate_v3](
        found: *mut CUcontext, affinities: *mut CUexecAffinityParam, count: c_int, flags: c_uint,
        device: CUdevice,
    ) => |call| opening(call, found, device, contexts::create);
    cuda::[cuCtxCreate_v4](
        found: *mut CUcontext, parameters: *mut CUctxCreateParams, flags: c_uint, device: CUdevice,
    ) => |call| opening(call, found, device, contexts::create);
    cuda::[cuCtxDestroy, cuCtxDestroy_v2](context: CUcontext)
        => |call| closing(call, |memory, teardown| contexts::destroy(memory, teardown, context, call.pass));
    cuda::[cuCtxAttach](found: *mut CUcontext, flags: c_uint)
        => |call| creating(call, found, contexts::attach);
    cuda::[cuCtxDetach](context: CUcontext)
        => |call| closing(call, |memory, teardown| contexts::detach(memory, teardown, call.pass, context));
    cuda::[cuDevicePrimaryCtxRetain](found: *mut CUcontext, device: CUdevice)
        => |call| opening(call, found, device, |memory, teardown, gpu, out| {
            primary::retain(memory, teardown, gpu, &|| out.create())
        });
    cuda::[cuDevicePrimaryCtxRelease, cuDevicePrimaryCtxRelease_v2](device: CUdevice)
        => |call| closing(call, |memory, teardown| primary::release(memory, teardown, device, ReleaseKind::Reference, call.pass));
    cuda::[cuDevicePrimaryCtxReset, cuDevicePrimaryCtxReset_v2](device: CUdevice)
        => |call| closing(call, |memory, teardown| primary::release(memory, teardown, device, ReleaseKind::Reset, call.pass));
    cuda::[cuGreenCtxCreate](
        found: *mut CUgreenCtx, resources: CUdevResourceDesc, device: CUdevice, flags: c_uint,
    ) => |call| match resources.is_null() {
        true => call.pass(),
        false => opening(call, found, device, green::create),
    };
    cuda::[cuGreenCtxDestroy](green: CUgreenCtx)
        => |call| closing(call, |memory, teardown| green::destroy(memory, teardown, green, call.pass));
    cuda::[cuCtxSetLimit](which: CUlimit, value: usize)
        => |call| with_memory(call, |memory| limits::set(memory, call.pass, which, value));
}

/// Memory knows when a context goes, and compute has to keep away from it meanwhile.
fn closing(call: Call, hook: impl FnOnce(&Memory, Teardown) -> Status) -> Status {
    limited(call, |Session { memory, compute, .. }| {
        hook(memory, &|contexts, destroy| lifecycle::tear_down(compute, contexts, destroy))
    })
}

/// A context that doesn't fit is destroyed again, so this is [`closing`] too.
///
/// # Safety
/// As for [`creating`].
unsafe fn opening<T>(
    call: Call,
    found: *mut T,
    device: CUdevice,
    hook: fn(&Memory, Teardown, GpuRef, &OutParam) -> Status,
) -> Status {
    let open = |memory: &Memory, out: &OutParam| {
        if memory.gpus.get(device).is_none() {
            if !memory.is_known_to_driver(device)? {
                return call.pass();
            }
            // Before the helper thread starts, so that at exit it is stopped before NVML is torn down.
            nvml::load();
        }
        closing(call, |memory, teardown| hook(memory, teardown, memory.gpu(device)?, out))
    };
    // SAFETY: the caller's promise.
    unsafe { creating(call, found, open) }
}
