//! Finds when the GPU finished each pass, however far ahead the host has run.
//!
//! A timed event follows a pass's last work on each stream. The events are read afterwards and
//! never waited for, because a limiter may treat a program that waits differently.

use crate::load::device::{elapsed_ms, new_event};
use crate::load::driver::Failure;
use crate::load::protocol::FinishedPass;
use gpufrac_driver::cuda::*;
use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard};

pub struct Passes(Mutex<Events>);

struct Events {
    origin: CUevent,
    /// How many passes will have finished when all of these events have been reached.
    pending: VecDeque<(u64, Vec<CUevent>)>,
    /// Those of the pass that is being queued.
    current: Vec<CUevent>,
    spare: Vec<CUevent>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Events {}

impl Passes {
    pub fn new() -> Result<Self, Failure> {
        let (origin, pending) = (new_event(CU_EVENT_DEFAULT)?, VecDeque::new());
        Ok(Self(Mutex::new(Events { origin, pending, current: vec![], spare: vec![] })))
    }

    /// Never held over a call that can block, so that requests are always answered.
    fn events(&self) -> MutexGuard<'_, Events> {
        self.0.lock().expect("nothing panics")
    }

    /// Times count from here.
    pub fn begin(&self, stream: CUstream) -> Result<(), Failure> {
        let origin = self.events().origin;
        // SAFETY: the handles are live.
        unsafe { cuda!(cuEventRecord(origin, stream)) }
    }

    pub fn end_on(&self, stream: CUstream) -> Result<(), Failure> {
        let spare = self.events().spare.pop();
        let event = spare.map_or_else(|| new_event(CU_EVENT_DEFAULT), Ok)?;
        // SAFETY: the handles are live.
        unsafe { cuda!(cuEventRecord(event, stream)) }?;
        self.events().current.push(event);
        Ok(())
    }

    /// Follows [`Self::end_on`] for every stream that has work.
    pub fn queued(&self, count: u64) {
        let mut events = self.events();
        let ends = std::mem::take(&mut events.current);
        events.pending.push_back((count, ends));
    }

    pub fn take_finished(&self) -> Result<Vec<FinishedPass>, Failure> {
        let (mut events, mut finished) = (self.events(), Vec::new());
        while let Some(&(count, ref ends)) = events.pending.front() {
            let latest = |so_far: f64, &end| Ok(so_far.max(elapsed_ms(events.origin, end)? / 1e3));
            match ends.iter().try_fold(0.0, latest) {
                Ok(at_s) => finished.push(FinishedPass { count, at_s }),
                Err(failure) if Failure::is(failure, CUDA_ERROR_NOT_READY) => break,
                Err(failure) => return Err(failure),
            }
            let (_, ends) = events.pending.pop_front().expect("it has a front");
            events.spare.extend(ends);
        }
        Ok(finished)
    }
}
