//! The shared-memory table through which the tenants of a GPU meet.
//!
//! A [`Folder`] holds the grants, which only the daemon writes, and one file of live state per GPU,
//! which shims write. Nothing in it is a lock: a process that is stopped or killed at any step holds
//! nobody up. Whatever is read from it is checked, since any tenant may have written it.
//!
//! The protocols reach shared memory and the kernel only through `atomic`, `clock`, `futex` and
//! `mapping`. `tests/model` puts loom behind those four names, and checks the rest as it is.

mod account;
mod ancestry;
mod clock;
mod container;
mod cross_gpu;
mod encoding;
mod error;
mod export;
mod folder;
mod futex;
mod grants;
mod identity;
mod jobs;
mod layout;
mod live;
mod liveness;
mod mapping;
mod mark;
mod member;
mod own_command;
mod procfs;
mod record;
mod reservation;
mod scheduler_slot;
mod settings;
mod siblings;
mod sigbus;
mod slot;
mod snapshot;
mod staging;
mod standing;
#[cfg(test)]
mod tests;
mod trace;
mod upkeep;
mod verdict;

use std::sync::atomic;

pub use account::Totals;
pub use ancestry::{hand_down, inherited_tree, own_variables};
pub use clock::now_ns;
pub use cross_gpu::CrossGpuActivity;
pub use error::Error;
pub use folder::Folder;
pub use grants::MAX_GRANTS;
pub use identity::{declared_tenant, identify};
pub use layout::MAX_PROCESSES;
pub use mark::{MARKS, mark_of, set_mark};
pub use member::Member;
pub use own_command::OwnCommand;
pub use scheduler_slot::{Futex, SchedulerSlot};
pub use settings::{read_settings, settings_in_force};
pub use snapshot::{GpuSnapshot, ProcessSnapshot, TenantSnapshot};
pub use standing::Standing;
pub use trace::{SlotTrace, Traces};
pub use verdict::Refusal;
