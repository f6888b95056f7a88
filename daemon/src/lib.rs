//! The daemon, and the view of a machine that it shares with the commands that report.
//!
//! A [`Daemon`] grants what its [`Config`] says and what a [`Client`] asks for, as far as the
//! machine's [`Card`]s can keep it, and keeps the grants published. It is never on a tenant's launch
//! or allocation path. An [`Observer`] takes [`snapshot::Snapshot`]s, with or without a daemon.

mod admission;
pub mod api;
pub mod cdi;
mod config;
pub mod hardware;
mod ledger;
pub mod metrics;
pub mod nvml;
mod presence;
mod serve;
mod signals;
pub mod snapshot;
mod state;
mod tree;
pub mod usage;
mod users;
mod watch;

pub use admission::{admit, list as list_cards};
pub use api::Client;
pub use config::{Config, GroupConfig, Members, TenantConfig};
pub use ledger::{is_among, is_named_by, preview, stored_grants, stored_names};
pub use nvml::{Card, Nvml};
pub use serve::{Claim, Daemon};
pub use signals::Signals;
pub use snapshot::Observer;
pub use state::{chosen as chosen_state_dir, state_dir};
pub use tree::status_field;
pub use users::{current_uid, parse_user};
pub use watch::Watch;

/// Takes one line for the operator.
pub type Log = fn(&str);
