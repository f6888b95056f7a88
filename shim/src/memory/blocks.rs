//! Plain, pitched and managed memory: the hot path.

use super::gpu::{Charge, GpuRef, Visibility};
use super::map::Units;
use super::out_param::{OutParam, OutPtr};
use super::records::{Block, Memory};
use super::sizes::{PAGE_BYTES, SMALL_BYTES, round_up};
use super::{admission, calls, full_card, implicit};
use crate::driver::{self, unless_rejected};
use crate::{Status, lock};
use gpufrac_driver::cuda::*;
use std::ffi::c_uint;
use std::sync::atomic::Ordering::Relaxed;

struct Request {
    /// The least that the block can take.
    bytes: u64,
    /// Where the driver puts the pitch, and how many rows have it.
    rows: Option<(OutPtr, u64)>,
    /// The header forbids it, so the driver is asked first. It is charged if granted after all.
    is_malformed: bool,
}

impl Request {
    #[inline]
    fn of(bytes: u64) -> Self {
        Self { bytes, rows: None, is_malformed: false }
    }
}

#[inline]
pub fn plain(memory: &Memory, out: &OutParam, bytes: u64) -> Status {
    let Some(gpu) = memory.current_gpu()? else { return (out.pass)() };
    allocate_reported(memory, gpu, out, &Request::of(bytes))
}

#[inline]
fn allocate_reported(memory: &Memory, gpu: GpuRef, out: &OutParam, request: &Request) -> Status {
    // With no size, the driver has its own answer.
    if request.bytes == 0 {
        return (out.pass)();
    }
    implicit::refresh_if_stale(memory, gpu);
    allocate(memory, out, gpu, Visibility::Reported, request).map(drop)
}

pub fn pitched(
    memory: &Memory,
    out: &OutParam,
    pitch: Option<OutPtr>,
    [width_bytes, height]: [u64; 2],
    element_bytes: c_uint,
) -> Status {
    let (Some(gpu), Some(pitch)) = (memory.current_gpu()?, pitch) else { return (out.pass)() };
    // Rows are padded for textures. What is charged in the end is the driver's own pitch.
    let alignment = driver::attribute(gpu.device, CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT);
    let row_bytes = round_up(width_bytes, unless_rejected(alignment)?.unwrap_or(0).max(1));
    let request = Request {
        bytes: row_bytes.saturating_mul(height),
        rows: Some((pitch, height)),
        is_malformed: !matches!(element_bytes, 4 | 8 | 16),
    };
    allocate_reported(memory, gpu, out, &request)
}

/// Charged in full, since any of it may move to the GPU at any time.
pub fn managed(memory: &Memory, out: &OutParam, bytes: u64, flags: c_uint) -> Status {
    let is_malformed = !matches!(flags, CU_MEM_ATTACH_GLOBAL | CU_MEM_ATTACH_HOST);
    let request = Request { is_malformed, ..Request::of(bytes) };
    let Some(gpu) = memory.current_gpu()?.filter(|_| bytes > 0) else { return (out.pass)() };
    implicit::refresh_if_stale(memory, gpu);
    if let Some(&visibility) = gpu.managed.get() {
        return allocate(memory, out, gpu, visibility, &request).map(drop);
    }
    // Whether NVML counts it differs between platforms, and a wrong guess would charge it twice.
    let before = gpu.nvml.reported_bytes();
    let address = allocate(memory, out, gpu, Visibility::Unreported, &request)?;
    let grown = before.zip(gpu.nvml.reported_bytes()).map(|(old, new)| new.saturating_sub(old));
    let is_reported = grown == Some(round_up(bytes, PAGE_BYTES));
    let visibility = if is_reported { Visibility::Reported } else { Visibility::Unreported };
    if *gpu.managed.get_or_init(|| visibility) == Visibility::Reported {
        let mut records = lock(&memory.records);
        if let Some((block, _unreported)) = records.take(address) {
            let cost = records.insert(address, Block { visibility: Visibility::Reported, ..block });
            Charge::empty(gpu, Visibility::Reported).leave(cost);
        }
    }
    Ok(())
}

/// Returns the block's address.
fn allocate(
    memory: &Memory,
    out: &OutParam,
    gpu: GpuRef,
    visibility: Visibility,
    &Request { bytes, rows, is_malformed }: &Request,
) -> Status<u64> {
    let mut claim = Charge::empty(gpu, visibility);
    let max_bytes = round_up(bytes, PAGE_BYTES);
    if let Err(refusal) = claim.try_add(max_bytes)
        && !is_malformed
        && !(refusal.used <= refusal.quota && may_share_a_page(memory, gpu, bytes))
    {
        admission::admit_slow(memory, &mut claim, max_bytes, bytes)?;
    }
    let busy = memory.in_flight.begin();
    let address = out.create().inspect_err(|&error| full_card::report(&claim, error))?;
    let bytes = rows.map_or(bytes, |(pitch, height)| pitch.read().saturating_mul(height));
    let (context, mut records) = memory.context(gpu);
    let cost = records.insert(address, Block { size: Units::holding(bytes), context, visibility });
    drop(records);
    let is_covered = cost <= claim.bytes();
    claim.leave(cost);
    drop(busy);
    if !is_covered {
        check_or_free(memory, gpu, address, cost)?;
    }
    Ok(address)
}

#[cold]
fn may_share_a_page(memory: &Memory, gpu: GpuRef, bytes: u64) -> bool {
    let (context, records) = memory.context(gpu);
    bytes <= SMALL_BYTES && records.may_have_room(context, Units::holding(bytes))
}

/// The block needed a new page, or a wider pitch, than was claimed for it.
#[cold]
fn check_or_free(memory: &Memory, gpu: GpuRef, address: u64, cost: u64) -> Status {
    admission::check_after(memory, gpu, cost).inspect_err(|_| {
        // SAFETY: the block is ours, since the program is told that it got none.
        let undo = || unsafe {
            match (retry!(cuMemFree_v2(address)), address.try_into()) {
                // A context of the first version takes only that version's calls.
                (Err(CUDA_ERROR_INVALID_CONTEXT), Ok(narrow)) => retry!(cuMemFree(narrow)),
                (status, _) => status,
            }
        };
        free(memory, address, || calls::relaxed(undo));
    })
}

/// `None`, without calling `pass`, if `address` is not a block's.
#[inline(always)]
pub fn free(memory: &Memory, address: u64, pass: impl FnOnce() -> Status) -> Option<Status> {
    let _busy = memory.in_flight.begin();
    let (block, charge) = lock(&memory.records).take(address)?;
    let result = pass();
    let is_small = block.size.bytes() <= SMALL_BYTES;
    if result.is_err() {
        let mut records = lock(&memory.records);
        if records.by_id(block.context).is_some() {
            charge.leave(records.insert(address, block));
        }
    } else if is_small && charge.bytes() > 0 && charge.gpu().has_small_arrays.load(Relaxed) {
        charge.release_page();
    }
    Some(result)
}
