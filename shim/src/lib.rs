//! `libgpufrac.so`: holds a CUDA program to its memory quota and its share of a GPU's time.
//!
//! The shim runs in someone else's process. It links to no driver. As it loads it only notes
//! which program the process is part of, and the rest waits for a CUDA or NVML call. It handles no
//! signal but SIGBUS in a shared table, creates no context, and lets no panic cross into the program.

use std::sync::{Mutex, MutexGuard, PoisonError};

#[cfg(panic = "abort")]
compile_error!(
    "with `panic = \"abort\"`, a fault in the shim would end the program that loaded it"
);

// From the bottom up: a module imports only those that come before it.
#[macro_use]
mod log;

#[macro_use]
mod driver;

mod gpu;
mod threads;

mod gate;

mod companion;

mod swap;

#[macro_use]
mod loader;

mod compute;
mod memory;

mod session;

mod api;
mod hooks;

#[cfg(test)]
mod testing;

/// A driver call's result, so that `?` works. The error is the driver's own code.
type Status<T = ()> = Result<T, u32>;

/// Passes the program's call on to the driver, or makes a call of ours in its place.
type Pass<'a, T = ()> = &'a dyn Fn() -> Status<T>;

/// A panic in one hook must not fail every later one.
#[inline]
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
