//! The compute share: the part that talks to the driver.
//!
//! `gpufrac_scheduler` measures and decides. This module tells it of the program's calls, answers
//! its questions, and carries out what it says: record an event, sleep, or go on.

mod captures;
mod device;
mod handles;
mod hooks;
mod launch;
mod lifecycle;
mod meter;
mod streams;
mod waiting;

pub use hooks::HOOKS;
pub use lifecycle::Closing;

use crate::session::Session;
use gpufrac_scheduler::Ns;
use meter::{Meter, Meters};
use std::time::{Duration, Instant};

#[derive(Default)]
pub struct Compute {
    streams: streams::Cache,
    meters: Meters,
    captures: captures::Captures,
}

fn now() -> Ns {
    gpufrac_table::now_ns().cast_signed()
}

fn time_until(time: Ns) -> Duration {
    Duration::from_nanos((time - now()).max(0).cast_unsigned())
}

/// The helper thread's turn. Returns when it next wants one.
pub fn tick(session: &'static Session) -> Option<Instant> {
    let due = session.compute.meters.iter().filter_map(Meter::tick).min()?;
    Some(Instant::now() + time_until(due))
}
