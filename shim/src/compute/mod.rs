//! The compute share: the part that talks to the driver.
//!
//! `gpufrac_scheduler` measures and decides. This module tells it of the program's calls, answers
//! its queries, and carries out what it says: record an event, sleep, or go on. Each GPU has a
//! scheduler of its own, in a [`GpuCompute`].

mod cache;
mod captures;
mod clock;
mod cuda;
mod gpu;
mod handles;
pub mod launch;
pub mod lifecycle;
#[cfg(test)]
mod tests;
pub mod waiting;

pub use cuda::Stream;
pub use gpu::StreamEntry;

use crate::Status;
use crate::driver::current_device;
use crate::gpu::Gpu;
use clock::time_until;
use cuda::{StreamKey, context_id, enter};
use gpu::GpuCompute;
use gpufrac_driver::cuda::*;
use std::sync::OnceLock;
use std::time::Instant;

/// What belongs to no one GPU: a call names only a stream, and a capture concerns every thread.
#[derive(Default)]
pub struct Compute {
    streams: cache::StreamCache,
    first_gpu: OnceLock<&'static GpuCompute>,
    captures: captures::Captures,
}

impl Compute {
    #[inline]
    fn gpus(&self) -> impl Iterator<Item = &'static GpuCompute> + use<> {
        std::iter::successors(self.first_gpu.get().copied(), |gpu| gpu.next.get().copied())
    }

    fn on(&'static self, gpu: &'static Gpu) -> &'static GpuCompute {
        let new = || &*Box::leak(Box::new(GpuCompute::new(gpu, &self.captures)));
        let mut found = *self.first_gpu.get_or_init(new);
        while found.gpu.device != gpu.device {
            found = found.next.get_or_init(new);
        }
        found
    }

    /// The stream's entry, if finding it takes no call to the driver.
    #[inline(always)]
    pub fn cached_stream(&self, stream: Stream) -> Option<&'static StreamEntry> {
        // Telling default streams apart takes a call, which would slow the others too.
        if stream.is_default() || self.captures.are_open() {
            return None;
        }
        self.streams.get(StreamKey::of(stream))
    }

    /// The stream's entry, which is made if need be, on the GPU that `join` gives. `None` in a
    /// capture, which runs nothing, and with no context or no GPU, where the driver has its own
    /// answer for the program.
    #[inline]
    pub fn stream(
        &'static self,
        stream: Stream,
        join: impl FnOnce(CUdevice) -> Status<&'static Gpu>,
    ) -> Option<&'static StreamEntry> {
        let key = (!self.captures.include(stream)).then(|| StreamKey::of(stream))?;
        self.streams.get(key).or_else(|| {
            let context = context_id(Some(stream.context()).filter(|it| !it.is_null())?);
            let gpu = enter(context, || join(current_device()?)).ok()?;
            let entry = self.on(gpu).open_stream(key, context, stream);
            self.streams.insert(entry);
            Some(entry)
        })
    }

    /// Asks the driver whether any work that has been launched is unfinished.
    pub fn has_work(&self) -> bool {
        self.gpus().any(GpuCompute::has_work)
    }

    /// Whether no scheduler has work to follow, or a launch waiting.
    pub fn is_idle(&self) -> bool {
        let mut states = self.gpus().map(GpuCompute::lock);
        states.all(|state| state.scheduler.next_review().is_none() && state.waiting_threads == 0)
    }

    pub fn is_capturing(&self) -> bool {
        self.captures.are_open()
    }

    /// For the helper thread. Returns when to call it next.
    pub fn tick(&self) -> Option<Instant> {
        let due = self.gpus().filter_map(GpuCompute::tick).min()?;
        Some(Instant::now() + time_until(due))
    }
}
