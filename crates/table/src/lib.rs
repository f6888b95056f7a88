//! The shared-memory table through which the tenants of a GPU meet.
//!
//! A [`Folder`] holds the grants, which only the daemon writes, and one file of live state per GPU,
//! which shims write. Nothing in it is a lock: a process that is stopped or killed at any step holds
//! nobody up. Whatever is read from it is checked, since any tenant may have written it.
//!
//! The protocols reach shared memory and the kernel only through `atomic`, `clock`, `futex` and
//! `mapping`. `tests/model` puts loom behind those four names, and checks the rest as it is.

mod account;
mod clock;
mod counters;
mod cross_gpu;
mod encoding;
mod error;
mod export;
mod fit;
mod folder;
mod futex;
mod grants;
mod idle;
mod layout;
mod live;
mod liveness;
mod mapping;
mod member;
mod notifier;
mod refusal;
mod reservation;
mod roster_snapshot;
mod scheduler_slot;
mod siblings;
mod sigbus;
mod slot;
mod snapshot;
mod staging;
mod swap;
mod swap_slot;
#[cfg(test)]
mod tests;
mod upkeep;
mod watch;

use std::sync::atomic;

pub use account::Totals;
pub use clock::{now_ms, now_ns};
pub use counters::{Counters, SlotPeaks};
pub use cross_gpu::CrossGpuActivity;
pub use error::Error;
pub use fit::OverQuota;
pub use folder::{Folder, current_uid, file_id, open as open_file};
pub use grants::{DAEMON_GRANTS, MAX_GRANTS, SLURM_GRANTS};
pub use layout::MAX_PROCESSES;
pub use mapping::pid_namespace;
pub use member::Member;
pub use refusal::{Refusal, RefusalCause};
pub use roster_snapshot::RosterSnapshot;
pub use scheduler_slot::{Futex, SchedulerSlot};
pub use snapshot::{GpuSnapshot, ProcessSnapshot, TenantSnapshot};
pub use staging::replace_file;
pub use swap_slot::SwapRequest;
pub use watch::{SLEEP_PERIOD, UPKEEP_PERIOD};
