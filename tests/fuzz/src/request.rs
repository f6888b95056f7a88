//! The control API's bodies.

use crate::check;
use gpufrac_api::{Pick, Request};
use gpufrac_daemon::read_body;

pub fn run(input: &[u8]) {
    let _ = read_body::<Pick>(input).map_err(check::error);
    // A waiting job's request is stored, and has to mean the same after a restart.
    if let Ok(request) = read_body::<Request>(input).map_err(check::error) {
        assert_eq!(read_body(&serde_json::to_vec(&request).unwrap()), Ok(request));
    }
}
