//! Local memory: a stack for each thread that the GPU can hold at once.
//!
//! A context has one such allocation. The driver grows it, and raises the stack limit, when a
//! kernel's frame doesn't fit. A launch can't be taken back, so the growth is claimed beforehand.

use super::ledger::{Busy, Charge, Listing};
use super::{PAGE_BYTES, Pass, admission, calls, card, hidden, lock, modules};
use crate::Status;
use crate::driver::{Entered, answered};
use crate::gpu::Gpu;
use crate::session::Session;
use gpufrac_driver::cuda::*;
use std::cmp::Reverse;
use std::ptr::null_mut;
use std::sync::Mutex;

/// A new context's stack limit. Its own cost covers frames up to this size.
const DEFAULT_STACK_BYTES: u64 = 1 << 10;
/// The driver rejects a larger frame, whatever room there is.
const MAX_FRAME_BYTES: u64 = 512 << 10;

/// The local memory that each thread of a kernel needs, where that is more than the default.
#[derive(Clone, Copy, PartialEq)]
pub struct Frame {
    pub context: u64,
    bytes: u64,
}

impl Frame {
    /// `function` is one that the program is passing to the driver, to run in `context`. If it is a
    /// `CUkernel` this loads it there, and fails if its code passes the quota.
    pub fn of(
        session: &'static Session,
        context: CUcontext,
        function: CUfunction,
    ) -> Status<Option<Self>> {
        let size_of = |function| {
            let (mut bytes, which) = (0, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES);
            // SAFETY: the handle is the program's or the driver's, and it writes one integer.
            unsafe { ask!(cuFuncGetAttribute(&raw mut bytes, which, function)) }.map(|()| bytes)
        };
        let size_as_kernel = || {
            let mut loaded = null_mut();
            // SAFETY: likewise, and it writes one handle.
            let load = || unsafe { ask!(cuKernelGetFunction(&raw mut loaded, function.cast())) };
            modules::touch(session, function as u64, load)?;
            size_of(loaded)
        };
        let asked = Entered::new(context).and_then(|_entered| {
            calls::relaxed(|| answered(size_of(function))?.map_or_else(size_as_kernel, Ok))
        });
        let bytes = answered(asked)?.and_then(|bytes| u64::try_from(bytes).ok());
        let is_deep = |bytes: &u64| (DEFAULT_STACK_BYTES + 1..=MAX_FRAME_BYTES).contains(bytes);
        Ok(bytes.filter(is_deep).map(|bytes| Self { context: context as u64, bytes }))
    }
}

/// The frames that calls under way have claimed room for. Threads that launch one kernel together
/// claim its growth once.
#[derive(Default)]
pub struct Pending(Mutex<Vec<Frame>>);

/// Runs `pass`, which may make room for `frames`, unless that would pass the quota.
pub fn with_room_for(session: &'static Session, frames: &[Frame], pass: Pass) -> Status {
    let mut deepest = frames.to_vec();
    deepest.sort_by_key(|frame| (frame.context, Reverse(frame.bytes)));
    deepest.dedup_by_key(|frame| frame.context);
    let claims = deepest.into_iter().filter_map(|frame| Claim::new(session, frame).transpose());
    let claims: Vec<_> = claims.collect::<Status<_>>()?;
    pass().inspect_err(|&error| {
        for claim in &claims {
            card::report_unsized(session, claim.gpu, claim.bytes, error);
        }
    })
}

/// Room for a frame. When it is dropped, what the driver really took is charged in its place.
struct Claim {
    session: &'static Session,
    gpu: &'static Gpu,
    frame: Frame,
    bytes: u64,
    /// Keeps a sample from giving the room back before the driver has taken it.
    busy: Option<Busy<'static>>,
}

impl Claim {
    /// `None` if the frame fits already.
    fn new(session: &'static Session, frame: Frame) -> Status<Option<Self>> {
        let Some(_entered) = answered(Entered::new(frame.context as CUcontext))? else {
            return Ok(None);
        };
        let mut pending = lock(&session.memory.pending_frames.0);
        let (Some(gpu), Some(limit)) =
            (calls::current_gpu(session)?, calls::limit(CU_LIMIT_STACK_SIZE))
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
        let least_bytes = growth_bytes - growth_bytes % PAGE_BYTES;
        hidden::settle(session, gpu);
        let mut charge = Charge::empty(gpu, Listing::Unlisted);
        admission::admit(session, &mut charge, least_bytes, least_bytes)?;
        let (bytes, busy) = (charge.bytes(), Some(session.memory.activity.begin()));
        hidden::take_over(charge);
        pending.push(frame);
        Ok(Some(Self { session, gpu, frame, bytes, busy }))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let Self { session, gpu, frame, bytes, .. } = *self;
        let entered = Entered::new(frame.context as CUcontext).ok();
        let limit = entered.as_ref().and_then(|_| calls::limit(CU_LIMIT_STACK_SIZE));
        let has_grown = limit.is_some_and(|limit| limit as u64 >= frame.bytes);
        if !has_grown {
            hidden::withdraw(gpu, bytes);
            // A graph that was checked may have been given this frame since.
            session.memory.checked.clear();
        }
        self.busy = None;
        gpu.ledger.hidden.mark_stale();
        hidden::settle(session, gpu);
        if has_grown && gpu.ledger.hidden.is_blind() {
            // No sample has replaced the claim, but an estimate has joined it.
            hidden::withdraw(gpu, bytes);
        }
        lock(&session.memory.pending_frames.0).retain(|&pending| pending != frame);
    }
}
