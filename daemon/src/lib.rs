//! The daemon: it admits grants, queues jobs, and serves the control API and metrics.
//!
//! A [`Daemon`] grants what its [`Config`] says and what clients ask for, as far as the machine's
//! GPUs can keep it, and keeps the grants published. It is never on a tenant's launch or allocation
//! path.

mod admission;
pub mod api;
mod config;
mod hardware;
mod ledger;
pub mod metrics;
mod serve;
pub mod usage;
mod watch;

pub use admission::admit;
pub use config::{Config, GroupConfig, Members, TenantConfig};
pub use ledger::preview;
pub use serve::{Claim, Daemon};
pub use watch::Watch;

/// Takes one line for the operator.
pub type Log = fn(&str);
