//! `gpufrac load`: an ordinary driver-API program that keeps a GPU busy in a chosen [`Shape`].
//!
//! It knows nothing of the shim or the simulator. One thread launches kernels, and another answers
//! requests on stdin, so it can report while a launch is blocked. [`Load`] drives it from outside.

#[macro_use]
mod driver;

mod device;
mod handle;
mod idler;
mod launcher;
mod pattern;
mod probe;
mod protocol;
mod replay;
mod serve;
mod shape;
mod worker;

pub use handle::{KillOnDrop, Load};
pub(crate) use idler::{Idler, Idlers};
pub use pattern::PATTERN_BYTES;
pub use protocol::{Filled, FinishedPass, Memory, Probe, Progress, Ready};
pub(crate) use replay::Replay;
pub use serve::serve;
pub use shape::{Collective, Launch, Length, Rest, Shape, Synchronise, Wait};
