//! Local memory: a stack for each thread that the GPU can hold at once.
//!
//! A context has one such allocation. The driver grows it, and raises the stack limit, when a
//! kernel's frame doesn't fit. A launch can't be taken back, so the growth is claimed beforehand.

use super::gpu::{Charge, GpuRef, Visibility};
use super::records::{Frame, InFlightGuard, Memory};
use super::sizes::PAGE_BYTES;
use super::{admission, calls, full_card, implicit, modules};
use crate::driver::{ContextGuard, unless_rejected};
use crate::{Pass, Status, lock};
use gpufrac_driver::cuda::*;
use std::cmp::Reverse;
use std::ptr::null_mut;

/// A new context's stack limit. Its own cost covers frames up to this size.
const DEFAULT_STACK_BYTES: u64 = 1 << 10;
/// The driver rejects a larger frame, whatever room there is.
const MAX_FRAME_BYTES: u64 = 512 << 10;

/// `function` is one that the program is passing to the driver, to run in `context`. If it is a
/// `CUkernel` this loads it there, and fails if its code passes the quota.
pub fn frame_of(
    memory: &Memory,
    context: CUcontext,
    function: CUfunction,
) -> Status<Option<Frame>> {
    let size_of = |function| {
        let (mut bytes, which) = (0, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES);
        // SAFETY: the handle is the program's or the driver's, and it writes one integer.
        unsafe { retry!(cuFuncGetAttribute(&raw mut bytes, which, function)) }.map(|()| bytes)
    };
    let size_as_kernel = || {
        let mut loaded = null_mut();
        // SAFETY: likewise, and it writes one handle.
        let load = || unsafe { retry!(cuKernelGetFunction(&raw mut loaded, function.cast())) };
        modules::first_use(memory, function as u64, load)?;
        size_of(loaded)
    };
    let asked = ContextGuard::new(context).and_then(|_entered| {
        calls::relaxed(|| unless_rejected(size_of(function))?.map_or_else(size_as_kernel, Ok))
    });
    let bytes = unless_rejected(asked)?.and_then(|bytes| u64::try_from(bytes).ok());
    let is_deep = |bytes: &u64| (DEFAULT_STACK_BYTES + 1..=MAX_FRAME_BYTES).contains(bytes);
    Ok(bytes.filter(is_deep).map(|bytes| Frame { context: context as u64, bytes }))
}

/// Runs `pass`, which may make room for `frames`, unless that would pass the quota.
pub fn with_room_for(memory: &Memory, frames: &[Frame], pass: Pass) -> Status {
    let mut deepest = frames.to_vec();
    deepest.sort_unstable_by_key(|frame| (frame.context, Reverse(frame.bytes)));
    deepest.dedup_by_key(|frame| frame.context);
    let claims = deepest.into_iter().filter_map(|frame| FrameClaim::new(memory, frame).transpose());
    let claims: Vec<_> = claims.collect::<Status<_>>()?;
    pass().inspect_err(|&error| {
        for claim in &claims {
            full_card::report_unsized(claim.gpu, claim.bytes, error);
        }
    })
}

/// Room for a frame. When it is dropped, what the driver really took is charged in its place.
struct FrameClaim<'a> {
    memory: &'a Memory,
    gpu: GpuRef,
    frame: Frame,
    bytes: u64,
    /// Keeps a sample from giving the room back before the driver has taken it.
    busy: Option<InFlightGuard<'a>>,
}

impl<'a> FrameClaim<'a> {
    /// `None` if the frame fits already.
    fn new(memory: &'a Memory, frame: Frame) -> Status<Option<Self>> {
        let Some(_entered) = unless_rejected(ContextGuard::new(frame.context as CUcontext))? else {
            return Ok(None);
        };
        let mut pending = lock(&memory.pending_frames);
        let (Some(gpu), Some(limit)) = (memory.current_gpu()?, calls::limit(CU_LIMIT_STACK_SIZE))
        else {
            return Ok(None);
        };
        let claimed = pending.iter().filter(|it| it.context == frame.context).map(|it| it.bytes);
        let stack_bytes = claimed.fold(DEFAULT_STACK_BYTES.max(limit as u64), u64::max);
        if frame.bytes <= stack_bytes {
            return Ok(None);
        }
        // The least that it can be, so that no kernel that fits is refused: the last page of the
        // old allocation may have room.
        let growth_bytes = (frame.bytes - stack_bytes) * calls::resident_threads(gpu.device);
        let min_bytes = growth_bytes - growth_bytes % PAGE_BYTES;
        implicit::refresh_if_stale(memory, gpu);
        let mut charge = Charge::empty(gpu, Visibility::Unreported);
        admission::admit(memory, &mut charge, min_bytes, min_bytes)?;
        let (bytes, busy) = (charge.bytes(), Some(memory.in_flight.begin()));
        charge.into_implicit();
        pending.push(frame);
        Ok(Some(Self { memory, gpu, frame, bytes, busy }))
    }
}

impl Drop for FrameClaim<'_> {
    fn drop(&mut self) {
        let Self { memory, gpu, frame, bytes, .. } = *self;
        let entered = ContextGuard::new(frame.context as CUcontext).ok();
        let limit = entered.as_ref().and_then(|_| calls::limit(CU_LIMIT_STACK_SIZE));
        let has_grown = limit.is_some_and(|limit| limit as u64 >= frame.bytes);
        if !has_grown {
            gpu.implicit.withdraw(gpu, bytes);
            // A graph that was checked may have been given this frame since.
            memory.checked.clear();
        }
        self.busy = None;
        gpu.implicit.mark_stale();
        implicit::refresh_if_stale(memory, gpu);
        if has_grown && gpu.nvml.is_unavailable() {
            // No sample has replaced the claim, but an estimate has joined it.
            gpu.implicit.withdraw(gpu, bytes);
        }
        lock(&memory.pending_frames).retain(|&pending| pending != frame);
    }
}
