//! A simulated machine with NVIDIA GPUs.
//!
//! The machine is one sparse file that every process maps. It has no thread of its own: whoever
//! takes its lock first brings it up to the present. Tests and demos use [`Machine`] to create one
//! and to read its [`Record`]. The simulated `libcuda.so.1` and `libnvidia-ml.so.1` reach it
//! through [`client`] and [`monitor`].

mod accounting;
pub mod card;
mod checkpoint;
pub mod client;
pub mod clock;
mod engine;
mod fault;
pub mod ffi;
mod host_memory;
mod liveness;
mod machine;
pub mod mig;
mod model;
pub mod monitor;
mod power;
mod record;
mod spec;
mod sweep;
mod sync;

pub use checkpoint::{CheckpointRecord, ProcessState};
pub use fault::Fault;
pub use machine::{CUDA_LIBRARY, DIR_VARIABLE, Machine, NVML_LIBRARY, SYSROOT_VARIABLE};
pub use model::{Model, Profile};
pub use record::{GpuRecord, InstanceRecord, ProcessRecord, Record, Usage};
pub use spec::{Spec, Timing, Utilisation};

/// The most GPUs that a machine can have: a few more than gpufrac manages.
pub const MAX_GPUS: usize = 136;
/// The most MIG devices on one GPU.
const MAX_PARTS: usize = 7;
/// What has time and memory of its own: first the whole GPUs, then each one's MIG devices.
const DEVICES: usize = MAX_GPUS * (1 + MAX_PARTS);
/// The most process slots. [`Spec::most_processes`] says how many a machine fills at once.
const PROCESS_SLOTS: usize = 16_384;
/// Slots beyond those, which keep the record of processes that have exited.
const SPARE_SLOTS: usize = 3072;
