//! The daemon's control API, as its clients see it: HTTP with JSON, on a Unix socket in the table's
//! folder.

mod client;
mod describe;
mod lock;
#[cfg(feature = "axum")]
mod response;
mod text;
mod types;

pub use client::{Client, Unreachable, Unresponsive};
/// What a [`Client`] is made from.
pub use gpufrac_table::Folder;
pub use lock::{DaemonLock, LOCK_FILE, daemon_pid, ofd_lock};
pub use text::{Text, abbreviate};
pub use types::{
    ApiError, Code, Evict, EvictionView, GpuGrantView, GpuView, GrantView, Kind, Pick, Request,
    Wait,
};

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::time::Duration;

pub const SOCKET: &str = "control.sock";
/// The daemon closes a connection after this long.
pub const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the daemon holds a request that waits for the queue. It ends before its connection does.
pub const LONG_POLL_TIMEOUT: Duration = Duration::from_secs(20);

/// A path to the socket in the open folder `dir` that fits an address, which holds only 107 bytes.
pub fn socket_in(dir: &File) -> PathBuf {
    format!("/proc/self/fd/{}/{SOCKET}", dir.as_raw_fd()).into()
}
