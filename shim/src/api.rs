//! What `include/gpufrac.h` calls: a program's view of its own limits and usage.

use crate::driver::{AnyDevice, card_bytes, is_under_mps, uuid_of};
use crate::gate::{self, Kind};
use crate::session::Session;
use gpufrac_driver::cuda::*;
use gpufrac_policy::swap::Residence;
use gpufrac_policy::{Bytes, Mode, Priority, Share, TenantName};
use gpufrac_table::{Refusal, RefusalCause, TenantSnapshot};
use std::ffi::c_int;
use std::panic::catch_unwind;

/// `enum gpufrac_status`, less success.
enum Failure {
    Unmanaged = 1,
    NoDevice = 2,
    Failed = 3,
    InvalidArgument = 4,
}

/// `struct gpufrac_info`. It has no padding, so every byte that is copied out was written.
#[repr(C)]
struct Info {
    size: u64,
    card_bytes: u64,
    quota_bytes: u64,
    used_bytes: u64,
    process_bytes: u64,
    refusals: u64,
    gpu_time_ns: u64,
    throttled_ns: u64,
    share: f64,
    limit: f64,
    priority: i32,
    is_observing: i32,
    tenant: [u8; TenantName::MAX_BYTES + 8],
    is_swappable: i32,
    is_swapped_out: i32,
    swapped_out_bytes: u64,
    swap_outs: u64,
    swap_ins: u64,
    swap_time_ns: u64,
    refusal: LastRefusal,
}

/// The fields whose names begin with `refusal_`.
#[repr(C)]
#[derive(Default)]
struct LastRefusal {
    cause: i32,
    source: i32,
    bytes: u64,
    used_bytes: u64,
    limit_bytes: u64,
}

impl LastRefusal {
    fn new(refusal: Option<Refusal>) -> Self {
        let Some(Refusal { cause, requested, used, limit }) = refusal else {
            return Self { cause: 1, ..Self::default() };
        };
        Self {
            cause: match cause {
                RefusalCause::Quota(_) => 2,
                RefusalCause::Subtenant => 3,
                RefusalCause::Grants => 4,
                RefusalCause::Card => 5,
            },
            source: cause.source().map_or(0, |source| source as i32 + 1),
            bytes: requested.0,
            used_bytes: used.0,
            limit_bytes: limit.0,
        }
    }
}

/// Fills as much of `info` as both sides know, so that either may be the newer.
///
/// # Safety
/// `info` is null or points to `size` writable bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn gpufrac_query_sized(device: c_int, info: *mut u8, size: usize) -> c_int {
    if info.is_null() || size < size_of::<u64>() {
        return Failure::InvalidArgument as c_int;
    }
    // SAFETY: the caller's promise.
    unsafe { info.write_bytes(0, size) };
    let known = size.min(size_of::<Info>());
    match catch_unwind(|| query(device)).unwrap_or(Err(Failure::Failed)) {
        Ok(found) => {
            let found = Info { size: known as u64, ..found };
            // SAFETY: both are at least `known` bytes long.
            unsafe { info.copy_from_nonoverlapping((&raw const found).cast(), known) };
            0
        }
        Err(failure) => failure as c_int,
    }
}

/// Once the process has joined the GPU, this calls neither CUDA nor NVML. Both would block while it
/// is swapped out.
fn query(device: CUdevice) -> Result<Info, Failure> {
    let Session { tenancy, .. } =
        Session::get().map_err(|_| Failure::Failed)?.ok_or(Failure::Unmanaged)?;
    let joined = tenancy.gpus.get(device);
    let entry = (joined.is_none() && gate::is_present()).then(|| gate::enter(Kind::Light));
    if entry.as_ref().is_some_and(|entry| entry.answer().is_some()) {
        return Err(Failure::NoDevice);
    }
    let (uuid, card, is_under_mps) = match joined {
        Some(gpu) => (gpu.uuid, gpu.card, gpu.is_under_mps),
        None => {
            let found = uuid_of(device).ok().zip(card_bytes(device).ok());
            let (uuid, card) = found.ok_or(Failure::NoDevice)?;
            (uuid, card, is_under_mps(device))
        }
    };
    let failed = |error| {
        log_once!(Error, "{error}");
        Failure::Failed
    };
    let folder = tenancy.folder_of(uuid);
    let grants = folder.grants().map_err(failed)?.unwrap_or_default();
    let ours = match joined {
        Some(gpu) => Some(gpu.member.declaration().clone()),
        None => tenancy.declaration_on(uuid, AnyDevice::Cuda(device), &grants),
    };
    let ours = ours.ok_or(Failure::NoDevice)?;
    let snapshot = folder.snapshot(uuid, Some(card), &grants, Some(&ours)).map_err(failed)?;
    let TenantSnapshot { tenant, used, gpu_time_ns, throttled_ns, processes, .. } =
        snapshot.tenants.into_iter().next().ok_or(Failure::Failed)?;
    let totals = snapshot.accounts.get(&tenant.key).copied().unwrap_or_default();
    let swapped_out = processes.iter().filter(|it| it.swap.residence == Residence::SwappedOut);

    // A member has the last word: it keeps to a grant that has since vanished from the folder.
    let tenant = joined.map_or(tenant, |gpu| gpu.member.roster_snapshot().tenant().clone());
    let is_metered = tenant.limits.is_metered() && !is_under_mps;
    let mut name = [0; TenantName::MAX_BYTES + 8];
    name[..tenant.name.as_str().len()].copy_from_slice(tenant.name.as_str().as_bytes());
    Ok(Info {
        size: 0,
        card_bytes: card.0,
        quota_bytes: tenant.quota.0,
        used_bytes: used.0,
        process_bytes: joined.map_or(0, |gpu| gpu.member.held().0),
        refusals: processes.iter().fold(0, |sum, process| sum.saturating_add(process.refusals)),
        gpu_time_ns,
        throttled_ns,
        share: if is_metered { tenant.entitled } else { Share::NONE }.as_f64(),
        limit: tenant.limits.limit().filter(|_| is_metered).unwrap_or(Share::WHOLE).as_f64(),
        priority: match tenant.limits.priority() {
            Priority::Low => -1,
            Priority::Normal => 0,
            Priority::High => 1,
        },
        is_observing: (tenant.limits.mode() == Mode::Observe).into(),
        tenant: name,
        is_swappable: tenant.limits.is_swappable().into(),
        is_swapped_out: joined
            .is_some_and(|gpu| gpu.member.swap_status().residence == Residence::SwappedOut)
            .into(),
        swapped_out_bytes: swapped_out.map(|it| it.held).sum::<Bytes>().0,
        swap_outs: totals.swap_outs,
        swap_ins: totals.swap_ins,
        swap_time_ns: totals.swap_ns,
        refusal: LastRefusal::new(joined.and_then(|gpu| gpu.member.last_refusal())),
    })
}
