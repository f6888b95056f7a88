//! How hooks begin: each of these finds something, or else just passes the program's call on.

use crate::Status;
use crate::loader::hook::Call;
use crate::memory::{GpuRef, Join, Memory, OutParam, OutPtr};
use crate::session::Session;

/// Runs `hook` unless the shim is inert.
#[inline(always)]
pub fn limited(call: Call, hook: impl FnOnce(&'static Session) -> Status) -> Status {
    Session::get()?.map_or_else(call.pass, hook)
}

/// For a call that learns of its GPUs on the way.
#[inline(always)]
pub fn joining(call: Call, hook: impl FnOnce(&Memory, Join) -> Status) -> Status {
    limited(call, |session| hook(&session.memory, &|device| session.gpu_memory(device)))
}

/// For a call that takes memory from the GPU of the thread's context.
#[inline(always)]
pub fn on_gpu(call: Call, hook: impl FnOnce(&Memory, GpuRef) -> Status) -> Status {
    limited(call, |session| {
        session.current_gpu()?.map_or_else(call.pass, |gpu| hook(&session.memory, gpu))
    })
}

/// For a call that creates something.
///
/// # Safety
/// `found` is what the program passed in `call` for the handle or address.
#[inline(always)]
pub unsafe fn creating<T>(
    call: Call,
    found: *mut T,
    hook: impl FnOnce(&OutParam) -> Status,
) -> Status {
    // SAFETY: the caller's promise.
    unsafe { OutPtr::new(found) }
        .map_or_else(call.pass, |found| OutParam::with(call.pass, found, hook))
}
