//! Loading and starting NVML for the shim's own use.

use crate::driver::library::libraries;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

// It outlives a fork, as NVML's own count does.
static OUR_INITS: AtomicU64 = AtomicU64::new(0);

/// Whether the shim is keeping NVML started.
pub fn is_held() -> bool {
    OUR_INITS.load(SeqCst) > 0
}

/// Loads the library, if the machine has it.
pub fn load() -> bool {
    cfg!(test) || libraries::nvml.load()
}

/// One initialisation of the shim's own.
pub struct InitGuard(());

impl InitGuard {
    pub fn new() -> Option<Self> {
        // Counted first, so that a surplus shutdown in another thread can't take it.
        OUR_INITS.fetch_add(1, SeqCst);
        // SAFETY: it takes nothing.
        if load() && unsafe { nvml!(nvmlInit_v2()) }.is_ok() {
            return Some(Self(()));
        }
        OUR_INITS.fetch_sub(1, SeqCst);
        None
    }
}

impl Drop for InitGuard {
    fn drop(&mut self) {
        // SAFETY: it takes nothing.
        _ = unsafe { nvml!(nvmlShutdown()) };
        OUR_INITS.fetch_sub(1, SeqCst);
    }
}
