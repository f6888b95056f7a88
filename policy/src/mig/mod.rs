//! MIG profiles: their names, their sizes on known models, and where they fit on a card.

mod model;
mod name;
mod soft;

pub use model::{GpuProfile, Model};
pub use name::{ProfileName, Variant};
pub use soft::{Profile, Slice};
