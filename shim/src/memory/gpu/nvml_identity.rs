//! Reaching a GPU through NVML, and finding this process in its lists.

use crate::driver::nvml::{self, Device, ProcessInfo};
use gpufrac_policy::GpuUuid;
use std::ops::RangeInclusive;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

/// How many later samples try an NVML that failed at the first context. It may be broken for good.
const RETRIES: u8 = 30;

pub struct NvmlIdentity {
    uuid: GpuUuid,
    /// This process in NVML's lists. `None` if it couldn't be told from the others.
    pid: OnceLock<Option<u32>>,
    at_first: OnceLock<Option<Device>>,
    later: OnceLock<Device>,
    retries_left: AtomicU8,
    /// Who was on the GPU before this process's first context, if NVML said.
    earlier_pids: OnceLock<Option<Vec<u32>>>,
    /// There was no list to look for this process in.
    was_unanswered: OnceLock<()>,
}

impl NvmlIdentity {
    pub fn new(uuid: GpuUuid) -> Self {
        let (pid, at_first, later, retries_left, earlier_pids, was_unanswered) = Default::default();
        Self { uuid, pid, at_first, later, retries_left, earlier_pids, was_unanswered }
    }

    pub fn device(&self) -> Option<Device> {
        self.at_first.get_or_init(|| Device::open(self.uuid)).or_else(|| self.later.get().copied())
    }

    pub fn reported_bytes(&self) -> Option<u64> {
        self.figure_in(&self.device()?.processes()?)
    }

    /// Whether NVML's PIDs are known to be those of this process's namespace.
    pub fn has_our_pids(&self) -> bool {
        self.pid.get() == Some(&Some(std::process::id()))
    }

    /// Looks for this process by its own PID, if NVML had no list to give at its first context.
    pub fn try_again(&self) {
        let retry = |left: u8| left.checked_sub(1).filter(|_| self.pid.get().is_none());
        if self.retries_left.fetch_update(Relaxed, Relaxed, retry).is_err() {
            return;
        }
        let reopen = || Device::open(self.uuid).inspect(|&device| _ = self.later.set(device));
        let processes = self.device().or_else(reopen).and_then(Device::processes);
        // Its absence says nothing: the context may have been refused, and be asked for again.
        if let Some(processes) = processes.filter(|list| self.figure_in(list).is_some()) {
            self.identify(&processes, None);
        }
    }

    /// Whether NVML is known to have no figure for this process.
    pub fn is_unavailable(&self) -> bool {
        self.pid.get().map_or(self.was_unanswered.get().is_some(), Option::is_none)
    }

    pub fn is_unavailable_for_good(&self) -> bool {
        self.is_unavailable() && (self.pid.get().is_some() || self.retries_left.load(Relaxed) == 0)
    }

    /// NVML's figure for this process. Namesakes in other PID namespaces leave it unknown.
    pub fn figure_in(&self, processes: &[ProcessInfo]) -> Option<u64> {
        let pid = self.pid.get().copied().unwrap_or(Some(std::process::id()))?;
        let mut ours = processes.iter().filter(|process| process.pid == pid);
        ours.next().filter(|_| ours.next().is_none())?.bytes
    }

    /// NVML's list just before a context is made.
    pub fn note_earlier(&self, processes: Option<&[ProcessInfo]>) {
        let pids = || Some(processes?.iter().map(|process| process.pid).collect());
        self.earlier_pids.get_or_init(pids);
    }

    /// NVML's list just after. The context's figure is within `plausible_bytes`.
    pub fn note_arrival(
        &self,
        processes: Option<&[ProcessInfo]>,
        plausible_bytes: Option<RangeInclusive<u64>>,
    ) {
        match processes {
            Some(processes) => self.identify(processes, plausible_bytes),
            None if self.was_unanswered.set(()).is_ok() && nvml::load() => {
                self.retries_left.store(RETRIES, Relaxed);
            }
            None => {}
        }
    }

    /// Older drivers give the host's PIDs, so in a container we are the one newcomer, provided that
    /// its figure is plausible.
    fn identify(&self, processes: &[ProcessInfo], plausible_bytes: Option<RangeInclusive<u64>>) {
        let earlier = self.earlier_pids.get().and_then(Option::as_ref);
        let is_new =
            |process: &&ProcessInfo| earlier.is_some_and(|pids| !pids.contains(&process.pid));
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
