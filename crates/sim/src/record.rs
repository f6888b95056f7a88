//! The machine's own account of what ran and who holds what.

use crate::card::Card;
use crate::{CheckpointRecord, Machine};

/// The machine at one instant.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record {
    /// On `CLOCK_MONOTONIC`.
    pub now_ns: u64,
    pub gpus: Vec<GpuRecord>,
    /// The MIG devices that exist.
    pub instances: Vec<InstanceRecord>,
    /// Those that have called `cuInit`, oldest first. At least the last 3072 to exit are kept.
    pub processes: Vec<ProcessRecord>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GpuRecord {
    /// As NVML spells it.
    pub uuid: String,
    /// Time spent in anybody's kernels.
    pub busy_ns: u64,
    pub used_bytes: u64,
    /// Changes from one context to another.
    pub switches: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct InstanceRecord {
    pub uuid: String,
    pub gpu: usize,
    /// What [`Record::process`] takes in place of a GPU's index.
    pub device: usize,
    /// Such as `2c.3g.71gb`.
    pub name: String,
    /// The first memory slice of its GPU instance.
    pub start: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ProcessRecord {
    /// As the process itself sees it.
    pub pid: u32,
    pub alive: bool,
    /// Calls that named a stream, event or context after it was destroyed.
    pub misuses: u64,
    pub checkpoint: CheckpointRecord,
    pub gpus: Vec<Usage>,
}

/// What one process has had of one GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Time in its kernels, with their overhead. Streams that overlap count once. Switches,
    /// events and copies don't count.
    pub busy_ns: u64,
    /// What the card has lost to it, contexts included.
    pub bytes: u64,
    pub peak_bytes: u64,
    /// The part of `bytes` that NVML's process list shows.
    pub listed_bytes: u64,
    pub contexts: u64,
    /// Kernels that have finished, each node of a graph included.
    pub kernels: u64,
    /// Event records that have finished.
    pub timed_events: u64,
    pub untimed_events: u64,
}

impl Record {
    /// What the latest process with this PID has had of a GPU. All zero if there was none.
    pub fn process(&self, pid: u32, gpu: usize) -> Usage {
        self.find(pid).and_then(|process| process.gpus.get(gpu).copied()).unwrap_or_default()
    }

    /// How often the latest process with this PID used something that it had destroyed.
    pub fn misuses(&self, pid: u32) -> u64 {
        self.find(pid).map_or(0, |process| process.misuses)
    }

    /// The checkpoints of the latest process with this PID. All zero if there was none.
    pub fn checkpoint(&self, pid: u32) -> CheckpointRecord {
        self.find(pid).map(|process| process.checkpoint).unwrap_or_default()
    }

    fn find(&self, pid: u32) -> Option<&ProcessRecord> {
        self.processes.iter().rfind(|process| process.pid == pid)
    }
}

impl Machine {
    /// Advances to the present and reports on it.
    pub fn record(&self) -> Record {
        let (accounting, engine) = (&self.shared().accounting, &self.shared().engine);
        let _guard = self.lock_swept();
        let gpus = (0..self.spec().gpus).map(|gpu| GpuRecord {
            uuid: Card::whole(gpu).uuid(self.spec()),
            busy_ns: engine.gpus[gpu].busy.total_ns.get(),
            used_bytes: accounting.used_bytes(gpu),
            switches: engine.gpus[gpu].switches.get(),
        });
        let instance = |card: Card| {
            let (uuid, part) = (card.uuid(self.spec()), card.part?);
            let (name, start) = (part.name(), part.parent.start);
            Some(InstanceRecord { uuid, gpu: card.gpu, device: card.device(), name, start })
        };
        let instances: Vec<_> = self.cards().filter_map(instance).collect();
        let devices = instances.last().map_or(self.spec().gpus, |last| last.device + 1);
        let mut slots: Vec<usize> = accounting.slots().collect();
        slots.sort_by_key(|&slot| accounting.processes[slot].serial.get());
        let processes = slots.into_iter().map(|slot| ProcessRecord {
            pid: self.pid(slot),
            alive: accounting.is_alive(slot),
            misuses: accounting.processes[slot].misuses.get(),
            checkpoint: self.shared().checkpoints.record(slot),
            gpus: (0..devices).map(|gpu| self.usage(slot, gpu)).collect(),
        });
        Record {
            now_ns: engine.now_ns(),
            gpus: gpus.collect(),
            instances,
            processes: processes.collect(),
        }
    }

    pub(crate) fn pid(&self, slot: usize) -> u32 {
        self.shared().accounting.processes[slot].pid.get().try_into().unwrap_or(0)
    }

    fn usage(&self, slot: usize, gpu: usize) -> Usage {
        let process = &self.shared().accounting.processes[slot];
        if !process.has_used(gpu) {
            return Usage::default();
        }
        let account = &process.accounts[gpu];
        let meter = &self.shared().engine.meters[slot][gpu];
        Usage {
            busy_ns: meter.busy.total_ns.get(),
            bytes: account.bytes(),
            peak_bytes: account.peak_bytes.get(),
            listed_bytes: account.listed_bytes(),
            contexts: account.contexts.get(),
            kernels: meter.kernels.get(),
            timed_events: meter.timed_events.get(),
            untimed_events: meter.untimed_events.get(),
        }
    }
}
