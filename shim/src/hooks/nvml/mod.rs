//! The NVML hooks, which show a monitor only its tenant's part of a GPU.

mod lifetime;
mod memory;
mod processes;
mod utilisation;
mod view;

use crate::loader::hook::Hook;

pub static HOOKS: [&[Hook]; 4] =
    [lifetime::HOOKS, memory::HOOKS, processes::HOOKS, utilisation::HOOKS];
