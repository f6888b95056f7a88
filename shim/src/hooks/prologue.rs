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
    limited(call, |session| hook(&session.memory, &session.join()))
}

/// For a call that takes memory from the GPU of the thread's context.
#[inline(always)]
pub fn on_gpu(call: Call, hook: impl FnOnce(&Memory, GpuRef) -> Status) -> Status {
    limited(call, |session| {
        session.current_gpu()?.map_or_else(call.pass, |gpu| hook(&session.memory, gpu))
    })
}

/// As [`limited`], for a call that creates something.
///
/// # Safety
/// `found` is what the program passed in `call` for the handle or address.
#[inline(always)]
pub unsafe fn creating<T>(
    call: Call,
    found: *mut T,
    hook: impl FnOnce(&'static Session, &OutParam) -> Status,
) -> Status {
    // SAFETY: the caller's promise.
    let Some(found) = (unsafe { OutPtr::new(found) }) else { return call.pass() };
    limited(call, |session| OutParam::with(call.pass, found, |out| hook(session, out)))
}
