//! The daemon's record of who held what, and how much of it they used.

mod recorder;
mod store;
mod tracker;

pub use recorder::Recorder;
pub use store::{History, read};

use serde::{Deserialize, Serialize};

/// Fields may be added to a [`Stay`]; one that changes meaning raises this.
pub const VERSION: u32 = 1;

/// One tenant on one GPU, from its first process's arrival to its last one's exit.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Stay {
    pub version: u32,
    /// As in the snapshot, it tells apart tenants that have the same name.
    pub id: String,
    pub name: String,
    /// The owner of its first process.
    pub uid: u32,
    pub gpu: String,
    /// In milliseconds since the Unix epoch.
    pub first_seen_ms: u64,
    pub last_seen_ms: u64,
    /// For how long a daemon watched it.
    pub seconds: f64,
    pub gpu_seconds: f64,
    /// The share that was set for it, times how long it had that.
    pub share_seconds: f64,
    /// The largest that was set for it.
    pub quota_bytes: Option<u64>,
    pub peak_bytes: u64,
    /// Its quota, or its use where it had none, times how long it had that.
    pub held_byte_seconds: f64,
    pub used_byte_seconds: f64,
}
