//! The size of the GPU that a tenant sees.

use super::prologue::{limited, with_memory};
use crate::driver::{AnyDevice, card_bytes, unless_rejected, uuid_of};
use crate::loader::hook::Call;
use crate::memory::{self, Memory, OutPtr};
use crate::session::{Session, TenantView};
use crate::{Status, gate};
use gpufrac_driver::cuda::*;
use gpufrac_policy::Bytes;
use std::ffi::c_uint;

hooks! {
    cuda::[cuMemGetInfo_v2](free: *mut usize, total: *mut usize)
        => |call| with_memory(call, |memory| get_info(memory, call, [OutPtr::new(free), OutPtr::new(total)]));
    cuda::[cuMemGetInfo](free: *mut c_uint, total: *mut c_uint)
        => |call| with_memory(call, |memory| get_info(memory, call, [OutPtr::new(free), OutPtr::new(total)]));
    cuda::[cuDeviceTotalMem_v2](total: *mut usize, device: CUdevice)
        => |call| limited(call, |session| get_total(session, call, OutPtr::new(total), device));
    cuda::[cuDeviceTotalMem](total: *mut c_uint, device: CUdevice)
        => |call| limited(call, |session| get_total(session, call, OutPtr::new(total), device));
}

/// Lowers one of the driver's answers to `max`.
fn cap(answer: Option<OutPtr>, max: Bytes) {
    answer.inspect(|answer| answer.write(answer.read().min(max.0)));
}

fn get_info(memory: &Memory, call: Call, [free, total]: [Option<OutPtr>; 2]) -> Status {
    call.pass()?;
    // A process that is swapped out has one GPU, and the driver hasn't been asked.
    let away_from = memory.gpus.iter().next().filter(|_| gate::is_away());
    if let Some(gpu) = away_from {
        free.inspect(|free| free.write(gpu.card.saturating_sub(gpu.member.held_by_all()).0));
        total.inspect(|total| total.write(gpu.card.0));
    }
    let gpu = if away_from.is_some() { away_from } else { memory.current_gpu()? };
    if let Some(info) = gpu.and_then(|gpu| memory::info(memory, gpu)) {
        free.inspect(|free| free.write(info.free_of(free.read())));
        cap(total, info.total);
    }
    Ok(())
}

/// Frameworks ask this of every GPU, so it joins none, and answers for those that it may not use.
fn get_total(session: &Session, call: Call, total: Option<OutPtr>, device: CUdevice) -> Status {
    call.pass()?;
    let quota = match session.memory.gpus.get(device) {
        Some(gpu) => gpu.is_enforced().then(|| gpu.member.roster_snapshot().tenant().quota),
        None => unless_rejected(quota_from_outside(session, device))?.flatten(),
    };
    quota.inspect(|&quota| cap(total, quota));
    Ok(())
}

fn quota_from_outside(session: &Session, device: CUdevice) -> Status<Option<Bytes>> {
    let (uuid, card) = (uuid_of(device)?, card_bytes(device)?);
    Ok(TenantView::new(&session.tenancy, uuid, Some(card), AnyDevice::Cuda(device))
        .map(|view| view.info.total))
}
