//! This machine: its GPUs through NVML, their MIG layouts and power limits, its processes and users,
//! and [snapshots](snapshot) of what each tenant gets. The daemon and the commands both use it.

pub mod bin;
pub mod eviction;
pub mod files;
pub mod mig;
pub mod nvml;
pub mod power;
pub mod process_tree;
mod select;
mod signals;
pub mod snapshot;
pub mod users;

pub use nvml::{Card, Nvml};
pub use select::{InstanceSelector, choose, is_among, is_named_by, list_cards};
pub use signals::Signals;
