//! The daemon: it admits grants, queues jobs, and serves the control API and metrics.
//!
//! It grants what its config says and what clients ask for, as far as the machine's GPUs can keep
//! it, and keeps the grants published. It is never on a tenant's launch or allocation path.
//! [`run`] starts it.

mod admission;
mod api;
mod config;
mod hardware;
mod metrics;
mod registry;
mod serve;
mod start;
mod sweep;
mod usage;

pub use start::{Options, run};
// The parsers that tests/fuzz drives.
pub use {admission::admit, api::read_body, config::Config, metrics::Listen};

use std::io::Write;

/// One line for the operator. Unlike `eprintln!`, it survives a reader that has gone.
fn log(line: impl std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("gpufrac: {line}\n").as_bytes());
}

/// Such as "1 job" or "2 jobs".
fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
