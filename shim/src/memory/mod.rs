//! The memory quota.
#![allow(dead_code)]

use crate::Status;
use crate::gpu::Gpu;
use crate::session::Session;
use gpufrac_driver::cuda::{CUgraphExec, CUstream};
use gpufrac_policy::GpuUuid;
use std::time::Instant;

pub static HOOKS: &[crate::loader::hook::Hook] = &[];

#[derive(Default)]
pub struct Memory {}

#[derive(Default)]
pub struct Ledger {}

/// The helper thread's turn. Returns when it next wants one.
pub fn tick(_session: &'static Session) -> Option<Instant> {
    None
}

/// Launches or uploads a graph, unless its allocations would pass the quota.
#[inline]
pub fn with_graph_memory(
    _session: &'static Session,
    _graph: CUgraphExec,
    _stream: CUstream,
    launch: impl FnOnce() -> Status,
) -> Status {
    launch()
}

/// A kernel has just been launched for the first time, which may have loaded code or grown local memory.
pub fn note_new_kernel(_session: &'static Session, _gpu: &'static Gpu) {}

pub fn nvidia_smi_index(_uuid: GpuUuid) -> Option<u32> {
    None
}
