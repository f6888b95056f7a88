//! The program's calls that start and stop NVML.
//!
//! NVML counts initialisations. Starting it takes milliseconds, so a process with a context keeps
//! one of its own, and the hooks here stop the program's shutdowns from using that one up.

use crate::driver::nvml;
use crate::driver::nvml::reentry::ReentryGuard;
use crate::loader::hook::Call;
use crate::session::Session;
use crate::{Status, gate};
use gpufrac_driver::nvml::*;
use std::ffi::{c_char, c_uint};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

// Not part of the session, because NVML's own count survives a fork too.
static PROGRAM_INITS: AtomicU64 = AtomicU64::new(0);

hooks! {
    nvml::[nvmlInit, nvmlInit_v2]() => |call| init(call);
    nvml::[nvmlInitWithFlags](flags: c_uint) => |call| init(call);
    nvml::[nvmlShutdown]() => |call| shut_down(call);
    nvml::[nvmlDeviceGetCount, nvmlDeviceGetCount_v2](count: *mut c_uint)
        => |call| pass_if_started(call);
    nvml::[nvmlDeviceGetHandleByIndex, nvmlDeviceGetHandleByIndex_v2](
        index: c_uint, device: *mut nvmlDevice_t,
    ) => |call| pass_if_started(call);
    nvml::[
        nvmlDeviceGetHandleByUUID, nvmlDeviceGetHandleBySerial, nvmlDeviceGetHandleByPciBusId,
        nvmlDeviceGetHandleByPciBusId_v2,
    ](name: *const c_char, device: *mut nvmlDevice_t) => |call| pass_if_started(call);
    nvml::[nvmlDeviceGetHandleByUUIDV](uuid: *const nvmlUUID_t, device: *mut nvmlDevice_t)
        => |call| pass_if_started(call);
    nvml::[nvmlSystemGetDriverVersion](version: *mut c_char, length: c_uint)
        => |call| pass_if_started(call);
}

/// Runs `hook` unless NVML is up for our sake alone. The queries that we hook go through this, as
/// does each way to look up a GPU, which is how a program learns that it has to initialise. Other
/// functions go on working with an old handle, as they do while any other library keeps NVML up.
pub(super) fn if_started(call: Call, hook: &dyn Fn() -> Status) -> Status {
    if_outermost(call, &|| refuse_if_ours_alone().and_then(|()| hook()))
}

pub(super) fn pass_if_started(call: Call) -> Status {
    if_started(call, &|| call.pass())
}

fn refuse_if_ours_alone() -> Status {
    let is_ours_alone = nvml::is_held() && PROGRAM_INITS.load(SeqCst) == 0;
    if is_ours_alone { Err(NVML_ERROR_UNINITIALIZED) } else { Ok(()) }
}

fn init(call: Call) -> Status {
    if_outermost(call, &|| {
        _ = Session::get();
        call.pass().map(|()| _ = PROGRAM_INITS.fetch_add(1, SeqCst))
    })
}

fn shut_down(call: Call) -> Status {
    let one_less = |count: u64| count.checked_sub(1);
    if_outermost(call, &|| match PROGRAM_INITS.fetch_update(SeqCst, SeqCst, one_less) {
        // It may have been started while the process was swapped out, without NVML's knowing.
        Ok(_) if gate::is_present() && nvml::is_held() => Ok(()),
        Ok(_) => call.pass().inspect_err(|_| _ = PROGRAM_INITS.fetch_add(1, SeqCst)),
        Err(_) => refuse_if_ours_alone().and_then(|()| call.pass()),
    })
}

/// Runs `hook` if `call` is the program's own.
fn if_outermost(call: Call, hook: &dyn Fn() -> Status) -> Status {
    let inside = ReentryGuard::enter();
    if inside.was_inside { call.pass() } else { hook() }
}
