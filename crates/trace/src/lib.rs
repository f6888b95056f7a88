//! Reads a PyTorch profiler trace as a [`Program`]: the calls that its host made, in order, with the
//! length of the GPU work that each one caused. It needs no driver, and its memory is bounded.
//!
//! `parse` streams the file, and `event` picks out what matters. `selection` keeps the earliest of
//! that, `timeline` joins each call to its work, and `translate` turns the calls into steps.

#![forbid(unsafe_code)]

mod catalogue;
mod error;
mod event;
mod history;
mod parse;
mod program;
mod selection;
mod steps;
#[cfg(test)]
mod tests;
mod timeline;
mod translate;

pub use error::Error;
pub use program::{Direction, Graph, Omissions, Op, Program, Step, Work};
pub use selection::MAX_EVENTS;

use selection::Selection;
use std::fs::File;
use std::io::Read;
use std::path::Path;

impl Program {
    /// Errors don't name the file.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::read(File::open(path)?)
    }

    /// Takes JSON or gzipped JSON: an object with `traceEvents`, or a bare array of events.
    pub fn read(input: impl Read) -> Result<Self, Error> {
        Self::read_at_most(input, MAX_EVENTS)
    }

    fn read_at_most(input: impl Read, max_events: usize) -> Result<Self, Error> {
        let mut selection = Selection::new(max_events);
        let ending = parse::each_event(input, |event| selection.add(event))?;
        let timeline = timeline::Timeline::new(selection, ending)?;
        Ok(translate::program(&timeline))
    }
}
