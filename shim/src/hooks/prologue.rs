//! How hooks begin: each of these finds something, or else just passes the program's call on.

use crate::Status;
use crate::loader::hook::Call;
use crate::memory::{Memory, OutParam, OutPtr};
use crate::session::Session;

/// Runs `hook` unless the shim is inert.
#[inline(always)]
pub fn limited(call: Call, hook: impl FnOnce(&'static Session) -> Status) -> Status {
    Session::get()?.map_or_else(call.pass, hook)
}

/// As [`limited`], for a call that concerns only memory.
#[inline(always)]
pub fn with_memory(call: Call, hook: impl FnOnce(&Memory) -> Status) -> Status {
    limited(call, |session| hook(&session.memory))
}

/// As [`with_memory`], for a call that creates something.
///
/// # Safety
/// `found` is what the program passed in `call` for the handle or address.
#[inline(always)]
pub unsafe fn creating<T>(
    call: Call,
    found: *mut T,
    hook: impl FnOnce(&Memory, &OutParam) -> Status,
) -> Status {
    // SAFETY: the caller's promise.
    let Some(found) = (unsafe { OutPtr::new(found) }) else { return call.pass() };
    with_memory(call, |memory| OutParam::with(call.pass, found, |out| hook(memory, out)))
}
