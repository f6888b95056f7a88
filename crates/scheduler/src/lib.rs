//! Shares one GPU's time among processes that don't know of each other.
//!
//! The driver gives every context that has work an equal time slice, and nothing can take back a
//! launch. So there is one lever, which is to delay a launch, and one instrument, which is an event
//! recorded in a stream. This crate decides when to use each. It has no I/O, clock or thread: the
//! shim passes it the time, a [`Driver`] and the [`SharedState`], and carries out its [`Decision`]s.
//! There is no scheduler process either. Every process runs these rules on the same shared words.
//!
//! # Measuring
//!
//! The *tracker* follows each stream's queue. It brackets a few launches with events, and
//! bills the stretches between them. The *estimator* learns each kernel's length from those
//! samples. Predictions say how deep a queue is, but what is billed is measured wherever a stretch
//! holds only kernels. Between two events the GPU may have served someone else. *Probes*, which are
//! events in an empty stream of our own, complete only in our slices, and so show how long that was.
//!
//! # Three tags
//!
//! As in mClock, a tenant has a reservation, a weight and a limit.
//!
//! - **The reservation** is the share of the program's *own speed*. Real programs wait for results
//!   and compute between launches, so waiting for the GPU costs them more than the GPU time lost.
//!   Each process works out where it would have got to alone. One that lags its share of that is
//!   *lagging*. It goes first, and keeps the GPU through its pauses, as a process keeps the disk
//!   under anticipatory scheduling and BFQ.
//! - **The weight** divides the time among tenants that saturate the GPU, by weighted fair queueing.
//!   GPU time advances a tenant's virtual time, over its share, and the lowest goes next. They take
//!   turns to hold a *lease*, each for one quantum, as in Gemini and TimeGraph, since the driver's
//!   own slices are equal.
//! - **The limit** is a token bucket, kept as in GCRA and refilled on shared periods as in CFS
//!   bandwidth control. Work is paid for once it has run, and a debt is never forgiven.
//!
//! A process that neither saturates the GPU nor lags is *opportunistic*. It launches without the
//! lease for as long as its share has credit, and pays for the context switches that it causes.
//!
//! All of this comes down to a *queue window*: how much work a process may have queued. An unknown
//! kernel's queue grows as in TCP's slow start, and no queue is deeper than a newcomer can wait for.
//!
//! # States
//!
//! [`State`] has one transition function, which looks at the situation and not at the last state.
//! These are the usual paths.
//!
//! ```text
//!            saturates, or is lagging                      is given the lease
//!     Free ─────────────────────────────▶ Preempting ─────────────────────────▶ Holding
//!     ▲  │                                    │ window closed                    ▲   │ its quantum
//!     │  │ window closed, or                  ▼              is given the lease  │   │ is over
//!     │  │ over its limit                  Waiting ──────────────────────────────┘   ▼
//!     │  ▼                                    ▲                                   Draining
//!   Throttled ◀── over its limit ─────────────┴────── its work has run out ──────────┘
//! ```
//!
//! Any state returns to `Free` when the process goes idle or is left alone.
//!
//! # Never a hang
//!
//! A kernel may spin until a later launch runs, in its own process or in a rank on another GPU. So
//! once work is overdue, held launches trickle through, and are billed like any others. The lease
//! and every status lapse unless renewed, so a stopped or killed process costs the others one lease.
//!
//! # Prior art
//!
//! - Gulati, Merchant and Varman, *mClock*, OSDI 2010.
//! - Demers, Keshav and Shenker, *Analysis and simulation of a fair queueing algorithm*, 1989.
//! - Iyer and Druschel, *Anticipatory scheduling*, SOSP 2001, and Linux's BFQ.
//! - Kato and others, *TimeGraph*, USENIX ATC 2011, for paying after the work has run.
//! - Menychtas, Shen and Scott, *Disengaged scheduling*, ASPLOS 2014, for sampling launches.
//! - Chen and others, *Gemini*, IEEE Transactions on Cloud Computing, 2021.
//! - Ousterhout, *Scheduling techniques for concurrent systems*, 1982, for ranks that run together.
//!
//! `tests/promises` runs all of it on a virtual clock, against a model of the driver.

mod account;
mod activity;
mod admission;
mod charges;
mod contention;
mod estimator;
mod fast_path;
mod lease;
mod progress;
mod scheduler;
mod shared;
mod state;
mod tracker;
mod tuning;
mod window;

pub use account::is_in_debt;
pub use admission::{Decision, Launch, Plan, Submission};
pub use fast_path::{EstimateCache, Kernel, StreamCounters, scatter};
pub use scheduler::Scheduler;
pub use shared::{Entitlement, Peer, Relation, SharedState, Status, Word};
pub use state::State;
pub use tracker::{ContextId, Driver, Recorded, StreamId, TimingEvent};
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
