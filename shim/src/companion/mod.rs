//! The shim's child processes, which do what can't be done from inside a swapped-out process.
//!
//! The *companion* answers NVML's queries, since a process's own NVML blocks while it is swapped out.
//! That is how its monitoring threads carry on, and how it reads the card's free memory before a
//! restore. The *trial* child proves that a round trip works, before any program is trusted to one.
//!
//! Both are this library, run as a program by the dynamic linker, so nothing else has to be installed.

mod channel;
mod child;
mod proxy;
mod signatures;
mod spawn;
pub mod trial;

pub use proxy::{ask, start};
