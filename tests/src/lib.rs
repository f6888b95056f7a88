//! What the end-to-end tests share: the built product, a simulated machine, and child processes.

mod bad_calls;
mod compiler;
mod lookups;
mod namespace;
mod process;
mod product;
mod rig;
pub mod shell;

pub use bad_calls::bad_calls;
pub use lookups::{assert_same_answers, declared_functions, exports_of, shim_hooks, sweep};
pub use namespace::PrivateRoot;
pub use process::{Finished, Process, eventually};
pub use product::{gpufrac, product_dir, repository, shim};
pub use rig::Rig;
