//! MIG profiles: their names, their sizes on known models, and where they fit on a card.
//!
//! A card is cut into GPU instances, each on a run of memory slices. A GPU instance is cut into
//! compute instances, which share its memory. A compute instance is what CUDA sees as a device.

mod layout;
mod model;
mod name;
mod planner;
mod soft;
#[cfg(test)]
mod tests;

pub use layout::{Counts, Instance, Layout, Part, Place, Step, count};
pub use model::{GpuProfile, Model};
pub use name::{ProfileName, Variant};
pub use planner::{PlanError, Reason};
pub use soft::{Profile, Slice};
