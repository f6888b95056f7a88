//! The daemon's state folder: the grants that were made through the API, and the usage record.
//!
//! The daemon writes it. Commands read it, whether or not a daemon is running. Every format here is
//! released, so files of any earlier version have to open whole.

mod dir;
mod granted;
mod grants;
mod record;
pub mod usage;

pub use dir::{CONFIG_PATH, STATE_DIR, STATE_PATH_FILE, choose_state_dir, prepare, state_dir};
pub use granted::{all_granted, stored_granted};
pub use grants::Store;
pub use record::{GpuGrant, GrantRecord, MigDevice};
