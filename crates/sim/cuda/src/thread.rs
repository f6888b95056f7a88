//! What the driver keeps for each thread.

use crate::prelude::*;
use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};

/// What is known of the export now running.
#[derive(Clone, Copy)]
pub struct Call {
    /// It takes stream 0 to mean the thread's own stream.
    pub is_per_thread: bool,
    /// It waits while the process is locked for a checkpoint.
    pub blocks: bool,
}

impl Call {
    /// The driver's own work, outside any export.
    const INTERNAL: Self = Self { is_per_thread: false, blocks: false };
}

thread_local! {
    // Plain cells, so that they still work in exit handlers.
    static ID: Cell<u64> = const { Cell::new(0) };
    static CONTEXT: Cell<ContextId> = const { Cell::new(Ptr::NULL) };
    static CAPTURE_MODE: Cell<CUstreamCaptureMode> =
        const { Cell::new(CU_STREAM_CAPTURE_MODE_GLOBAL) };
    static CALL: Cell<Call> = const { Cell::new(Call::INTERNAL) };
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
    static FAREWELL: Farewell = const { Farewell };
}

pub fn id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    if ID.get() == 0 {
        ID.set(NEXT.fetch_add(1, Ordering::Relaxed));
    }
    ID.get()
}

pub fn context() -> ContextId {
    CONTEXT.get()
}

pub fn replace_context(context: ContextId) -> ContextId {
    CONTEXT.replace(context)
}

pub fn capture_mode() -> CUstreamCaptureMode {
    CAPTURE_MODE.get()
}

pub fn replace_capture_mode(mode: CUstreamCaptureMode) -> CUstreamCaptureMode {
    CAPTURE_MODE.replace(mode)
}

pub fn call() -> Call {
    CALL.get()
}

pub fn set_call(call: Call) {
    CALL.set(call);
}

/// Runs a function of the program's on behalf of a stream. It may make no call.
pub fn call_back(function: impl FnOnce()) {
    IN_CALLBACK.set(true);
    function();
    IN_CALLBACK.set(false);
    set_call(Call::INTERNAL);
}

pub fn is_in_callback() -> bool {
    IN_CALLBACK.get()
}

/// Has the thread's own streams destroyed when it ends.
pub fn clean_up_at_exit() {
    FAREWELL.try_with(|_| ()).ok();
}

struct Farewell;

impl Drop for Farewell {
    fn drop(&mut self) {
        set_call(Call::INTERNAL);
        if let Ok(mut driver) = lock() {
            driver.close_thread_streams(id());
        }
    }
}
