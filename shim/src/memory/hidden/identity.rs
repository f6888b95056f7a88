//! Reaching a GPU through NVML, and finding this process in its lists.

use super::Hidden;
use crate::gpu::Gpu;
use crate::nvml::{Device, Listed};
use std::ops::RangeInclusive;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

/// How many later samples try an NVML that failed at the first context. It may be broken for good.
const RETRIES: u8 = 30;

#[derive(Default)]
pub(super) struct Access {
    at_first: OnceLock<Option<Device>>,
    later: OnceLock<Device>,
    retries_left: AtomicU8,
    /// Who was on the GPU before this process's first context, if NVML said.
    earlier_pids: OnceLock<Option<Vec<u32>>>,
    /// There was no list to look for this process in.
    was_unanswered: OnceLock<()>,
}

pub fn nvml_device(gpu: &Gpu) -> Option<Device> {
    let access = &gpu.ledger.hidden.nvml;
    access.at_first.get_or_init(|| Device::open(gpu.uuid)).or_else(|| access.later.get().copied())
}

pub fn listed_bytes(gpu: &Gpu) -> Option<u64> {
    gpu.ledger.hidden.figure_in(&nvml_device(gpu)?.processes()?)
}

/// Looks for this process by its own PID, if NVML had no list to give at its first context.
pub(super) fn try_again(gpu: &Gpu) {
    let hidden = &gpu.ledger.hidden;
    let retry = |left: u8| left.checked_sub(1).filter(|_| hidden.pid.get().is_none());
    if hidden.nvml.retries_left.fetch_update(Relaxed, Relaxed, retry).is_err() {
        return;
    }
    let reopen = || Device::open(gpu.uuid).inspect(|&device| _ = hidden.nvml.later.set(device));
    let processes = nvml_device(gpu).or_else(reopen).and_then(Device::processes);
    // Its absence says nothing: the context may have been refused, and be asked for again.
    if let Some(processes) = processes.filter(|list| hidden.figure_in(list).is_some()) {
        hidden.identify(&processes, None);
    }
}

impl Hidden {
    /// Whether NVML is known to have no figure for this process.
    pub fn is_blind(&self) -> bool {
        self.pid.get().map_or(self.nvml.was_unanswered.get().is_some(), Option::is_none)
    }

    pub fn is_blind_for_good(&self) -> bool {
        self.is_blind() && (self.pid.get().is_some() || self.nvml.retries_left.load(Relaxed) == 0)
    }

    /// NVML's figure for this process. Namesakes in other PID namespaces leave it unknown.
    pub fn figure_in(&self, processes: &[Listed]) -> Option<u64> {
        let pid = self.pid.get().copied().unwrap_or(Some(std::process::id()))?;
        let mut ours = processes.iter().filter(|process| process.pid == pid);
        ours.next().filter(|_| ours.next().is_none())?.bytes
    }

    /// NVML's list just before a context is made.
    pub fn note_earlier(&self, processes: Option<&[Listed]>) {
        let pids = || Some(processes?.iter().map(|process| process.pid).collect());
        self.nvml.earlier_pids.get_or_init(pids);
    }

    /// NVML's list just after. The context's figure is within `plausible_bytes`.
    pub fn note_arrival(
        &self,
        processes: Option<&[Listed]>,
        plausible_bytes: Option<RangeInclusive<u64>>,
    ) {
        match processes {
            Some(processes) => self.identify(processes, plausible_bytes),
            None if self.nvml.was_unanswered.set(()).is_ok() && crate::nvml::load() => {
                self.nvml.retries_left.store(RETRIES, Relaxed);
            }
            None => {}
        }
    }

    /// Older drivers give the host's PIDs, so in a container we are the one newcomer, provided that
    /// its figure is plausible.
    fn identify(&self, processes: &[Listed], plausible_bytes: Option<RangeInclusive<u64>>) {
        let earlier = self.nvml.earlier_pids.get().and_then(Option::as_ref);
        let is_new = |process: &&Listed| earlier.is_some_and(|pids| !pids.contains(&process.pid));
        let newcomers: Vec<_> = processes.iter().filter(is_new).collect();
        let own_pid = std::process::id();
        let is_listed = self.figure_in(processes).is_some();
        self.pid.get_or_init(|| match newcomers[..] {
            _ if is_listed && newcomers.iter().any(|it| it.pid == own_pid) => Some(own_pid),
            [] if is_listed => Some(own_pid),
            [only] => plausible_bytes?.contains(&only.bytes?).then_some(only.pid),
            _ => None,
        });
    }
}
