//! Sharing a GPU's time.
//!
//! The driver gives every process with work an equal time slice, whatever it was promised, and work
//! that has been submitted can't be taken back. So the only lever is to delay a launch, and the
//! only measure is an event, whose clock keeps running through other processes' slices.
//!
//! A token is a nanosecond of GPU time. Each tenant has a bucket filled at its share and one filled
//! at its limit, and a *lead*: the time that it has used beyond the others, relative to its share.
//!
//! 1. **A light process never waits.** While its queue drains by itself and its tenant is within
//!    its share, it launches freely and is billed from samples.
//! 2. **Heavy processes take turns.** One with a backlog runs alone and is billed for the time that
//!    it keeps the GPU. The next turn goes to the tenant with the least lead.
//! 3. **Borrowed time yields.** A process that blocks on its results while within its share takes
//!    the turn at once, so that its short kernels don't each wait out a time slice.
//!
//! Say A at 0.2 and B at 0.8 both saturate the GPU. A's turn of 20 ms puts it 100 ms in the lead. B
//! then needs 80 ms to draw level, and the turn goes back.
//!
//! Some work doesn't fit in a turn: a persistent kernel, or one that spins until a peer launches.
//! Its process goes *loose*: it launches without the turn, and is slowed only when it leads. A
//! process that stops or dies loses the turn when its lease ends.
//!
//! Times are nanoseconds on a clock that all the processes of a GPU share.

mod account;
mod billing;
mod board;
mod bucket;
mod echo;
mod estimate;
mod scheduler;
mod survey;
#[cfg(test)]
mod tests;
mod throttle;

pub use billing::{Coverage, Exposure, Span};
pub use board::{Board, Peer, Terms, Word};
pub use bucket::is_in_debt;
pub use estimate::{Cost, Estimate};
pub use scheduler::{Depth, Launch, Role, Scheduler, Verdict, Work};

pub const MICROSECOND: u64 = 1_000;
pub const MILLISECOND: u64 = 1_000_000;
pub const SECOND: u64 = 1_000_000_000;
