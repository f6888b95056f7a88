//! The server of the control API. `gpufrac_api` has its types and its client.

mod peer;
mod routes;
pub(crate) mod server;

pub use routes::read_body;

/// Enough to name every GPU by UUID in every list of a request.
const MAX_BODY_BYTES: usize = 64 << 10;
