//! The daemon's record of who held what, and how much of it they used.

mod recorder;
mod tracker;

pub use recorder::Recorder;
