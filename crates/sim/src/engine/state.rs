//! The engine's parts as they lie in the machine's file.

use crate::sync::{Word, index};

/// A point in a queue: reached once its first `seq` commands have finished.
///
/// A queue's numbers keep rising when it is reused, so an old fence stays reached for ever.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fence {
    pub queue: usize,
    pub seq: u64,
}

/// Each direction has an engine of its own, which runs beside kernels and ignores time slices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CopyEngine {
    ToDevice,
    ToHost,
    OnDevice,
}

/// One entry of a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    /// `count` kernels that compute for `ns` in all. More than one come from a graph.
    Kernel {
        ns: u64,
        count: u64,
    },
    /// A kernel that spins until `parties` with its `id` have started, then computes for `ns`.
    Rendezvous {
        id: u64,
        parties: u64,
        ns: u64,
    },
    /// A kernel that kills its context.
    Fault,
    Event {
        timed: bool,
    },
    Wait(Fence),
    Copy {
        engine: CopyEngine,
        ns: u64,
    },
    /// Holds the queue until the host opens it.
    Gate,
}

/// Where a command in a queue has got to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Kernel {
        count: u64,
    },
    /// A rendezvous that hasn't started.
    Arriving {
        id: u64,
        parties: u64,
    },
    /// A rendezvous that waits for its peers. It becomes a plain kernel when they come.
    Spinning {
        id: u64,
    },
    Fault,
    Event {
        timed: bool,
    },
    Wait(Fence),
    Copy {
        engine: usize,
        ns: u64,
    },
    /// A copy that has its place on an engine.
    Copying {
        engine: usize,
        end_ns: u64,
    },
    Gate,
}

impl Stage {
    pub fn is_kernel(self) -> bool {
        matches!(
            self,
            Self::Kernel { .. } | Self::Arriving { .. } | Self::Spinning { .. } | Self::Fault
        )
    }

    /// Whether it runs only while its context is on the GPU.
    pub fn needs_gpu(self) -> bool {
        self.is_kernel() || matches!(self, Self::Event { .. })
    }
}

#[repr(C)]
pub(super) struct Slot {
    /// The stage's variant in the low byte, and a small operand above it.
    tag: Word,
    operand: Word,
    /// Apart from `operand`, so that every change of stage takes effect with one store of `tag`.
    copy_end_ns: Word,
    /// What the queue's `worked_ns` reads when this command is done.
    pub work_end_ns: Word,
    /// When the GPU first sees the command. Once it has finished, when it did.
    pub time_ns: Word,
}

impl Slot {
    pub fn stage(&self) -> Stage {
        let (tag, operand) = (self.tag.get(), self.operand.get());
        let small = tag >> 8;
        match tag & 0xff {
            0 => Stage::Kernel { count: small },
            1 => Stage::Arriving { id: operand, parties: small },
            2 => Stage::Spinning { id: operand },
            3 => Stage::Fault,
            4 => Stage::Event { timed: small != 0 },
            5 => Stage::Wait(Fence { queue: index(small), seq: operand }),
            6 => Stage::Copy { engine: index(small), ns: operand },
            7 => Stage::Copying { engine: index(small), end_ns: self.copy_end_ns.get() },
            _ => Stage::Gate,
        }
    }

    pub fn set_stage(&self, stage: Stage) {
        let (variant, small, operand) = match stage {
            Stage::Kernel { count } => (0, count, None),
            Stage::Arriving { id, parties } => (1, parties.min(u64::MAX >> 8), Some(id)),
            Stage::Spinning { id } => (2, 0, Some(id)),
            Stage::Fault => (3, 0, None),
            Stage::Event { timed } => (4, u64::from(timed), None),
            Stage::Wait(fence) => (5, fence.queue as u64, Some(fence.seq)),
            Stage::Copy { engine, ns } => (6, engine as u64, Some(ns)),
            Stage::Copying { engine, end_ns } => {
                self.copy_end_ns.set(end_ns);
                (7, engine as u64, None)
            }
            Stage::Gate => (8, 0, None),
        };
        if let Some(operand) = operand {
            self.operand.set(operand);
        }
        self.tag.set(small << 8 | variant);
    }
}

#[repr(C)]
pub(super) struct Queue {
    /// Absent while the queue is free.
    pub context: Word,
    pub submitted: Word,
    pub finished: Word,
    /// GPU time given to the queue, and asked of it, since the machine began.
    pub worked_ns: Word,
    pub work_end_ns: Word,
    /// The last gate that the host has opened.
    pub opened: Word,
    /// The last command that may leave the GPU with nothing to do.
    pub last_stall: Word,
    pub last_rendezvous: Word,
}

impl Queue {
    pub fn pending(&self) -> u64 {
        self.submitted.get().saturating_sub(self.finished.get())
    }
}

#[repr(C)]
pub(super) struct Context {
    /// Absent while the context is free.
    pub process: Word,
    pub gpu: Word,
    pub faulted: Word,
}

#[repr(C)]
pub(crate) struct Gpu {
    /// The context that has the GPU, or is being switched to.
    pub(super) holder: Word,
    /// The last holder, which can come back without a switch.
    pub(super) loaded: Word,
    pub(super) switch_end_ns: Word,
    pub(super) slice_end_ns: Word,
    pub(super) copies_end_ns: [Word; 3],
    pub switches: Word,
    pub busy: BusyTime,
}

/// What one process has run on one GPU.
#[repr(C)]
pub(crate) struct Meter {
    pub busy: BusyTime,
    pub kernels: Word,
    pub timed_events: Word,
    pub untimed_events: Word,
}

impl Meter {
    pub fn clear(&self) {
        let BusyTime { total_ns, period, in_period_ns, in_previous_ns } = &self.busy;
        let counts = [&self.kernels, &self.timed_events, &self.untimed_events];
        for word in [total_ns, period, in_period_ns, in_previous_ns].into_iter().chain(counts) {
            word.set(0);
        }
    }
}

/// Time spent in kernels: in all, and in the last two sample periods that had any.
#[repr(C)]
pub(crate) struct BusyTime {
    pub total_ns: Word,
    period: Word,
    in_period_ns: Word,
    in_previous_ns: Word,
}

impl BusyTime {
    pub(super) fn add(&self, from_ns: u64, to_ns: u64, period_ns: u64) {
        self.total_ns.add(to_ns - from_ns);
        let period = to_ns / period_ns;
        let start_ns = period * period_ns;
        if period != self.period.get() {
            let carried_ns = self.in_period(period.saturating_sub(1));
            self.in_previous_ns.set(carried_ns + start_ns.saturating_sub(from_ns).min(period_ns));
            self.in_period_ns.set(0);
            self.period.set(period);
        }
        self.in_period_ns.add(to_ns - from_ns.max(start_ns));
    }

    /// Busy time in the sample period with this number, if it is one of the last two.
    pub fn in_period(&self, period: u64) -> u64 {
        match self.period.get().checked_sub(period) {
            Some(0) => self.in_period_ns.get(),
            Some(1) => self.in_previous_ns.get(),
            _ => 0,
        }
    }
}
