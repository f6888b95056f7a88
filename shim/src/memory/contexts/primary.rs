//! Primary contexts. The driver counts references that we never see, so it is asked whether one lives.

use super::lifetime::{Teardown, close, open};
use crate::driver::or_if_absent;
use crate::memory::gpu::GpuRef;
use crate::memory::records::{Memory, RecordId};
use crate::{Pass, Status, lock};
use gpufrac_driver::cuda::*;

/// `pass` gives the context's handle.
pub fn retain(memory: &Memory, teardown: Teardown, gpu: GpuRef, pass: Pass<u64>) -> Status {
    match known_on(memory, gpu.device) {
        Some(_) => pass().map(drop),
        None => open(memory, gpu, true, pass, |_| release_own(memory, teardown, gpu.device)),
    }
}

/// The record of `device`'s primary context, and its handles: its own, then its green contexts'.
fn known_on(memory: &Memory, device: CUdevice) -> Option<(RecordId, Vec<CUcontext>)> {
    let mut records = lock(&memory.records);
    let primary = records.primary(memory.gpus.get(device)?)?;
    let handles = [&primary.handle].into_iter().chain(&primary.greens);
    Some((primary.id, handles.map(|&handle| handle as CUcontext).collect()))
}

/// Drops a reference that the program doesn't know of.
pub fn release_own(memory: &Memory, teardown: Teardown, device: CUdevice) -> Status {
    // SAFETY: both take an integer.
    release(memory, teardown, device, ReleaseKind::Reference, &|| unsafe {
        or_if_absent(real!(cuda::cuDevicePrimaryCtxRelease_v2(device)), || {
            real!(cuda::cuDevicePrimaryCtxRelease(device))
        })
    })
}

#[derive(PartialEq)]
pub enum ReleaseKind {
    /// It destroys the context, whoever else has a reference.
    Reset,
    Reference,
}

#[derive(Clone, Copy)]
enum PrimaryState {
    Inactive,
    /// With its serial number, which shows a context that another thread has started afresh.
    Active(u64),
    /// The driver won't say, so whatever is charged stays charged.
    Unknown,
}

impl PrimaryState {
    fn of(device: CUdevice, context: CUcontext) -> Self {
        let (mut flags, mut is_active, mut serial) = (0, 0, 0);
        // SAFETY: they write integers, and the handle is used only while its context is active.
        unsafe {
            match retry!(cuDevicePrimaryCtxGetState(device, &raw mut flags, &raw mut is_active)) {
                Ok(()) if is_active == 0 => Self::Inactive,
                Ok(()) if retry!(cuCtxGetId(context, &raw mut serial)).is_ok() => {
                    Self::Active(serial)
                }
                _ => Self::Unknown,
            }
        }
    }
}

pub fn release(
    memory: &Memory,
    teardown: Teardown,
    device: CUdevice,
    kind: ReleaseKind,
    pass: Pass,
) -> Status {
    let Some((id, handles)) = known_on(memory, device) else { return pass() };
    let before = PrimaryState::of(device, handles[0]);
    // A call that ends the context may still report an error of the work that ran in it.
    let has_ended = |status: Status| match (before, PrimaryState::of(device, handles[0])) {
        (PrimaryState::Inactive, _) => status.is_ok(),
        (_, PrimaryState::Inactive) => true,
        (PrimaryState::Active(old), PrimaryState::Active(new)) if old != new => true,
        _ => kind == ReleaseKind::Reset && status.is_ok(),
    };
    close(memory, teardown, &handles, Some(id), pass, &has_ended)
}
