//! Plain, pitched and managed memory: the hot path.

use super::ledger::{Charge, Listing};
use super::making::{Making, Output, making};
use super::map::Units;
use super::records::Block;
use super::{
    PAGE_BYTES, SMALL_BYTES, admission, calls, card, contexts, hidden, limited, lock, pools,
    round_up,
};
use crate::Status;
use crate::driver::answered;
use crate::gpu::Gpu;
use crate::loader::hook::Call;
use crate::session::Session;
use gpufrac_driver::cuda::*;
use std::ffi::c_uint;
use std::sync::atomic::Ordering::Relaxed;

hooks! {
    cuda::[cuMemAlloc_v2](found: *mut CUdeviceptr, bytes: usize)
        => |call| making(call, found, |session, it| plain(session, it, &Request::of(bytes as u64)));
    cuda::[cuMemAlloc](found: *mut CUdeviceptr_v1, bytes: c_uint)
        => |call| making(call, found, |session, it| plain(session, it, &Request::of(bytes.into())));
    cuda::[cuMemAllocPitch_v2](
        found: *mut CUdeviceptr, pitch: *mut usize, width: usize, height: usize, element: c_uint,
    ) => |call| making(call, found, |session, it| {
        pitched(session, it, Output::new(pitch), [width as u64, height as u64], element)
    });
    cuda::[cuMemAllocPitch](
        found: *mut CUdeviceptr_v1, pitch: *mut c_uint, width: c_uint, height: c_uint, element: c_uint,
    ) => |call| making(call, found, |session, it| {
        pitched(session, it, Output::new(pitch), [width.into(), height.into()], element)
    });
    cuda::[cuMemAllocManaged](found: *mut CUdeviceptr, bytes: usize, flags: c_uint)
        => |call| making(call, found, |session, it| managed(session, it, bytes as u64, flags));
    cuda::[cuMemFree_v2](address: CUdeviceptr)
        => |call| limited(call, |session| free_any(session, call, address));
    cuda::[cuMemFree](address: CUdeviceptr_v1)
        => |call| limited(call, |session| free_any(session, call, address.into()));
}

struct Request {
    /// The least that the block can take.
    bytes: u64,
    /// Where the driver puts the pitch, and how many rows have it.
    rows: Option<(Output, u64)>,
    /// The header forbids it, so the driver is asked first. It is charged if granted after all.
    is_malformed: bool,
}

impl Request {
    #[inline]
    fn of(bytes: u64) -> Self {
        Self { bytes, rows: None, is_malformed: false }
    }

    /// The GPU to charge. With no context or no size, the driver has its own answer.
    #[inline]
    fn gpu(&self, session: &'static Session) -> Status<Option<&'static Gpu>> {
        let gpu = calls::current_gpu(session)?.filter(|_| self.bytes > 0);
        Ok(gpu.inspect(|gpu| hidden::settle(session, gpu)))
    }
}

#[inline]
fn plain(session: &'static Session, making: &Making, request: &Request) -> Status {
    match request.gpu(session)? {
        Some(gpu) => allocate(session, making, gpu, Listing::Listed, request).map(drop),
        None => making.call.pass(),
    }
}

fn pitched(
    session: &'static Session,
    making: &Making,
    pitch: Option<Output>,
    [width_bytes, height]: [u64; 2],
    element_bytes: c_uint,
) -> Status {
    let (Some(pitch), Some(gpu)) = (pitch, calls::current_gpu(session)?) else {
        return making.call.pass();
    };
    // Rows are padded for textures. What is charged in the end is the driver's own pitch.
    let alignment = calls::attribute(gpu.device, CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT);
    let row_bytes = round_up(width_bytes, answered(alignment)?.unwrap_or(0).max(1));
    let request = Request {
        bytes: row_bytes.saturating_mul(height),
        rows: Some((pitch, height)),
        is_malformed: !matches!(element_bytes, 4 | 8 | 16),
    };
    plain(session, making, &request)
}

/// Charged in full, since any of it may move to the GPU at any time.
fn managed(session: &'static Session, making: &Making, bytes: u64, flags: c_uint) -> Status {
    let is_malformed = !matches!(flags, CU_MEM_ATTACH_GLOBAL | CU_MEM_ATTACH_HOST);
    let request = Request { is_malformed, ..Request::of(bytes) };
    let Some(gpu) = request.gpu(session)? else { return making.call.pass() };
    if let Some(&listing) = gpu.ledger.managed.get() {
        return allocate(session, making, gpu, listing, &request).map(drop);
    }
    // Whether NVML counts it differs between platforms, and a wrong guess would charge it twice.
    let before = hidden::listed_bytes(gpu);
    let address = allocate(session, making, gpu, Listing::Unlisted, &request)?;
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

/// Returns the block's address.
fn allocate(
    session: &'static Session,
    making: &Making,
    gpu: &'static Gpu,
    listing: Listing,
    &Request { bytes, rows, is_malformed }: &Request,
) -> Status<u64> {
    let mut claim = Charge::empty(gpu, listing);
    let most_bytes = round_up(bytes, PAGE_BYTES);
    if let Err(refusal) = claim.try_add(most_bytes)
        && !is_malformed
        && !(refusal.used <= refusal.quota && may_share_a_page(session, gpu, bytes))
    {
        admission::admit_at_last(session, &mut claim, most_bytes, bytes)?;
    }
    let busy = session.memory.activity.begin();
    let address = making.pass().inspect_err(|&error| card::report(session, &claim, error))?;
    let bytes = rows.map_or(bytes, |(pitch, height)| pitch.read().saturating_mul(height));
    let (context, mut records) = contexts::current(session, gpu);
    let cost = records.insert(address, Block { size: Units::holding(bytes), context, listing });
    drop(records);
    let is_covered = cost <= claim.bytes();
    claim.leave(cost);
    drop(busy);
    if !is_covered {
        ratify(session, gpu, address, cost)?;
    }
    Ok(address)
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
            match (ask!(cuMemFree_v2(address)), address.try_into()) {
                // A context of the first version takes only that version's calls.
                (Err(CUDA_ERROR_INVALID_CONTEXT), Ok(narrow)) => ask!(cuMemFree(narrow)),
                (status, _) => status,
            }
        };
        free(session, address, || calls::relaxed(undo));
    })
}

/// `cuMemFree` takes a pool's blocks too.
#[inline]
fn free_any(session: &'static Session, call: &Call, address: u64) -> Status {
    free(session, address, || call.pass())
        .or_else(|| pools::free(session, address, &|| call.pass()))
        .unwrap_or_else(|| call.pass())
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
    if result.is_err() {
        let mut records = lock(&session.memory.records);
        if records.by_id(block.context).is_some() {
            charge.leave(records.insert(address, block));
        }
    } else if is_small && charge.bytes() > 0 && ledger.has_small_arrays.load(Relaxed) {
        hidden::release_page(charge);
    }
    Some(result)
}
