//! Plain, pitched and managed memory: the hot path.

use super::ledger::{Charge, Listing};
use super::map::Units;
use super::records::Block;
use super::{
    PAGE_BYTES, SMALL_BYTES, admission, calls, contexts, hidden, limited, lock, pools, round_up,
};
use crate::Status;
use crate::gpu::Gpu;
use crate::session::Session;
use gpufrac_driver::cuda::*;
use std::ffi::c_uint;
use std::sync::atomic::Ordering::Relaxed;

/// A row of pitched memory is padded to this at least. The driver's answer is what gets charged.
const LEAST_PITCH_BYTES: u64 = 256;

hooks! {
    cuda::[cuMemAlloc_v2](found: *mut CUdeviceptr, bytes: usize) => |call| limited(&call, |session| {
        plain(session, bytes as u64, || call.pass(), || (*found, bytes as u64))
    });
    cuda::[cuMemAlloc](found: *mut CUdeviceptr_v1, bytes: c_uint) => |call| limited(&call, |session| {
        plain(session, bytes.into(), || call.pass(), || ((*found).into(), bytes.into()))
    });
    cuda::[cuMemAllocPitch_v2](
        found: *mut CUdeviceptr, pitch: *mut usize, width: usize, height: usize, element: c_uint,
    ) => |call| limited(&call, |session| {
        let granted = || (*found, (*pitch as u64).saturating_mul(height as u64));
        plain(session, least_pitched(width as u64, height as u64), || call.pass(), granted)
    });
    cuda::[cuMemAllocPitch](
        found: *mut CUdeviceptr_v1, pitch: *mut c_uint, width: c_uint, height: c_uint, element: c_uint,
    ) => |call| limited(&call, |session| {
        let granted = || ((*found).into(), u64::from(*pitch) * u64::from(height));
        plain(session, least_pitched(width.into(), height.into()), || call.pass(), granted)
    });
    cuda::[cuMemAllocManaged](found: *mut CUdeviceptr, bytes: usize, flags: c_uint)
        => |call| limited(&call, |session| {
            managed(session, bytes as u64, || call.pass(), || (*found, bytes as u64))
        });
    cuda::[cuMemFree_v2](address: CUdeviceptr) => |call| limited(&call, |session| {
        free(session, address, || call.pass())
            .or_else(|| pools::free(session, address, || call.pass()))
            .unwrap_or_else(|| call.pass())
    });
    cuda::[cuMemFree](address: CUdeviceptr_v1) => |call| limited(&call, |session| {
        free(session, address.into(), || call.pass()).unwrap_or_else(|| call.pass())
    });
}

fn least_pitched(width_bytes: u64, height: u64) -> u64 {
    round_up(width_bytes, LEAST_PITCH_BYTES).saturating_mul(height)
}

/// `granted` gives the block's address and size, once `pass` has succeeded.
#[inline]
fn plain(
    session: &'static Session,
    bytes: u64,
    pass: impl FnOnce() -> Status,
    granted: impl FnOnce() -> (u64, u64),
) -> Status {
    // With no context or no size, the driver has its own answer.
    let Some(device) = calls::current_device().filter(|_| bytes > 0) else { return pass() };
    let gpu = session.gpu(device)?;
    hidden::settle(session, gpu);
    allocate(session, gpu, Listing::Listed, bytes, pass, granted)
}

/// Charged in full, since any of it may move to the GPU at any time.
fn managed(
    session: &'static Session,
    bytes: u64,
    pass: impl FnOnce() -> Status,
    granted: impl FnOnce() -> (u64, u64),
) -> Status {
    let Some(device) = calls::current_device().filter(|_| bytes > 0) else { return pass() };
    let gpu = session.gpu(device)?;
    hidden::settle(session, gpu);
    if let Some(&listing) = gpu.ledger.managed.get() {
        return allocate(session, gpu, listing, bytes, pass, granted);
    }
    // Whether NVML counts it differs between platforms, and a wrong guess would charge it twice.
    let before = hidden::listed_bytes(gpu);
    let mut address = 0;
    let granted = || Some(granted()).inspect(|found| address = found.0).unwrap_or_default();
    allocate(session, gpu, Listing::Unlisted, bytes, pass, granted)?;
    let grown = before.zip(hidden::listed_bytes(gpu)).map(|(old, new)| new.saturating_sub(old));
    let is_listed = grown == Some(round_up(bytes, PAGE_BYTES));
    let listing = if is_listed { Listing::Listed } else { Listing::Unlisted };
    if *gpu.ledger.managed.get_or_init(|| listing) == Listing::Listed {
        let mut records = lock(&session.memory.records);
        if let Some((block, _unlisted)) = records.take(address) {
            let cost = records.insert(address, Block { listing: Listing::Listed, ..block });
            Charge::empty(gpu, Listing::Listed).leave(cost);
        }
    }
    Ok(())
}

#[inline]
fn allocate(
    session: &'static Session,
    gpu: &'static Gpu,
    listing: Listing,
    bytes: u64,
    pass: impl FnOnce() -> Status,
    granted: impl FnOnce() -> (u64, u64),
) -> Status {
    let mut claim = Charge::empty(gpu, listing);
    let most_bytes = round_up(bytes, PAGE_BYTES);
    if let Err(refusal) = claim.try_add(most_bytes)
        && !(refusal.used <= refusal.quota && may_share_a_page(session, gpu, bytes))
    {
        admission::admit_at_last(session, &mut claim, most_bytes, bytes)?;
    }
    let busy = session.memory.activity.begin();
    pass()?;
    let (address, bytes) = granted();
    let (context, mut records) = contexts::current(session, gpu);
    let cost = records.insert(address, Block { size: Units::holding(bytes), context, listing });
    drop(records);
    let is_covered = cost <= claim.bytes();
    claim.leave(cost);
    drop(busy);
    if is_covered { Ok(()) } else { ratify(session, gpu, address, cost) }
}

#[cold]
fn may_share_a_page(session: &'static Session, gpu: &'static Gpu, bytes: u64) -> bool {
    let (context, records) = contexts::current(session, gpu);
    bytes <= SMALL_BYTES && records.may_have_room(context, Units::holding(bytes))
}

/// The block needed a new page, or a wider pitch, than was claimed for it.
#[cold]
fn ratify(session: &'static Session, gpu: &'static Gpu, address: u64, cost: u64) -> Status {
    admission::ratify(session, gpu, cost).inspect_err(|_| {
        // SAFETY: the block is ours, since the program is told that it got none.
        let undo = || unsafe {
            real!(cuda::cuMemFree_v2(address))
                .or_else(|error| real!(cuda::cuMemFree(address.try_into().map_err(|_| error)?)))
        };
        free(session, address, || calls::relaxed(undo));
    })
}

/// `None`, without calling `pass`, if `address` is not a block's.
#[inline]
pub fn free(
    session: &'static Session,
    address: u64,
    pass: impl FnOnce() -> Status,
) -> Option<Status> {
    let _busy = session.memory.activity.begin();
    let (block, charge) = lock(&session.memory.records).take(address)?;
    let result = pass();
    let (ledger, is_small) = (&charge.gpu().ledger, block.size.bytes() <= SMALL_BYTES);
    if is_small && charge.bytes() > 0 && ledger.has_small_arrays.load(Relaxed) {
        ledger.hidden.mark_stale();
    }
    if result.is_err() {
        let mut records = lock(&session.memory.records);
        if records.contexts.iter().any(|context| context.id == block.context) {
            charge.leave(records.insert(address, block));
        }
    }
    Some(result)
}
