//! `libgpufrac.so`: holds a CUDA program to its memory quota and its share of a GPU's time.
//!
//! The shim is a guest in someone else's process. It links to no driver. As it loads it only notes
//! which program the process is part of, and the rest waits for a CUDA or NVML call. It handles no
//! signal but SIGBUS in a shared table, creates no context, and lets no panic cross into the program.

#[cfg(panic = "abort")]
compile_error!(
    "with `panic = \"abort\"`, a fault in the shim would end the program that loaded it"
);

#[macro_use]
mod log;
#[macro_use]
mod loader;
#[macro_use]
mod driver;

mod api;
mod compute;
mod gpu;
mod helper;
mod memory;
mod nvml;
mod session;

/// A driver call's result, so that `?` works. The error is the driver's own code.
type Status<T = ()> = Result<T, u32>;
