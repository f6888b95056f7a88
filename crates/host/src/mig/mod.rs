//! Hardware MIG: what each GPU has, what it should have, and getting from one to the other.

mod change;
mod claim;
mod configmap;
mod declared;
mod entry;
mod explain;
mod file;
mod survey;
mod transaction;
mod yaml;

pub use change::Change;
pub use claim::{InstanceClaim, claimant};
pub use declared::{LayoutConfig, Mismatch};
pub use explain::{describe_process, layout_diagram};
pub use file::LayoutFile;
pub use survey::{Granted, MigGpu, survey, survey_working};
pub use transaction::{AwaitsReset, OnLostGrant, reconfigure};
