//! The memory that a launch takes: local memory, and code that is loaded lazily.
//!
//! Only the first launch of a kernel or graph in a context can take any. That one is checked
//! against the quota, and later ones find that it has been.

mod checked;

pub use checked::{Checked, ContextTag};

use super::{Pass, graphs, local};
use crate::Status;
use crate::gpu::Gpu;
use crate::session::Session;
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
}

/// Whether a launch is sure to take no memory. One look-up, with no lock.
#[inline]
pub fn is_checked(session: &Session, context: ContextTag, code: Code) -> bool {
    session.memory.checked.has_cached(context.key(code))
}

/// Launches `code` with `pass`, unless the memory that it takes would pass the quota. `context` is
/// the stream's, and is on `gpu`.
#[cold]
pub fn check_launch(
    session: &'static Session,
    gpu: &'static Gpu,
    context: CUcontext,
    code: Code,
    pass: Pass,
) -> Status {
    let (checked, key) = (&session.memory.checked, ContextTag::of(context).key(code));
    let Some(epoch) = checked.begin(key) else { return pass() };
    let frames = match code {
        Code::Function(function) => Vec::from_iter(local::Frame::of(session, context, function)?),
        Code::Graph(exec) => graphs::frames_of(session, exec),
    };
    local::with_room_for(session, &frames, pass)?;
    // The driver may have taken more on its own account, such as the heap for `malloc`.
    gpu.ledger.hidden.mark_stale();
    checked.insert(epoch, key);
    Ok(())
}
