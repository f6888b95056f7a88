//! Sharing a GPU's time.

mod account;
mod activity;
mod admission;
mod charges;
mod estimator;
mod lease;
mod progress;
mod room;
mod scheduler;
mod shared;
mod state;
mod survey;
mod tally;
mod tracker;
mod tuning;

pub use account::is_in_debt;
pub use admission::{Launch, Plan, Submission, Verdict};
pub use scheduler::Scheduler;
pub use shared::{Peer, Relation, SharedState, Status, Terms, Word};
pub use state::State;
pub use tally::{Kernel, Prices, Tally, scatter};
pub use tracker::{ContextId, Driver, Event, Recorded, StreamId};
pub use tuning::{TUNING, Tuning};

/// A duration, or a time on a clock that all the processes of the machine share.
pub type Ns = i64;

pub const MICROSECOND: Ns = 1_000;
pub const MILLISECOND: Ns = 1_000_000;
pub const SECOND: Ns = 1_000_000_000;

#[expect(clippy::cast_possible_truncation, reason = "it saturates")]
fn scale(ns: Ns, factor: f64) -> Ns {
    (ns as f64 * factor) as Ns
}

/// From a half to one and a half times `ns`, in an order that no program falls in step with.
fn jittered(ns: Ns, now: Ns) -> Ns {
    ns / 2 + (scatter(now.cast_unsigned()) >> u32::BITS).cast_signed() % ns
}
