//! The compute share.
#![allow(dead_code)]

use crate::session::Session;
use gpufrac_driver::cuda::CUcontext;
use std::time::Instant;

pub static HOOKS: &[crate::loader::hook::Hook] = &[];

#[derive(Default)]
pub struct Compute {}

/// The helper thread's turn. Returns when it next wants one.
pub fn tick(_session: &'static Session) -> Option<Instant> {
    None
}

/// While this lives, the meter makes no call on `context`, which may be about to be destroyed.
pub struct Closing {}

impl Closing {
    pub fn new(_session: &'static Session, _context: CUcontext) -> Self {
        Self {}
    }

    /// The context is gone, or was reset, and its streams and events with it.
    pub fn destroyed(self) {}
}
