//! What the end-to-end tests share: the built product, a simulated machine, and child processes.

mod process;
mod product;
mod rig;

pub use process::{Finished, Process, eventually};
pub use product::{gpufrac, product_dir, repository, shim};
pub use rig::Rig;
