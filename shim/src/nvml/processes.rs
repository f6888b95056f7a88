//! NVML's process lists, cut down to the tenant's processes, each with what it is charged.

use super::View;
use super::client::{fetch, if_started};
use crate::Status;
use gpufrac_driver::nvml::*;
use std::ffi::c_uint;

/// NVML's instance id for a process on a GPU without MIG.
const NO_INSTANCE: c_uint = c_uint::MAX;
/// The `mode` of a detail list that asks for compute processes.
const COMPUTE_MODE: c_uint = 0;

/// The hooks share one shape, but each must ask its own export with a buffer of ours.
macro_rules! list_hooks {
    ($($kind:ident $entry:ty: $($name:ident),+;)+) => {
        hooks! {
            $($(nvml::[$name](device: nvmlDevice_t, count: *mut c_uint, entries: *mut $entry) => |call| if_started(|| {
                let Some(view) = View::of(device).filter(|_| !count.is_null()) else { return call.pass() };
                let all = fetch(|count, entries| real!(nvml::$name(device, count, entries)))?;
                deliver(&of_tenant(&view, Kind::$kind, all), &mut *count, entries)
            });)+)+
            nvml::[nvmlDeviceGetRunningProcessDetailList](
                device: nvmlDevice_t, list: *mut nvmlProcessDetailList_t,
            ) => |call| if_started(|| match (View::of(device), list.as_mut()) {
                (Some(view), Some(list)) => details(&view, device, list),
                _ => call.pass(),
            });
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

#[derive(PartialEq)]
enum Kind {
    Compute,
    Other,
}

trait Entry: Copy {
    fn unlisted(pid: u32) -> Self;
    fn pid(&self) -> u32;
    fn with_bytes(self, bytes: u64) -> Self;
}

macro_rules! entries {
    ($($entry:ident { $($instance:ident),* })+) => {$(
        impl Entry for $entry {
            fn unlisted(pid: u32) -> Self {
                Self { pid, $($instance: NO_INSTANCE,)* ..Self::default() }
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
fn of_tenant<E: Entry>(view: &View, kind: Kind, all: Vec<E>) -> Vec<E> {
    let entries = view.processes.iter().filter_map(|process| {
        let listed = all.iter().copied().find(|entry| entry.pid() == process.pid);
        let computes = kind == Kind::Compute && process.held.0 > 0;
        Some(listed.or(computes.then(|| E::unlisted(process.pid)))?.with_bytes(process.held.0))
    });
    entries.collect()
}

/// Answers a list query as NVML does: with the count, and the entries if there is room for all.
///
/// # Safety
/// `entries` is null or has room for `count`.
pub(super) unsafe fn deliver<E: Copy>(found: &[E], count: &mut c_uint, entries: *mut E) -> Status {
    let room = std::mem::replace(count, found.len().try_into().unwrap_or(c_uint::MAX));
    match found.len() {
        0 => Ok(()),
        needed if needed > room as usize || entries.is_null() => Err(NVML_ERROR_INSUFFICIENT_SIZE),
        needed => {
            // SAFETY: the caller's promise.
            unsafe { entries.copy_from_nonoverlapping(found.as_ptr(), needed) };
            Ok(())
        }
    }
}

/// # Safety
/// `list` is as NVML demands.
unsafe fn details(view: &View, device: nvmlDevice_t, list: &mut nvmlProcessDetailList_t) -> Status {
    // SAFETY: `fetch` passes a count and room for that many entries.
    let all = fetch(|count, entries| unsafe {
        let mut ours =
            nvmlProcessDetailList_t { numProcArrayEntries: *count, procArray: entries, ..*list };
        let result = real!(nvml::nvmlDeviceGetRunningProcessDetailList(device, &raw mut ours));
        *count = ours.numProcArrayEntries;
        result
    })?;
    let kind = if list.mode == COMPUTE_MODE { Kind::Compute } else { Kind::Other };
    // SAFETY: the caller's promise.
    unsafe { deliver(&of_tenant(view, kind, all), &mut list.numProcArrayEntries, list.procArray) }
}
