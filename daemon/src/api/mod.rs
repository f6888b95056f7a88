//! The control API: HTTP with JSON, on a Unix socket in the table's folder.

mod client;
mod peer;
mod routes;
pub(crate) mod server;
mod text;
mod types;

pub use client::{Client, Unreachable, Unresponsive};
pub use routes::read_body;
pub use text::Text;
pub(crate) use text::quoting;
pub use types::{Code, GpuView, GrantView, Kind, Pick, Refusal, Request, SliceView};

use gpufrac_table::Folder;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

pub const SOCKET: &str = "control.sock";
/// Room to name the most GPUs by UUID in every list of a request.
const MAX_BODY_BYTES: usize = 64 << 10;

/// A path to the socket in the open folder `dir` that fits an address, which holds only 107 bytes.
fn socket_in(dir: &File) -> PathBuf {
    format!("/proc/self/fd/{}/{SOCKET}", dir.as_raw_fd()).into()
}

fn at_socket<T>(folder: &Folder, action: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let dir = File::open(folder.path())?;
    action(&socket_in(&dir))
}
