//! What passes over a load's stdin and stdout, as one JSON value a line.
//!
//! The load speaks first, with [`Ready`]. Each of its lines is `{"Ok": …}` or `{"Err": "why"}`.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Request {
    Go,
    Pause,
    Progress,
    Latencies,
    Passes,
    Memory,
    Fill { block_bytes: usize, max_blocks: usize },
    Free,
    WritePattern,
    CheckPattern,
    Probe(Probe),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ready {
    pub gpu_name: String,
    pub memory: Memory,
}

/// As `cuMemGetInfo` gives it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Memory {
    pub free_bytes: usize,
    pub total_bytes: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    /// The lengths of finished kernels, without the driver's overhead. The kernels report it every
    /// 100 µs. On a driver that runs no kernel code, it is only what the load has waited for.
    pub work_ns: u64,
    /// Steps whose launches have all returned.
    pub steps: u64,
    /// CPU time of every thread but the one that answers requests.
    pub cpu_ns: u64,
}

/// The GPU finished a replay's `count`th pass, this long after the first began.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FinishedPass {
    pub count: u64,
    pub at_s: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filled {
    /// All that the load now holds from filling.
    pub held_bytes: usize,
    /// Whether it ended in `CUDA_ERROR_OUT_OF_MEMORY`.
    pub refused: bool,
}

/// A measurement of the driver, for a load that is paused. Times are for one call or kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Probe {
    /// The mean over one batch, which starts on an idle stream.
    LaunchCpuNs {
        batch: u32,
    },
    /// The same with a grid that no earlier launch has had.
    NewShapeLaunchCpuNs {
        batch: u32,
    },
    /// The same with `live` streams, which have all been used. It goes round the first `used`.
    StreamsLaunchCpuNs {
        batch: u32,
        live: usize,
        used: usize,
    },
    RecordCpuNs {
        batch: u32,
        timed: bool,
    },
    /// An allocation and its free.
    AllocationCpuNs {
        batch: u32,
        bytes: usize,
    },
    /// The same with sizes that keep changing, from 1 B to 8 MiB.
    NewSizeAllocationCpuNs {
        batch: u32,
    },
    /// `cuMemAllocAsync`, a launch with a new grid, and `cuMemFreeAsync`.
    PoolAllocationCpuNs {
        batch: u32,
    },
    LaunchAndSynchroniseNs,
    /// What a queued kernel takes beyond its length.
    KernelOverheadNs,
    TimedEventGpuNs,
    /// Needs another process to be saturating the GPU.
    TimeSliceNs,
    /// Needs another process to be saturating the GPU.
    ContextSwitchNs,
    QueueDepth,
    ContextBytes,
    /// What the card loses to each of 64 blocks.
    BlockCostBytes {
        bytes: usize,
    },
    NvmlSampleNs,
}
