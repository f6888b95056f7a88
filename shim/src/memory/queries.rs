//! The size of the GPU that a tenant sees.

use super::{admission, calls, hidden, limited};
use crate::Status;
use crate::gpu::{Gpu, Handle, uuid_of};
use crate::nvml::View;
use crate::session::Session;
use gpufrac_driver::cuda::*;
use gpufrac_policy::Bytes;
use std::ffi::c_uint;

hooks! {
    cuda::[cuMemGetInfo_v2](free: *mut usize, total: *mut usize) => |call| limited(&call, |session| {
        call.pass().and_then(|()| shrink_info(session, free.as_mut(), total.as_mut()))
    });
    cuda::[cuMemGetInfo](free: *mut c_uint, total: *mut c_uint) => |call| limited(&call, |session| {
        call.pass().and_then(|()| shrink_info(session, free.as_mut(), total.as_mut()))
    });
    cuda::[cuDeviceTotalMem_v2](total: *mut usize, device: CUdevice)
        => |call| limited(&call, |session| {
            call.pass().map(|()| shrink_total(session, device, total.as_mut()))
        });
    cuda::[cuDeviceTotalMem](total: *mut c_uint, device: CUdevice)
        => |call| limited(&call, |session| {
            call.pass().map(|()| shrink_total(session, device, total.as_mut()))
        });
}

/// A tenant's memory on one GPU, before it is capped by what the card really has free.
#[derive(Clone, Copy)]
pub struct Figures {
    pub total: Bytes,
    pub used: Bytes,
    pub free: Bytes,
}

/// Up to date. `None` in `observe` mode, where a program must size itself as it would without us.
pub fn figures(session: &'static Session, gpu: &'static Gpu) -> Option<Figures> {
    hidden::settle(session, gpu);
    hidden::look_after_unload(session, gpu);
    admission::reread(session, gpu);
    if admission::has_rivals(gpu) {
        gpu.member.reclaim_dead();
    }
    let (used, free) = gpu.member.used_and_free();
    let total = gpu.member.standing().tenant().quota;
    admission::is_enforced(gpu).then_some(Figures { total, used, free })
}

/// Lowers one of the driver's answers to `most`.
fn cap<Size: Copy + Ord + TryFrom<u64>>(answer: Option<&mut Size>, most: Bytes) {
    if let (Some(answer), Ok(most)) = (answer, Size::try_from(most.0)) {
        *answer = most.min(*answer);
    }
}

fn shrink_info<Size: Copy + Ord + TryFrom<u64>>(
    session: &'static Session,
    free: Option<&mut Size>,
    total: Option<&mut Size>,
) -> Status {
    let Some(device) = calls::current_device() else { return Ok(()) };
    if let Some(figures) = figures(session, session.gpu(device)?) {
        cap(free, figures.free);
        cap(total, figures.total);
    }
    Ok(())
}

/// Frameworks ask this of every GPU, so it joins none and fails for none.
fn shrink_total<Size: Copy + Ord + TryFrom<u64>>(
    session: &'static Session,
    device: CUdevice,
    total: Option<&mut Size>,
) {
    let quota = match session.gpus.iter().find(|gpu| gpu.device == device) {
        Some(gpu) => admission::is_enforced(gpu).then(|| gpu.member.standing().tenant().quota),
        None => quota_from_outside(session, device),
    };
    if let Some(quota) = quota {
        cap(total, quota);
    }
}

fn quota_from_outside(session: &'static Session, device: CUdevice) -> Option<Bytes> {
    let handle = Handle::Cuda(device);
    let view = View::new(session, uuid_of(device).ok()?, Some(handle.card()?), handle)?;
    Some(view.figures.total)
}
