//! The server of the control API. `gpufrac_api` has its types and its client.

mod peer;
mod routes;
pub(crate) mod server;

pub use routes::read_body;

use gpufrac_api::socket_in;
use gpufrac_table::Folder;
use std::fs::File;
use std::io;
use std::path::Path;

/// Enough to name every GPU by UUID in every list of a request.
const MAX_BODY_BYTES: usize = 64 << 10;

fn at_socket<T>(folder: &Folder, action: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let dir = File::open(folder.path())?;
    action(&socket_in(&dir))
}
