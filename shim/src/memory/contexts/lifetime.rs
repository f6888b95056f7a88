//! Charging for a new context, and giving back all that one owned when it goes.

use crate::memory::gpu::{Charge, GpuRef, Visibility};
use crate::memory::records::{Memory, RecordId};
use crate::memory::sizes::CONTEXT_BYTES;
use crate::memory::{admission, calls, full_card, implicit};
use crate::{Pass, Status, lock};
use gpufrac_driver::cuda::*;
use gpufrac_policy::Bytes;
use std::sync::atomic::Ordering::Relaxed;

/// Charges for the context whose handle `pass` gives. If it doesn't fit it is undone and refused,
/// unless it is all that the tenant has: a program can then at least learn that it has no memory.
pub fn open(
    memory: &Memory,
    gpu: GpuRef,
    is_primary: bool,
    pass: Pass<u64>,
    undo: impl FnOnce(CUcontext) -> Status,
) -> Status {
    let is_first = |paid, wanted| gpu.member.is_first_past_quota(Bytes(paid), Bytes(wanted));
    implicit::refresh_if_stale(memory, gpu);
    let usual_bytes = Some(gpu.member.usual_context().0).filter(|it| CONTEXT_BYTES.contains(it));
    let expected_bytes =
        usual_bytes.unwrap_or(gpu.context_bytes.load(Relaxed).max(*CONTEXT_BYTES.start()));
    let mut claim = Charge::empty(gpu, Visibility::Unreported);
    if gpu.is_enforced()
        && (claim.try_add(expected_bytes))
            .is_err_and(|it| it.is_card_full || !is_first(0, expected_bytes))
        && let Err(refused) = admission::admit(memory, &mut claim, expected_bytes, expected_bytes)
    {
        // Another thread may have just made, and paid for, the very context that is wanted.
        let is_there = is_primary && lock(&memory.records).primary(gpu).is_some();
        return if is_there { pass().map(drop) } else { Err(refused) };
    }
    // One byte keeps a user's grant set aside until the context has been charged.
    let mut place = Charge::empty(gpu, Visibility::Unreported);
    if claim.bytes() == 0 && gpu.member.roster_snapshot().tenant().user.is_some() {
        admission::admit(memory, &mut place, 1, expected_bytes)?;
    }
    let before = implicit::BeforeContext::new(gpu);
    let handle =
        pass().inspect_err(|&error| full_card::report_unsized(gpu, claim.bytes(), error))?;
    let context = handle as CUcontext;
    let mut records = lock(&memory.records);
    if is_primary && let Some(known) = records.context(handle) {
        // Another thread has made it, and will pay for it.
        known.is_primary = true;
        return Ok(());
    }
    records.add_context(gpu, handle, is_primary);
    drop(records);

    let growth = before.measure(memory, context, &mut claim, usual_bytes.unwrap_or(0));
    let is_exact = growth.estimate.is_none();
    let stack_bytes = || calls::in_context(context, || calls::limit(CU_LIMIT_STACK_SIZE));
    let first_stack_bytes = if is_exact { None } else { stack_bytes() };
    let (overhead_bytes, cost) = (claim.bytes(), growth.bytes + claim.bytes());
    gpu.context_bytes.store(cost.min(*CONTEXT_BYTES.end()), Relaxed);
    let mut records = lock(&memory.records);
    if let Some(known) = records.context(handle) {
        known.overhead = Some(claim);
        known.estimates.extend(growth.estimate.map(|estimate| (handle, estimate)));
        known.first_stack_bytes = first_stack_bytes;
    }
    let is_only = records.contexts.iter().filter(|it| it.gpu.device == gpu.device).count() == 1;
    drop((records, place));
    // The least, so that a context is never refused for what a larger one cost.
    if is_exact
        && is_only
        && CONTEXT_BYTES.contains(&cost)
        && usual_bytes.is_none_or(|it| cost < it)
    {
        gpu.member.note_context(Bytes(cost));
    }
    if is_only && is_first(cost.max(gpu.implicit.bytes() + overhead_bytes), 0) {
        return Ok(());
    }
    admission::check_after(memory, gpu, cost).inspect_err(|_| _ = undo(context))
}

/// Runs a call that may destroy these contexts, and that returns whether it did. Whatever else in
/// the process uses the contexts can keep away meanwhile.
pub type Teardown<'a> = &'a dyn Fn(&[CUcontext], &mut dyn FnMut() -> bool);

/// Runs `pass`. `has_ended` then says whether that destroyed the context that goes by `handles`.
pub fn close(
    memory: &Memory,
    teardown: Teardown,
    handles: &[CUcontext],
    id: Option<RecordId>,
    pass: Pass,
    has_ended: &dyn Fn(Status) -> bool,
) -> Status {
    let busy = memory.in_flight.begin();
    let (mut status, mut is_gone) = (Ok(()), false);
    teardown(handles, &mut || {
        status = pass();
        is_gone = has_ended(status);
        is_gone
    });
    if !is_gone {
        return status;
    }
    handles.iter().for_each(|&handle| memory.graphs.forget_context(handle));
    memory.checked.clear();
    let Some(id) = id else { return status };
    let arrays = lock(&memory.arrays).forget_context(id);
    arrays.iter().for_each(|array| _ = lock(&memory.vmm).arrays.remove(array));
    let mut records = lock(&memory.records);
    let Some(gpu) = records.remove_context(id).map(|(context, _)| context.gpu) else {
        return status;
    };
    let was_last = records.contexts.iter().all(|other| other.gpu.device != gpu.device);
    drop((records, busy));
    if was_last {
        gpu.clear_implicit();
    }
    implicit::refresh_after_free(memory, gpu);
    status
}
