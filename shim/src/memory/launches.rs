//! The memory that a launch takes: local memory, and code that is loaded lazily.
//!
//! Only the first launch of a kernel or graph in a context can take any. That one is checked
//! against the quota, and later ones find that it has been.

use super::gpu::GpuRef;
use super::local;
use super::records::Memory;
use crate::driver::ContextTag;
use crate::{Pass, Status};
use gpufrac_driver::cuda::*;

/// What a launch runs.
#[derive(Clone, Copy)]
pub enum Code {
    /// It may be a `CUkernel`, which belongs to no context.
    Function(CUfunction),
    Graph(CUgraphExec),
}

impl Code {
    #[inline]
    pub fn handle(self) -> usize {
        match self {
            Self::Function(function) => function.addr(),
            Self::Graph(exec) => exec.addr(),
        }
    }

    #[inline]
    fn key(self, context: ContextTag) -> u64 {
        self.handle() as u64 ^ u64::from(context.0) << u32::BITS
    }
}

/// Whether a launch is sure to take no memory. One look-up, with no lock.
#[inline]
pub fn is_checked(memory: &Memory, context: ContextTag, code: Code) -> bool {
    memory.checked.has_cached(code.key(context))
}

/// Launches `code` with `pass`, unless the memory that it takes would pass the quota. `context` is
/// the stream's, and is on `gpu`.
#[cold]
pub fn check_launch(
    memory: &Memory,
    gpu: GpuRef,
    context: CUcontext,
    code: Code,
    pass: Pass,
) -> Status {
    let (checked, key) = (&memory.checked, code.key(ContextTag::of(context)));
    let epoch = checked.begin(key);
    gpu.note_call();
    let Some(epoch) = epoch else { return pass() };
    let frames = match code {
        Code::Function(function) => Vec::from_iter(local::frame_of(memory, context, function)?),
        Code::Graph(exec) => memory.graphs.frames_of(exec),
    };
    local::with_room_for(memory, &frames, pass)?;
    // The driver may have taken more on its own account, such as the heap for `malloc`.
    gpu.implicit.mark_stale();
    checked.insert(epoch, key);
    gpu.note_call();
    Ok(())
}
