//! NVML: the hooks that show a monitor only its tenant's GPU, and the shim's own use of it.

#[macro_use]
mod reentry;

mod buffers;
mod client;
mod lifetime;
mod memory;
mod processes;
mod utilisation;
mod view;

pub use client::{Device, Listed, nvidia_smi_index};
pub use lifetime::load;
pub use view::View;

use crate::loader::hook::Hook;
use gpufrac_policy::GpuUuid;
use std::collections::BTreeMap;
use std::sync::Mutex;

pub static HOOKS: [&[Hook]; 4] =
    [lifetime::HOOKS, memory::HOOKS, processes::HOOKS, utilisation::HOOKS];

#[derive(Default)]
pub struct State {
    indices: Mutex<BTreeMap<GpuUuid, Option<u32>>>,
    meters: Mutex<BTreeMap<GpuUuid, utilisation::Meter>>,
}
