//! The few driver calls that metering makes.
//!
//! Handles here are the program's own or ours, and compute forgets them before they are destroyed.

use crate::Status;
use crate::driver::{self, ContextGuard, current_context, or_if_absent};
use gpufrac_driver::cuda::*;
use gpufrac_scheduler::{ContextId, Ns, scatter};
use std::ptr::null_mut;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Context(pub CUcontext);
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stream(pub CUstream);
#[derive(Clone, Copy)]
pub struct Event(CUevent);

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Send for Event {}

fn is_finished(status: Status) -> Status<bool> {
    match status {
        Err(CUDA_ERROR_NOT_READY) => Ok(false),
        status => status.map(|()| true),
    }
}

impl Context {
    /// Null if the thread has none.
    #[inline]
    pub fn current() -> Self {
        Self(current_context())
    }

    pub fn id(self) -> ContextId {
        ContextId(self.0.expose_provenance())
    }

    pub fn of(id: ContextId) -> Self {
        Self(std::ptr::with_exposed_provenance_mut(id.0))
    }

    /// Runs `action` with this context current, and leaves the thread's own as it was.
    pub fn enter<T>(self, action: impl FnOnce() -> Status<T>) -> Status<T> {
        let _entered = ContextGuard::new(self.0)?;
        action()
    }
}

impl Stream {
    /// Whether the handle means another stream in each context.
    #[inline]
    pub fn is_default(self) -> bool {
        self.0 <= CU_STREAM_PER_THREAD
    }

    /// Null if there is none, or if the driver doesn't know the stream.
    pub fn context(self) -> Context {
        if self.is_default() {
            return Context::current();
        }
        // SAFETY: the program is launching on this stream.
        Context(unsafe { driver::stream_context(self.0) }.unwrap_or(null_mut()))
    }

    /// Also true of the legacy stream while a capture forbids using it, and wherever the driver
    /// won't say: an event of ours in a capture would spoil it.
    pub fn is_capturing(self) -> bool {
        // SAFETY: the program is using this stream.
        unsafe { driver::is_capturing(self.0) }.unwrap_or(true)
    }

    /// A stream of our own, which waits for no other. It goes with its context.
    pub fn new(context: Context) -> Status<Self> {
        let mut stream = null_mut();
        // SAFETY: it writes one handle.
        let create = || unsafe { retry!(cuStreamCreate(&raw mut stream, CU_STREAM_NON_BLOCKING)) };
        context.enter(create)?;
        Ok(Self(stream))
    }

    pub fn is_idle(self, context: Context) -> Status<bool> {
        // SAFETY: the stream is alive.
        context.enter(|| is_finished(unsafe { retry!(cuStreamQuery(self.0)) }))
    }
}

impl Event {
    pub fn new(context: Context) -> Status<Self> {
        let mut event = null_mut();
        // SAFETY: it writes one handle.
        let create = || unsafe { retry!(cuEventCreate(&raw mut event, CU_EVENT_DEFAULT)) };
        context.enter(create)?;
        Ok(Self(event))
    }

    pub fn id(self) -> gpufrac_scheduler::TimingEvent {
        gpufrac_scheduler::TimingEvent(self.0.expose_provenance())
    }

    pub fn of(id: gpufrac_scheduler::TimingEvent) -> Self {
        Self(std::ptr::with_exposed_provenance_mut(id.0))
    }

    pub fn record(self, stream: Stream) -> Status {
        // SAFETY: both handles are alive.
        unsafe { retry!(cuEventRecord(self.0, stream.0)) }
    }

    pub fn has_happened(self) -> Status<bool> {
        // SAFETY: the event is alive.
        is_finished(unsafe { retry!(cuEventQuery(self.0)) })
    }

    pub fn nanos_since(self, earlier: Self) -> Status<Ns> {
        let mut millis = 0.0;
        // SAFETY: both events are alive, and the call writes one float.
        unsafe {
            or_if_absent(retry!(cuEventElapsedTime(&raw mut millis, earlier.0, self.0)), || {
                retry!(cuEventElapsedTime_v2(&raw mut millis, earlier.0, self.0))
            })?;
        }
        #[expect(clippy::cast_possible_truncation, reason = "it saturates")]
        Ok((f64::from(millis) * 1e6) as Ns)
    }

    pub fn destroy(self) {
        // SAFETY: the event is ours and alive, and is not used again.
        let _ = unsafe { real!(cuda::cuEventDestroy_v2(self.0)) };
    }
}

/// Tells one stream from every other in the process.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct StreamKey {
    pub handle: u64,
    /// For a default stream, its context and perhaps its thread.
    pub scope: u64,
}

impl StreamKey {
    /// No stream has this key, since hooks never pass on a null handle.
    pub const NONE: Self = Self { handle: 0, scope: 0 };

    #[inline]
    pub fn of(stream: Stream) -> Self {
        let context = if stream.is_default() { Context::current().0.addr() as u64 } else { 0 };
        let thread = if stream.0 == CU_STREAM_PER_THREAD { scatter(this_thread()) } else { 0 };
        Self { handle: stream.0.addr() as u64, scope: context ^ thread }
    }
}

#[inline]
pub fn this_thread() -> u64 {
    // SAFETY: `pthread_self` takes nothing and can't fail.
    unsafe { libc::pthread_self() }
}
