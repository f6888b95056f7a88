//! The memory quota, judged by what the simulated card really loses.

mod arguments;
mod arrival;
mod blocks;
mod card;
mod checkpoint;
mod contexts;
mod failures;
mod fill;
mod graphs;
mod implicit;
mod local;
mod neighbours;
mod nvml;
mod nvml_arguments;
mod pools;
mod processes;
mod queries;
mod random;
mod simulator;
mod steps;
mod vmm;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
const OUT_OF_MEMORY: u64 = 2;
/// What the simulated card loses to a context, rounded up.
const CONTEXT: u64 = 527 * MIB;
