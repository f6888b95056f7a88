//! Getting between the program and the driver: by linking, by `dlsym` and by `cuGetProcAddress`.
//!
//! The last two ask the real resolver first, then swap by address: an answer that is the address of
//! an export we hook becomes that export's hook. A name alone doesn't identify a signature.

#[macro_use]
pub mod real;
#[macro_use]
pub mod hook;

mod dlsym;
mod library;
mod objects;
mod proc_address;

use hook::Hook;
use objects::Place;
use std::ffi::c_void;

fn hooks() -> impl Iterator<Item = &'static Hook> {
    [proc_address::HOOKS, crate::session::HOOKS, crate::compute::HOOKS]
        .into_iter()
        .chain(crate::memory::HOOKS)
        .chain(crate::nvml::HOOKS)
        .flatten()
}

/// Some address inside this library.
fn own_address() -> *const c_void {
    own_address as *const c_void
}

fn in_one_object(first: *const c_void, second: *const c_void) -> bool {
    Place::of(first).zip(Place::of(second)).is_some_and(|(first, second)| first.base == second.base)
}

fn is_ours(address: *const c_void) -> bool {
    in_one_object(address, own_address())
}
