//! Getting between the program and the driver: by linking, by `dlsym` and by `cuGetProcAddress`.
//!
//! The last two ask the real resolver first, then swap by address: an answer that is the address of
//! an export we hook becomes that export's hook. A name alone doesn't identify a signature.

#[macro_use]
pub mod trampoline;
#[macro_use]
pub mod hook;

pub mod dlsym;
pub mod proc_address;
mod unhooked;
