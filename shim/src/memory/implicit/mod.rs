//! Implicit memory passes no allocation hook: contexts, code, local memory and the driver's objects.
//!
//! It is measured with [`nvml`], and by [`estimate`] where NVML has no figure for this process.
//! This file chooses between the two, and says when to measure.

mod estimate;
mod nvml;

pub use estimate::{drop_estimates, estimate_stacks, keep_estimate, limit_key};

use super::calls;
use super::gpu::{Charge, GpuMemory, GpuRef, Visibility};
use super::records::Memory;
use super::sizes::{OVERHEAD_BYTES, PAGE_BYTES};
use crate::{Pass, Status, lock, swap};
use estimate::Usage;
use gpufrac_driver::cuda::*;
use nvml::NvmlUsage;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

/// A sample takes up to 0.5 ms, so this is a fortieth of one percent of a core.
const SAMPLE_PERIOD: Duration = Duration::from_secs(2);

/// Implicit memory that a call took. It is charged already.
#[derive(Default)]
pub struct Growth {
    pub bytes: u64,
    /// Where NVML had no figure. To be kept for as long as what the call made.
    pub estimate: Option<Charge>,
}

/// Charges what has arrived since `before`: by NVML's figure, or else by `estimate`.
fn growth_since(
    memory: &Memory,
    gpu: GpuRef,
    before: &Usage,
    estimate: impl FnOnce() -> u64,
) -> Growth {
    // The helper may have fallen asleep during a long call, and its next sample is wanted.
    gpu.note_call();
    if !nvml::measure(memory, gpu) {
        let bytes = estimate();
        gpu.implicit.has_estimates.store(true, SeqCst);
        gpu.implicit.mark_stale();
        return Growth { bytes, estimate: Some(Charge::forced(gpu, Visibility::Reported, bytes)) };
    }
    let mut amount = lock(&gpu.implicit.amount);
    let bytes = amount.bytes.saturating_sub(before.implicit_bytes);
    amount.raise_floor(bytes);
    Growth { bytes, estimate: None }
}

/// Charges whatever `call` takes from `gpu`, which is the current context's, beyond its own charges.
pub fn measure(memory: &Memory, gpu: GpuRef, call: impl FnOnce() -> Status) -> Status<Growth> {
    swap::wait_for_restores(gpu);
    refresh_if_stale(memory, gpu);
    let before = Usage::new(gpu, calls::card_used_bytes());
    call()?;
    let after = Usage::new(gpu, calls::card_used_bytes());
    // Asking the card is a hundred times cheaper than asking NVML, and most calls take nothing.
    if after.surplus_since(&before) == Some(0) && allow_for_neighbours(gpu, &before) {
        gpu.note_call();
        return Ok(Growth::default());
    }
    Ok(growth_since(memory, gpu, &before, || {
        allow_for_neighbours(gpu, &before);
        after.unexplained_since(&before).unwrap_or(0)
    }))
}

/// A neighbour's free may have masked what a call took, which is most often one page. So one stays
/// charged until the next exact sample. False if the quota has no room for it.
fn allow_for_neighbours(gpu: GpuRef, before: &Usage) -> bool {
    if !(before.has_neighbours() || gpu.unmanaged.are_present())
        || gpu.nvml.is_unavailable_for_good()
    {
        return true;
    }
    let mut amount = lock(&gpu.implicit.amount);
    // A sample that is under way may have come too early to see it.
    amount.changes += 1;
    let mut page = Charge::empty(gpu, Visibility::Unreported);
    if amount.provisional_page.is_none() && page.try_add(PAGE_BYTES).is_ok() {
        amount.provisional_page = Some(page);
    }
    amount.provisional_page.is_some()
}

/// As [`measure`], for a call that takes memory in `context`, which needn't be current.
pub fn measure_in<T>(
    memory: &Memory,
    gpu: GpuRef,
    context: CUcontext,
    call: Pass<T>,
) -> Status<(T, Growth)> {
    swap::wait_for_restores(gpu);
    let usage = || Usage::new(gpu, calls::in_context(context, calls::card_used_bytes));
    let (before, made) = (usage(), call()?);
    let estimate = || usage().unexplained_since(&before).unwrap_or(0);
    Ok((made, growth_since(memory, gpu, &before, estimate)))
}

/// The card just before a context is created.
pub struct BeforeContext(NvmlUsage);

impl BeforeContext {
    pub fn new(gpu: &GpuMemory) -> Self {
        swap::wait_for_restores(gpu);
        let before = NvmlUsage::new(gpu);
        gpu.nvml.note_earlier(before.processes.as_deref());
        Self(before)
    }

