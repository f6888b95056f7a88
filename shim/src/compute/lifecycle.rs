//! Keeping our own driver calls away from whatever is being captured or destroyed.
//!
//! We query a GPU only under its lock, so taking the lock once waits out any call in progress.

use super::Compute;
use super::clock::now;
use super::cuda::{Stream, StreamKey, context_id};
use super::waiting::UNKNOWN_NS;
use crate::{Pass, Status, lock};
use gpufrac_driver::cuda::*;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::SeqCst;

pub fn destroy_stream(compute: &Compute, stream: Stream, pass: Pass) -> Status {
    if stream.is_default() {
        return pass();
    }
    let key = StreamKey::of(stream);
    for gpu in compute.gpus() {
        let mut state = gpu.lock();
        let Some(id) = state.entries.get(&key).map(|entry| entry.id()) else { continue };
        // Its last launches can then be timed without it.
        if !compute.captures.include(stream)
            && state.scheduler.wants_event_before(id, UNKNOWN_NS, now())
        {
            state = gpu.record_event(state, id);
        }
        state.scheduler.close_stream(id, now());
        state.forget_stream(key);
        gpu.set_alarm(&mut state);
    }
    pass().map(|()| compute.captures.forget(|origin, _| origin == key))
}

/// Runs `destroy`, and meanwhile makes no call on `contexts`. If it returns true they are gone, or
/// were reset, and their streams and events with them.
pub fn tear_down(compute: &Compute, contexts: &[CUcontext], destroy: &mut dyn FnMut() -> bool) {
    let contexts = || contexts.iter().copied().map(context_id);
    compute.gpus().for_each(|gpu| gpu.lock().handles.closing.extend(contexts()));
    // Even a panic must not leave a context unmetered for good.
    let outcome = catch_unwind(AssertUnwindSafe(destroy));
    let are_gone = matches!(outcome, Ok(true));
    for context in contexts() {
        compute.captures.forget(|_, its_context| are_gone && its_context == context);
        for gpu in compute.gpus() {
            let state = &mut *gpu.lock();
            if are_gone {
                state.forget_context(context);
                gpu.set_alarm(state);
            }
            let closing = &mut state.handles.closing;
            closing.iter().position(|&it| it == context).map(|index| closing.swap_remove(index));
        }
    }
    outcome.unwrap_or_else(|panic| resume_unwind(panic));
}

pub fn begin_capture(compute: &Compute, stream: Stream, pass: Pass) -> Status {
    let captures = &compute.captures;
    let origin = (StreamKey::of(stream), context_id(stream.context()));
    captures.count.fetch_add(1, SeqCst);
    compute.gpus().for_each(|gpu| drop(gpu.lock()));
    pass().inspect_err(|_| _ = captures.count.fetch_sub(1, SeqCst))?;
    lock(&captures.origins).push(origin);
    Ok(())
}

/// A capture can end with an error, and the call can fail without ending it, so the stream is asked.
pub fn end_capture(compute: &Compute, stream: Stream, pass: Pass) -> Status {
    let (status, key) = (pass(), StreamKey::of(stream));
    if status.is_ok() || !stream.is_capturing() {
        compute.captures.forget(|origin, _| origin == key);
    }
    status
}
