//! What a trace comes down to. All of it is plain data.

use serde::{Deserialize, Serialize};

/// One pass over a trace, made to be repeated. Every kind of id counts from 0.
///
/// The steps of all host threads form one sequence, because a trace doesn't show how threads wait
/// for each other, and PyTorch's mostly take turns. A step begins when the one before has returned.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    pub steps: Vec<Step>,
    pub graphs: Vec<Graph>,
    /// How many distinct kernel names there are.
    pub kernels: u32,
    pub streams: u32,
    pub events: u32,
    pub threads: u32,
    /// How long the pass took when it was recorded, with its collectives.
    pub recorded_ns: u64,
    /// For how much of the pass at least one of its kernels was running.
    pub busy_ns: u64,
    pub omissions: Omissions,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Step {
    pub thread: u32,
    /// The host's own time before the call. The first step's includes the end of the pass before.
    pub gap_ns: u64,
    /// The host's time inside the call, less any that it spent blocked on the GPU.
    pub call_ns: u64,
    pub op: Op,
}

/// A driver call. Streams don't synchronise with each other unless a step says so.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Op {
    /// Queues work and returns.
    Submit {
        stream: u32,
        work: Work,
    },
    /// Queues a copy, and returns when the stream has finished it.
    BlockingCopy {
        stream: u32,
        direction: Direction,
        bytes: u64,
        ns: u64,
    },
    LaunchGraph {
        stream: u32,
        graph: u32,
    },
    RecordEvent {
        stream: u32,
        event: u32,
    },
    /// Later work on the stream waits for the event's latest record, if there has been one.
    StreamWait {
        stream: u32,
        event: u32,
    },
    SynchroniseStream {
        stream: u32,
    },
    /// Waits for the event's latest record, which may be in the pass before, if there has been one.
    SynchroniseEvent {
        event: u32,
    },
    SynchroniseDevice,
}

/// Something that the GPU does, and how long it took.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Work {
    /// `grid` and `block` are within CUDA's bounds.
    Kernel {
        kernel: u32,
        grid: [u32; 3],
        block: [u16; 3],
        ns: u64,
    },
    Copy {
        direction: Direction,
        bytes: u64,
        ns: u64,
    },
    Memset {
        bytes: u64,
        ns: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Direction {
    ToDevice,
    ToHost,
    OnDevice,
}

/// A chain of nodes. Where branches overlapped, the later node is shortened by the overlap.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Graph {
    pub nodes: Vec<Work>,
}

/// What the program lacks of the job that was profiled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Omissions {
    /// The trace has more than [`MAX_EVENTS`](crate::MAX_EVENTS), and only the earliest were kept.
    pub is_cut: bool,
    /// The file breaks off.
    pub is_truncated: bool,
    /// NCCL and RCCL kernels, which mostly wait for other ranks.
    pub collectives: u64,
    /// GPU work whose launch came before the profile began.
    pub launched_earlier: u64,
    /// Only the busiest GPU is kept.
    pub other_gpus: u64,
}

impl Work {
    pub fn ns(mut self) -> u64 {
        *self.ns_mut()
    }

    pub(crate) fn with_ns(mut self, ns: u64) -> Self {
        *self.ns_mut() = ns;
        self
    }

    fn ns_mut(&mut self) -> &mut u64 {
        let (Self::Kernel { ns, .. } | Self::Copy { ns, .. } | Self::Memset { ns, .. }) = self;
        ns
    }
}

impl Program {
    /// The GPU work that a call queues.
    pub fn work_of(&self, op: Op) -> impl Iterator<Item = Work> {
        let (single, nodes) = match op {
            Op::Submit { work, .. } => (Some(work), &[][..]),
            Op::BlockingCopy { direction, bytes, ns, .. } => {
                (Some(Work::Copy { direction, bytes, ns }), &[][..])
            }
            Op::LaunchGraph { graph, .. } => (None, &self.graphs[graph as usize].nodes[..]),
            _ => (None, &[][..]),
        };
        single.into_iter().chain(nodes.iter().copied())
    }

    /// All the GPU work of one pass.
    pub fn work(&self) -> impl Iterator<Item = Work> {
        self.steps.iter().flat_map(|step| self.work_of(step.op))
    }
}
