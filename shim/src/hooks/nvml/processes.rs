//! NVML's process lists, cut down to the tenant's processes, each with what it is charged.

use super::lifetime::{if_started, pass_if_started};
use super::view::view_of;
use crate::Status;
use crate::driver::nvml::buffers::{Query, deliver, fetch, read_v1};
use crate::loader::hook::Call;
use crate::session::TenantView;
use gpufrac_driver::nvml::*;
use std::ffi::c_uint;

/// NVML's instance id for a process on a GPU without MIG.
const NO_INSTANCE: c_uint = c_uint::MAX;

/// The hooks share one shape, but each must ask its own export with a buffer of ours.
macro_rules! list_hooks {
    ($($kind:ident $entry:ty: $($name:ident),+;)+) => {
        hooks! {
            $($(nvml::[$name](device: nvmlDevice_t, count: *mut c_uint, entries: *mut $entry) => |call| {
                let query = |count, entries| real!(nvml::$name(device, count, entries));
                answer(Kind::$kind, device, count, entries, call, &query)
            };)+)+
            nvml::[nvmlDeviceGetRunningProcessDetailList](
                device: nvmlDevice_t, list: *mut nvmlProcessDetailList_t,
            ) => |call| details(device, list, call);
        }
    };
}

list_hooks! {
    Compute nvmlProcessInfo_v1_t: nvmlDeviceGetComputeRunningProcesses;
    Compute nvmlProcessInfo_v2_t:
        nvmlDeviceGetComputeRunningProcesses_v2, nvmlDeviceGetComputeRunningProcesses_v3;
    Other nvmlProcessInfo_v1_t:
        nvmlDeviceGetGraphicsRunningProcesses, nvmlDeviceGetMPSComputeRunningProcesses;
    Other nvmlProcessInfo_v2_t:
        nvmlDeviceGetGraphicsRunningProcesses_v2, nvmlDeviceGetGraphicsRunningProcesses_v3,
        nvmlDeviceGetMPSComputeRunningProcesses_v2, nvmlDeviceGetMPSComputeRunningProcesses_v3;
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Compute,
    Other,
}

trait ProcessEntry: Copy + Default {
    /// In the same MIG instance as `neighbour`, if any.
    fn unlisted(pid: u32, neighbour: Option<&Self>) -> Self;
    fn pid(&self) -> u32;
    fn with_bytes(self, bytes: u64) -> Self;
}

macro_rules! entries {
    ($($entry:ident { $($instance:ident),* })+) => {$(
        impl ProcessEntry for $entry {
            #[allow(unused_variables, reason = "the first version names no instance")]
            fn unlisted(pid: u32, neighbour: Option<&Self>) -> Self {
                Self {
                    pid,
                    $($instance: neighbour.map_or(NO_INSTANCE, |it| it.$instance),)*
                    ..Self::default()
                }
            }
            fn pid(&self) -> u32 {
                self.pid
            }
            fn with_bytes(self, bytes: u64) -> Self {
                Self { usedGpuMemory: bytes, ..self }
            }
        }
    )+};
}

entries! {
    nvmlProcessInfo_v1_t {}
    nvmlProcessInfo_v2_t { gpuInstanceId, computeInstanceId }
    nvmlProcessDetail_v1_t { gpuInstanceId, computeInstanceId }
}

/// The table says who computes, so that list is right even where NVML gives the host's PIDs.
fn of_tenant<E: ProcessEntry>(view: &TenantView, kind: Kind, all: Vec<E>) -> Vec<E> {
    let entries = view.processes.iter().filter_map(|process| {
        let listed = all.iter().copied().find(|entry| entry.pid() == process.pid);
        let computes = kind == Kind::Compute && process.held.0 > 0;
        let unlisted = computes.then(|| E::unlisted(process.pid, all.first()));
        Some(listed.or(unlisted)?.with_bytes(process.held.0))
    });
    entries.collect()
}

/// # Safety
/// `count` and `entries` are as NVML demands.
unsafe fn answer<E: ProcessEntry>(
    kind: Kind,
    device: nvmlDevice_t,
    count: *mut c_uint,
    entries: *mut E,
    call: Call,
    query: Query<E>,
) -> Status {
    // SAFETY: the caller's promise.
    if_started(call, &|| unsafe {
        let Some(view) = view_of(device).filter(|_| !count.is_null()) else { return call.pass() };
        // Room without a buffer is for NVML to refuse. It has nowhere to write the others' entries.
        if entries.is_null() && *count > 0 && call.pass() == Err(NVML_ERROR_INVALID_ARGUMENT) {
            return Err(NVML_ERROR_INVALID_ARGUMENT);
        }
        deliver(&of_tenant(&view, kind, fetch(query)?), &mut *count, entries)
    })
}

/// # Safety
/// `list` is as NVML demands.
unsafe fn details(device: nvmlDevice_t, list: *mut nvmlProcessDetailList_t, call: Call) -> Status {
    // SAFETY: the caller's promise, and a query gets a count with room for that many entries.
    unsafe {
        let Some(asked) = read_v1(list) else { return pass_if_started(call) };
        let query = |count: *mut c_uint, entries| {
            let mut ours = nvmlProcessDetailList_t {
                numProcArrayEntries: *count,
                procArray: entries,
                ..asked
            };
            let result = real!(nvml::nvmlDeviceGetRunningProcessDetailList(device, &raw mut ours));
            *count = ours.numProcArrayEntries;
            result
        };
        let kind = match asked.mode {
            NVML_PROCESS_MODE_COMPUTE | NVML_PROCESS_MODE_ALL => Kind::Compute,
            _ => Kind::Other,
        };
        answer(kind, device, &raw mut (*list).numProcArrayEntries, asked.procArray, call, &query)
    }
}
