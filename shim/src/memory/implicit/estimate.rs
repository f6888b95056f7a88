//! Measuring without NVML: implicit memory is what the card loses during the calls that are known
//! to take some. Each estimate is kept with its context, under the handle of what it pays for.

use crate::driver::{current_context, current_device};
use crate::memory::calls;
use crate::memory::gpu::{Charge, GpuMemory, GpuRef, Visibility};
use crate::memory::records::Memory;
use crate::memory::sizes::CONTEXT_BYTES;
use crate::{Pass, Status, lock, swap};
use gpufrac_driver::cuda::*;

/// Where the estimate for a limit is kept among a context's. No handle is this large.
pub fn limit_key(which: CUlimit) -> u64 {
    u64::MAX - u64::from(which)
}

/// The first plausible one of: what the card lost meanwhile, what it has lost that nobody is
/// charged for, and the most that a context costs.
pub fn context_bytes(
    gpu: &GpuMemory,
    context: CUcontext,
    before: &Usage,
    after: &Usage,
    claimed_bytes: u64,
) -> u64 {
    let now = Usage::new(gpu, calls::in_context(context, calls::card_used_bytes));
    [after.unexplained_since(before), now.unexplained(claimed_bytes)]
        .into_iter()
        .flatten()
        .find(|bytes| CONTEXT_BYTES.contains(bytes))
        .unwrap_or(*CONTEXT_BYTES.end())
}

/// Where NVML has no figure, charges for the current context's local memory. The driver raises the
/// stack limit when a launch needs more, so the limit tells how much it has.
pub fn estimate_stacks(memory: &Memory, gpu: GpuRef) {
    if !gpu.nvml.is_unavailable() || current_device() != Ok(gpu.device) {
        return;
    }
    let Some(stack_bytes) = calls::limit(CU_LIMIT_STACK_SIZE) else { return };
    let handle = current_context();
    let threads = calls::resident_threads(gpu.device);
    let mut records = lock(&memory.records);
    let Some(context) = records.context(handle as u64) else { return };
    let grown_bytes =
        stack_bytes.saturating_sub(*context.first_stack_bytes.get_or_insert(stack_bytes));
    let bytes = (grown_bytes as u64).saturating_mul(threads).min(gpu.card.0);
    let key = limit_key(CU_LIMIT_STACK_SIZE);
    match context.estimates.iter_mut().find(|(known, _)| *known == key) {
        Some((_, estimate)) => estimate.set(bytes),
        None => context.estimates.push((key, Charge::forced(gpu, Visibility::Reported, bytes))),
    }
}

/// Keeps an estimate until [`drop_estimates`] is called for `object`, or the current context goes.
pub fn keep_estimate(memory: &Memory, object: u64, estimate: Option<Charge>) {
    let Some(estimate) = estimate.filter(|estimate| estimate.bytes() > 0) else { return };
    let (id, mut records) = memory.context(estimate.gpu());
    if let Some(context) = records.by_id(id) {
        context.estimates.push((object, estimate));
    }
}

/// Takes out the estimates for `object`, runs `destroy`, and puts them back if that fails.
pub fn drop_estimates(memory: &Memory, object: u64, destroy: Pass) -> Status {
    let mut taken = Vec::new();
    for context in &mut lock(&memory.records).contexts {
        let estimates = context.estimates.extract_if(.., |(key, _)| *key == object);
        taken.extend(estimates.map(|estimate| (context.id, estimate)));
    }
    destroy().inspect_err(|_| {
        let mut records = lock(&memory.records);
        for (id, estimate) in taken {
            if let Some(context) = records.by_id(id) {
                context.estimates.push(estimate);
            }
        }
    })
}

/// Takes out every estimate on `gpu`.
pub fn take_all(memory: &Memory, gpu: &GpuMemory) -> Vec<Charge> {
    let contexts = &mut lock(&memory.records).contexts;
    let ours = contexts.iter_mut().filter(|context| context.gpu.device == gpu.device);
    ours.flat_map(|context| context.estimates.drain(..)).map(|(_, estimate)| estimate).collect()
}

/// The card and the charges at one moment.
pub struct Usage {
    pub card_bytes: Option<u64>,
    own_bytes: u64,
    table_bytes: u64,
    /// The part of that which is being swapped in, and which the card may have yet to lose.
    arriving_bytes: u64,
    pub implicit_bytes: u64,
}

impl Usage {
    pub fn new(gpu: &GpuMemory, card_bytes: Option<u64>) -> Self {
        let implicit_bytes = gpu.implicit.bytes();
        let own_bytes = gpu.member.held().0.saturating_sub(implicit_bytes);
        let (table_bytes, arriving_bytes) = (gpu.member.held_by_all().0, swap::arriving(gpu).0);
        Self { card_bytes, own_bytes, table_bytes, arriving_bytes, implicit_bytes }
    }

    /// Whether other processes in the table hold anything.
    pub fn has_neighbours(&self) -> bool {
        self.table_bytes > self.own_bytes + self.implicit_bytes
    }

    /// What the card has lost since `before`, beyond this process's new charges.
    pub fn surplus_since(&self, before: &Self) -> Option<i128> {
        let lost = i128::from(self.card_bytes?) - i128::from(before.card_bytes?);
        Some(lost - (i128::from(self.own_bytes) - i128::from(before.own_bytes)))
    }

    /// The same, but nothing that a neighbour has been charged for meanwhile, or was swapping in.
    pub fn unexplained_since(&self, before: &Self) -> Option<u64> {
        let others = |at: &Self| i128::from(at.table_bytes) - i128::from(at.own_bytes);
        let surplus = self.surplus_since(before)? - (others(self) - others(before)).max(0);
        Some(u64::try_from(surplus).unwrap_or(0).saturating_sub(before.arriving_bytes))
    }

    /// What the card has lost that nobody is charged for, but by a claim of `claimed_bytes`.
    pub fn unexplained(&self, claimed_bytes: u64) -> Option<u64> {
        Some(self.card_bytes?.saturating_sub(self.table_bytes.saturating_sub(claimed_bytes)))
    }
}
