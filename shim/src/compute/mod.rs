//! The compute share: measuring what a program runs, and delaying its launches.
//!
//! `gpufrac_policy::compute` decides. This module tells it what is in flight. Most launches only add
//! to their stream's [`tally`]. Every few hundred, or every millisecond of work, one is a
//! [`checkpoint`]: it is timed between two events, which also close the run of launches before it,
//! and it is the only place where a launch can wait.

mod captures;
mod checkpoint;
mod device;
mod hooks;
mod kernels;
mod lane;
mod lifecycle;
mod meter;
mod tally;
mod waiting;

pub use hooks::HOOKS;
pub use lifecycle::Closing;

use crate::session::Session;
use meter::{Meter, Meters};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

#[derive(Default)]
pub struct Compute {
    tallies: tally::Cache,
    meters: Meters,
    captures: captures::Captures,
    closing_contexts: AtomicUsize,
    /// A long copy or a wait has been submitted since the last synchronise.
    is_copying: AtomicBool,
}

/// The helper thread's turn. Returns when it next wants one.
pub fn tick(session: &'static Session) -> Option<Instant> {
    let due = session.compute.meters.iter().filter_map(Meter::tick).min()?;
    Some(Instant::now() + Duration::from_nanos(due.saturating_sub(gpufrac_table::now_ns())))
}
