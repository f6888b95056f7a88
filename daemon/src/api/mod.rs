//! The control API: HTTP with JSON, on a Unix socket in the table's folder.

mod client;
mod routes;
pub(crate) mod server;
mod text;
mod types;

pub use client::{Client, Unreachable};
pub use routes::read_body;
pub use text::Text;
pub(crate) use text::quoting;
pub use types::{Code, GpuView, GrantView, Kind, Pick, Refusal, Request, SliceView};

use gpufrac_table::Folder;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

pub const SOCKET: &str = "control.sock";
/// Room to name the most GPUs by UUID in every list of a request.
const MAX_BODY_BYTES: usize = 64 << 10;

/// Calls `action` with a path to the socket that fits an address, which holds only 107 bytes.
fn at_socket<T>(folder: &Folder, action: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let dir = File::open(folder.path())?;
    action(Path::new(&format!("/proc/self/fd/{}/{SOCKET}", dir.as_raw_fd())))
}
