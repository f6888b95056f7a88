//! A program that is ready for a load to replay: a trace's, or the hog's.

use crate::interrupt::Interruptible;
use crate::load::{Replay, Shape};
use anyhow::{Context, Result};
use gpufrac_sim::Timing;
use gpufrac_trace::{Direction, Omissions, Op, Program, Step, Work};
use std::fs::File;
use std::io::{BufWriter, IntoInnerError};
use std::path::Path;
use tempfile::NamedTempFile;

pub const HOG_KERNEL_NS: u64 = 1_000_000;
/// The hog queues this many batches of this many kernels, as the benchmark's other hogs do.
const HOG_BATCHES: u32 = 4;
const HOG_BATCH_KERNELS: u32 = 4;

/// Only a summary stays in memory.
pub struct Job {
    pub kernels: usize,
    pub recorded_ns: u64,
    pub busy_ns: u64,
    pub omissions: Omissions,
    file: NamedTempFile,
}

impl Job {
    /// `simulated` is the simulator's timing, if it is to run there.
    pub fn read(trace: &Path, simulated: Option<&Timing>) -> Result<Self> {
        let read = || Program::read(Interruptible(File::open(trace)?));
        let mut program = read().with_context(|| format!("can't replay {trace:?}"))?;
        if let Some(timing) = simulated {
            keep_transfer_times(&mut program, timing);
        }
        Self::new(&program)
    }

    /// Always has kernels waiting.
    pub fn hog() -> Result<Self> {
        let (grid, ns) = ([Shape::saturating(HOG_KERNEL_NS).grid, 1, 1], HOG_KERNEL_NS);
        let work = Work::Kernel { kernel: 0, grid, block: [32, 1, 1], ns };
        let ops = (0..HOG_BATCHES).flat_map(|event| {
            let oldest = Op::SynchroniseEvent { event: (event + 1) % HOG_BATCHES };
            let kernels = (0..HOG_BATCH_KERNELS).map(move |_| Op::Submit { stream: 0, work });
            kernels.chain([Op::RecordEvent { stream: 0, event }, oldest])
        });
        let pass_ns = u64::from(HOG_BATCHES * HOG_BATCH_KERNELS) * ns;
        Self::new(&Program {
            steps: ops.map(|op| Step { thread: 0, gap_ns: 0, call_ns: 0, op }).collect(),
            kernels: 1,
            streams: 1,
            events: HOG_BATCHES,
            threads: 1,
            recorded_ns: pass_ns,
            busy_ns: pass_ns,
            ..Program::default()
        })
    }

    fn new(program: &Program) -> Result<Self> {
        let write = || {
            let mut writer = BufWriter::new(NamedTempFile::with_prefix("gpufrac-replay-")?);
            serde_json::to_writer(&mut writer, program)?;
            writer.into_inner().map_err(IntoInnerError::into_error)
        };
        let file = write().context("can't write a temporary file")?;
        let kernels = program.work().filter(|work| matches!(work, Work::Kernel { .. })).count();
        let Program { recorded_ns, busy_ns, omissions, .. } = *program;
        Ok(Self { kernels, recorded_ns, busy_ns, omissions, file })
    }

    pub fn replay(&self) -> Replay {
        Replay { program: self.file.path().into() }
    }
}

/// Resizes copies and memsets so that, like kernels, they take as long as when they were recorded.
fn keep_transfer_times(program: &mut Program, timing: &Timing) {
    let bytes_in = |direction, ns: u64| {
        let per_second = match direction {
            Direction::OnDevice => timing.device_copy_bytes_per_second,
            Direction::ToDevice | Direction::ToHost => timing.copy_bytes_per_second,
        };
        ns.saturating_mul(per_second / 1_000_000) / 1_000
    };
    let resize = |work: &mut Work| match work {
        Work::Copy { direction, bytes, ns } => *bytes = bytes_in(*direction, *ns),
        Work::Memset { bytes, ns } => *bytes = bytes_in(Direction::OnDevice, *ns),
        Work::Kernel { .. } => {}
    };
    program.graphs.iter_mut().flat_map(|graph| &mut graph.nodes).for_each(resize);
    for step in &mut program.steps {
        match &mut step.op {
            Op::Submit { work, .. } => resize(work),
            Op::BlockingCopy { direction, bytes, ns, .. } => *bytes = bytes_in(*direction, *ns),
            _ => {}
        }
    }
}
