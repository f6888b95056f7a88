//! Measuring with NVML: implicit memory is its figure for this process, less what charges explain.

use super::estimate::Usage;
use crate::driver::nvml::{Device, ProcessInfo};
use crate::lock;
use crate::memory::gpu::{GpuMemory, GpuRef};
use crate::memory::records::Memory;
use crate::memory::sizes::OVERHEAD_BYTES;
use std::sync::atomic::Ordering::SeqCst;

/// Samples that a thread takes in the hope of one during which no other thread allocates.
const ATTEMPTS: usize = 3;

pub struct NvmlSample {
    pub processes: Vec<ProcessInfo>,
    /// Whether it gave the implicit bytes exactly, or only a lower bound. `None` if it had no figure.
    pub is_exact: Option<bool>,
}

pub fn sample(memory: &Memory, gpu: GpuRef) -> Option<NvmlSample> {
    let (device, implicit) = (gpu.nvml.device()?, &gpu.implicit);
    memory.reread(gpu);
    let may_fall = implicit.may_fall.swap(false, SeqCst);
    let explained = || {
        let amount = lock(&implicit.amount);
        let unreported_bytes = gpu.unreported_bytes.load(SeqCst);
        (gpu.member.held().0.saturating_sub(amount.bytes + unreported_bytes), amount.changes)
    };
    let ((before, processes, gained_bytes, after), is_quiet) =
        memory.in_flight.quiet_during(|| {
            let gained_before = gpu.gained_bytes.load(SeqCst);
            let (before, processes) = (explained(), device.processes());
            memory.reread(gpu);
            let gained_bytes = gpu.gained_bytes.load(SeqCst).wrapping_sub(gained_before);
            (before, processes, gained_bytes, explained())
        });
    let figure = processes.as_ref().and_then(|processes| gpu.nvml.figure_in(processes));
    let is_exact = figure.filter(|&figure| figure <= gpu.card.0).map(|figure| {
        let min_bytes = figure.saturating_sub(before.0.saturating_add(gained_bytes));
        let mut amount = lock(&implicit.amount);
        let is_exact =
            is_quiet && gained_bytes == 0 && before == after && amount.changes == after.1;
        let floor = match (is_exact, may_fall) {
            (true, true) => 0,
            (true, false) => amount.floor_bytes,
            (false, _) => amount.bytes,
        };
        amount.set(gpu, min_bytes.max(floor));
        amount.provisional_page.take_if(|_| is_exact);
        is_exact
    });
    if may_fall && is_exact != Some(true) {
        implicit.mark_shrunk();
    }
    Some(NvmlSample { processes: processes?, is_exact })
}

/// Samples now. Returns whether NVML had a figure.
pub fn measure(memory: &Memory, gpu: GpuRef) -> bool {
    if gpu.nvml.is_unavailable() {
        return false;
    }
    for attempt in 0..ATTEMPTS {
        match sample(memory, gpu).and_then(|sample| sample.is_exact) {
            Some(true) => break,
            Some(false) => {}
            None => return attempt > 0,
        }
    }
    true
}

/// The card as NVML sees it.
pub struct NvmlUsage {
    pub processes: Option<Vec<ProcessInfo>>,
    pub usage: Usage,
    /// The card's use stood still while the list was read, so the two can be compared.
    is_steady: bool,
}

impl NvmlUsage {
    pub fn new(gpu: &GpuMemory) -> Self {
        let device = gpu.nvml.device();
        let used_bytes = || device.and_then(Device::used_bytes);
        let (earlier_bytes, processes) = (used_bytes(), device.and_then(Device::processes));
        let usage = Usage::new(gpu, used_bytes());
        Self { processes, is_steady: usage.card_bytes == earlier_bytes, usage }
    }

    fn reported_bytes(&self) -> u64 {
        let figures = self.processes.iter().flatten().filter_map(|process| process.bytes);
        figures.fold(0, u64::saturating_add)
    }

    pub fn lost_since(&self, before: &Self) -> Option<u64> {
        self.usage.card_bytes?.checked_sub(before.usage.card_bytes?)
    }
}

/// What the card lost to a new context beyond NVML's figure.
pub fn unreported_bytes(gpu: &GpuMemory, before: &NvmlUsage, after: &NvmlUsage) -> u64 {
    let own = |usage: &NvmlUsage| gpu.nvml.figure_in(usage.processes.as_ref()?);
    let grown = own(after).unwrap_or(0).saturating_sub(own(before).unwrap_or(0));
    let is_undisturbed = before.is_steady
        && after.is_steady
        && grown > 0
        && after.reported_bytes() == before.reported_bytes() + grown;
    let measured = after.lost_since(before).and_then(|lost| lost.checked_sub(grown));
    measured
        .filter(|bytes| is_undisturbed && (*bytes == 0 || OVERHEAD_BYTES.contains(bytes)))
        .unwrap_or(*OVERHEAD_BYTES.start())
}