    /// Charges for the new `context`, and leaves in `claim` the part that NVML doesn't report. An
    /// estimate is at least `min_bytes`.
    pub fn measure(
        &self,
        memory: &Memory,
        context: CUcontext,
        claim: &mut Charge,
        min_bytes: u64,
    ) -> Growth {
        let (gpu, Self(before)) = (claim.gpu(), self);
        let (after, (low, high)) = (NvmlUsage::new(gpu), OVERHEAD_BYTES.into_inner());
        let plausible = after.lost_since(before).map(|it| it.saturating_sub(high)..=it + high);
        gpu.nvml.note_arrival(after.processes.as_deref(), plausible);
        // The claim becomes the charge without a gap, in which a sibling could take the room.
        let (claimed_bytes, reported) = (claim.bytes(), claim.split_off(low));
        reported.into_implicit();
        let growth = growth_since(memory, gpu, &before.usage, || {
            let (before, after) = (&before.usage, &after.usage);
            estimate::context_bytes(gpu, context, before, after, claimed_bytes).max(min_bytes) - low
        });
        if growth.estimate.is_none() {
            claim.set(nvml::unreported_bytes(gpu, before, &after));
        } else {
            claim.set(low);
            gpu.implicit.withdraw(gpu, claimed_bytes.saturating_sub(low));
        }
        growth
    }
}

/// Counts what is known to have arrived since the last sample. One load if nothing has.
#[inline]
pub fn refresh_if_stale(memory: &Memory, gpu: GpuRef) {
    if gpu.implicit.is_stale() {
        gpu.implicit.refresh_with(gpu, move || {
            if !nvml::measure(memory, gpu) {
                estimate_stacks(memory, gpu);
            }
        });
    }
}

/// Samples if something has been unloaded or destroyed, or a page is provisional.
pub fn refresh_before_query(memory: &Memory, gpu: GpuRef) {
    let implicit = &gpu.implicit;
    if implicit.may_fall.load(SeqCst) || lock(&implicit.amount).provisional_page.is_some() {
        nvml::measure(memory, gpu);
    }
}

/// Samples if the charge could be too high for any reason.
pub fn refresh_before_refusal(memory: &Memory, gpu: GpuRef) {
    if Some(lock(&gpu.implicit.amount)).is_some_and(|at| at.bytes > at.floor_bytes) {
        nvml::measure(memory, gpu);
    } else {
        refresh_before_query(memory, gpu);
    }
}

/// Something has been unloaded or destroyed: gives its bytes back at once, for siblings to see.
pub fn refresh_after_free(memory: &Memory, gpu: GpuRef) {
    gpu.implicit.mark_shrunk();
    nvml::measure(memory, gpu);
}

/// Samples if it's time, and returns when it next will be.
pub fn tick(memory: &Memory, gpu: GpuRef, now: Instant) -> Instant {
    let implicit = &gpu.implicit;
    let due = *lock(&implicit.amount).next_sample.get_or_insert(now + SAMPLE_PERIOD / 2);
    if now < due {
        return due;
    }
    lock(&implicit.amount).next_sample = Some(now + SAMPLE_PERIOD);
    gpu.nvml.try_again();
    let sample = nvml::sample(memory, gpu);
    if let Some(sample) = &sample {
        gpu.unmanaged.look(gpu, &sample.processes, gpu.nvml.has_our_pids());
        if sample.is_exact == Some(true) && implicit.has_estimates.swap(false, SeqCst) {
            replace_estimates(memory, gpu);
        }
    }
    // A thread that is about to allocate can do better: it has a context, and isn't allocating yet.
    if gpu.nvml.is_unavailable() || sample.is_some_and(|sample| sample.is_exact == Some(false)) {
        implicit.mark_stale();
    }
    now + SAMPLE_PERIOD
}

/// NVML is answering again. A neighbour may have spoiled any estimate made while it wasn't.
fn replace_estimates(memory: &Memory, gpu: GpuRef) {
    let estimates = estimate::take_all(memory, gpu);
    let estimated_bytes: u64 = estimates.iter().map(Charge::bytes).sum();
    estimates.into_iter().for_each(Charge::into_implicit);
    // Otherwise the estimates still stand, and a floor under them would keep them for good.
    if nvml::sample(memory, gpu).is_some_and(|sample| sample.is_exact == Some(true)) {
        lock(&gpu.implicit.amount).raise_floor(estimated_bytes);
    }
}
