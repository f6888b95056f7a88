//! `cuCtxSetLimit`, with which a program sizes its threads' stacks and the device's heap.

use crate::memory::gpu::{Charge, Visibility};
use crate::memory::records::Memory;
use crate::memory::{admission, calls, full_card, implicit};
use crate::{Pass, Status};
use gpufrac_driver::cuda::*;

pub fn set(memory: &Memory, pass: Pass, which: CUlimit, value: usize) -> Status {
    let Some(gpu) = memory.current_gpu()? else { return pass() };
    let Some(old_value) = calls::limit(which) else { return pass() };
    let bytes_each = match which {
        CU_LIMIT_STACK_SIZE => calls::resident_threads(gpu.device),
        CU_LIMIT_MALLOC_HEAP_SIZE | CU_LIMIT_PRINTF_FIFO_SIZE => 1,
        _ => 0,
    };
    let cost = |value: usize| (value.saturating_sub(old_value) as u64).saturating_mul(bytes_each);
    let claim = |value| {
        let mut claim = Charge::empty(gpu, Visibility::Unreported);
        if cost(value) > 0 && gpu.is_enforced() {
            admission::admit(memory, &mut claim, cost(value), cost(value))?;
        }
        Status::Ok(claim)
    };
    // SAFETY: it takes integers.
    let restore = || _ = calls::relaxed(|| unsafe { retry!(cuCtxSetLimit(which, old_value)) });
    let mut growth = implicit::measure(memory, gpu, || {
        if cost(value) <= gpu.card.0 {
            let claim = claim(value)?;
            return pass().inspect_err(|&error| full_card::report(&claim, error));
        }
        // No card could give that. The driver rejects it, or clamps it to what may well fit.
        pass()?;
        claim(calls::limit(which).unwrap_or(value)).map(drop).inspect_err(|_| restore())
    })?;
    if which == CU_LIMIT_STACK_SIZE && gpu.nvml.is_unavailable() {
        growth.estimate = None;
        implicit::estimate_stacks(memory, gpu);
    }
    let status = admission::check_growth(memory, gpu, &growth);
    if status.is_ok() {
        implicit::keep_estimate(memory, implicit::limit_key(which), growth.estimate);
    } else {
        restore();
        implicit::estimate_stacks(memory, gpu);
    }
    if status.is_err() || value < old_value {
        memory.checked.clear();
        implicit::refresh_after_free(memory, gpu);
    }
    status
}
