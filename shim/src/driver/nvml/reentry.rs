//! NVML calls its own exports, and so comes back to our hooks.
//!
//! In NVIDIA's library `nvmlInit` calls `nvmlInit_v2`, which calls `nvmlInitWithFlags`, and some
//! queries count and look up GPUs. Those calls aren't the program's, and pass untouched.

use std::cell::Cell;

thread_local! {
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// While it lasts, this thread's calls to the hooks come from NVML.
pub struct ReentryGuard {
    pub was_inside: bool,
}

impl ReentryGuard {
    pub fn enter() -> Self {
        Self { was_inside: IS_INSIDE.replace(true) }
    }
}

impl Drop for ReentryGuard {
    fn drop(&mut self) {
        IS_INSIDE.set(self.was_inside);
    }
}

/// [`real!`] for NVML, outside a hook.
macro_rules! nvml {
    ($name:ident $arguments:tt) => {{
        let _inside = $crate::driver::nvml::reentry::ReentryGuard::enter();
        real!(nvml::$name $arguments)
    }};
}
