//! The daemon, and the view of a machine that it shares with the commands that report.
//!
//! A [`Config`] is checked against the machine's [`Card`]s by [`admit`], and a [`Daemon`] keeps the
//! resulting grants published. It is never on a tenant's launch or allocation path. An [`Observer`]
//! takes [`snapshot::Snapshot`]s, with or without a daemon.

mod admission;
pub mod cdi;
mod config;
pub mod hardware;
pub mod metrics;
pub mod nvml;
mod presence;
mod serve;
mod signals;
pub mod snapshot;
pub mod usage;
mod users;

pub use admission::admit;
pub use config::{Config, TenantConfig};
pub use nvml::{Card, Nvml};
pub use serve::Daemon;
pub use signals::Signals;
pub use snapshot::Observer;
pub use users::current_uid;
