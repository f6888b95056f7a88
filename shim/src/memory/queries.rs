//! The size of the GPU that a tenant sees.

use super::making::Output;
use super::{admission, calls, hidden, limited};
use crate::Status;
use crate::driver::answered;
use crate::gpu::{Gpu, Handle, card_bytes, uuid_of};
use crate::loader::hook::Call;
use crate::nvml::View;
use crate::session::Session;
use gpufrac_driver::cuda::*;
use gpufrac_policy::Bytes;
use std::ffi::c_uint;

hooks! {
    cuda::[cuMemGetInfo_v2](free: *mut usize, total: *mut usize)
        => |call| limited(call, |session| get_info(session, call, Output::new(free), Output::new(total)));
    cuda::[cuMemGetInfo](free: *mut c_uint, total: *mut c_uint)
        => |call| limited(call, |session| get_info(session, call, Output::new(free), Output::new(total)));
    cuda::[cuDeviceTotalMem_v2](total: *mut usize, device: CUdevice)
        => |call| limited(call, |session| get_total(session, call, Output::new(total), device));
    cuda::[cuDeviceTotalMem](total: *mut c_uint, device: CUdevice)
        => |call| limited(call, |session| get_total(session, call, Output::new(total), device));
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
    hidden::look_before_query(session, gpu);
    admission::reread(session, gpu);
    if admission::has_rivals(gpu) {
        gpu.member.reclaim_dead();
    }
    let (used, free) = gpu.member.used_and_free();
    let total = gpu.member.roster_snapshot().tenant().quota;
    admission::is_enforced(gpu).then_some(Figures { total, used, free })
}

/// Lowers one of the driver's answers to `most`.
fn cap(answer: Option<Output>, most: Bytes) {
    answer.inspect(|answer| answer.write(answer.read().min(most.0)));
}

fn get_info(
    session: &'static Session,
    call: &Call,
    free: Option<Output>,
    total: Option<Output>,
) -> Status {
    call.pass()?;
    if let Some(figures) = calls::current_gpu(session)?.and_then(|gpu| figures(session, gpu)) {
        cap(free, figures.free);
        cap(total, figures.total);
    }
    Ok(())
}

/// Frameworks ask this of every GPU, so it joins none, and answers for those that it may not use.
fn get_total(
    session: &'static Session,
    call: &Call,
    total: Option<Output>,
    device: CUdevice,
) -> Status {
    call.pass()?;
    let quota = match session.gpus.get(device) {
        Some(gpu) => {
            admission::is_enforced(gpu).then(|| gpu.member.roster_snapshot().tenant().quota)
        }
        None => answered(quota_from_outside(session, device))?.flatten(),
    };
    quota.inspect(|&quota| cap(total, quota));
    Ok(())
}

fn quota_from_outside(session: &'static Session, device: CUdevice) -> Status<Option<Bytes>> {
    let (uuid, card) = (uuid_of(device)?, card_bytes(device)?);
    Ok(View::new(session, uuid, Some(card), Handle::Cuda(device)).map(|view| view.figures.total))
}
