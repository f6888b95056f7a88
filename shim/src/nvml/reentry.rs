//! NVML calls its own exports, and so comes back to our hooks.
//!
//! In NVIDIA's library `nvmlInit` calls `nvmlInit_v2`, which calls `nvmlInitWithFlags`, and some
//! queries count and look up GPUs. Those calls aren't the program's, and pass untouched.

use crate::Status;
use crate::loader::hook::Call;
use std::cell::Cell;

thread_local! {
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// While it lasts, this thread's calls to the hooks come from NVML.
pub struct Inside {
    was_inside: bool,
}

impl Inside {
    pub fn enter() -> Self {
        Self { was_inside: IS_INSIDE.replace(true) }
    }
}

impl Drop for Inside {
    fn drop(&mut self) {
        IS_INSIDE.set(self.was_inside);
    }
}

/// Runs `hook` if `call` is the program's own.
pub fn if_outermost(call: &Call, hook: &dyn Fn() -> Status) -> Status {
    let inside = Inside::enter();
    if inside.was_inside { call.pass() } else { hook() }
}

/// [`real!`] for NVML, outside a hook.
macro_rules! ask {
    ($name:ident $arguments:tt) => {{
        let _inside = $crate::nvml::reentry::Inside::enter();
        real!(nvml::$name $arguments)
    }};
}
