//! The release files, installed and run in containers as users would. `scripts/test-release` builds
//! them and runs these. Only `reach` needs nothing more than the other tests.

mod cdi;
mod containers;
mod guides;
mod install;
mod node;
mod reach;
mod rights;
mod sandbox;

use gpufrac_tests::{Finished, Process, eventually, repository};
use node::Node;
use sandbox::Sandbox;
use std::path::PathBuf;

const GIB: u64 = 1 << 30;
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// What `scripts/package` wrote.
fn dist_dir() -> PathBuf {
    let dir = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).with_file_name("dist");
    assert!(dir.is_dir(), "{dir:?} is missing; scripts/package makes it");
    dir
}
