//! `cuCtxSetLimit`, with which a program sizes its threads' stacks and the device's heap.

use crate::Status;
use crate::driver::{current_context, current_device};
use crate::gpu::Gpu;
use crate::loader::hook::Call;
use crate::memory::ledger::{Charge, Listing};
use crate::memory::{admission, calls, card, hidden, lock};
use crate::session::Session;
use gpufrac_driver::cuda::*;

/// Where the estimate for a limit is kept among a context's. No handle is this large.
fn key(which: CUlimit) -> u64 {
    u64::MAX - u64::from(which)
}

pub fn set(session: &'static Session, call: &Call, which: CUlimit, value: usize) -> Status {
    let (Some(gpu), Some(old_value)) = (calls::current_gpu(session)?, calls::limit(which)) else {
        return call.pass();
    };
    let bytes_each = match which {
        CU_LIMIT_STACK_SIZE => calls::resident_threads(gpu.device),
        CU_LIMIT_MALLOC_HEAP_SIZE | CU_LIMIT_PRINTF_FIFO_SIZE => 1,
        _ => 0,
    };
    let cost = |value: usize| (value.saturating_sub(old_value) as u64).saturating_mul(bytes_each);
    let claim = |value| {
        let mut claim = Charge::empty(gpu, Listing::Unlisted);
        if cost(value) > 0 && admission::is_enforced(gpu) {
            admission::admit(session, &mut claim, cost(value), cost(value))?;
        }
        Status::Ok(claim)
    };
    // SAFETY: it takes integers.
    let restore = || _ = calls::relaxed(|| unsafe { ask!(cuCtxSetLimit(which, old_value)) });
    let mut growth = hidden::watch(session, gpu, || {
        if cost(value) <= gpu.card.0 {
            let claim = claim(value)?;
            return call.pass().inspect_err(|&error| card::report(session, &claim, error));
        }
        // No card could give that. The driver rejects it, or clamps it to what may well fit.
        call.pass()?;
        claim(calls::limit(which).unwrap_or(value)).map(drop).inspect_err(|_| restore())
    })?;
    if which == CU_LIMIT_STACK_SIZE && gpu.ledger.hidden.is_blind() {
        growth.estimate = None;
        estimate_stacks(session, gpu);
    }
    let verdict = growth.ratify(session, gpu);
    if verdict.is_ok() {
        super::keep_estimate(session, key(which), growth.estimate);
    } else {
        restore();
        estimate_stacks(session, gpu);
    }
    if verdict.is_err() || value < old_value {
        session.memory.checked.clear();
        hidden::give_back(session, gpu);
    }
    verdict
}

/// Where NVML has no figure, charges for the current context's local memory. The driver raises the
/// stack limit when a launch needs more, so the limit tells how much it has.
pub fn estimate_stacks(session: &'static Session, gpu: &'static Gpu) {
    if !gpu.ledger.hidden.is_blind() || current_device() != Ok(gpu.device) {
        return;
    }
    let Some(stack_bytes) = calls::limit(CU_LIMIT_STACK_SIZE) else { return };
    let handle = current_context();
    let threads = calls::resident_threads(gpu.device);
    let mut records = lock(&session.memory.records);
    let Some(context) = records.context(handle as u64) else { return };
    let grown_bytes =
        stack_bytes.saturating_sub(*context.first_stack_bytes.get_or_insert(stack_bytes));
    let bytes = (grown_bytes as u64).saturating_mul(threads).min(gpu.card.0);
    let key = key(CU_LIMIT_STACK_SIZE);
    match context.estimates.iter_mut().find(|(known, _)| *known == key) {
        Some((_, estimate)) => estimate.set(bytes),
        None => context.estimates.push((key, Charge::forced(gpu, Listing::Listed, bytes))),
    }
}
