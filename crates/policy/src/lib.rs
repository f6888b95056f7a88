//! The rules of gpufrac: units, what each tenant is due, swapping, placement and MIG planning.
//!
//! Everything here is pure. Time is an argument, and nothing does I/O.

#![forbid(unsafe_code)]

mod budget;
mod gpu;
mod grant;
mod keywords;
mod limits;
pub mod mig;
mod name;
pub mod placement;
mod roster;
mod shortage;
pub mod swap;
mod units;

pub use budget::{Budget, MAX_SUBTENANTS, Subtenant};
pub use gpu::{Gpu, GpuSelector, GpuUuid, MAX_GPUS, PerGpu};
pub use grant::{GpuGrants, Grant, Grants, is_system_user, is_whole_gpu};
pub use keywords::{LogLevel, Mode, OnIdle, Placement, Priority, Scope, Swap};
pub use limits::{Limits, SETTINGS_FILE, Source, Sourced};
pub use name::{TenantKey, TenantName, printable};
pub use roster::{Declaration, Roster, Tenant};
pub use shortage::Shortage;
pub use units::{Bytes, Compute, Expected, Memory, Share};
