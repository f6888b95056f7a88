//! What holds for the calling process, from its environment, its ancestors and its container.
//!
//! All of this runs inside the shim, so it reads `/proc` and calls libc with no library between.

mod ancestry;
mod container;
mod identity;
mod jobs;
mod own_command;
mod procfs;
mod read;
mod record;
mod slurm;
mod tag;

pub use ancestry::{hand_down, inherited_tree, own_variables};
pub use identity::{declared_tenant, identify};
pub use jobs::record_job;
pub use own_command::OwnCommand;
pub use procfs::ancestors;
pub use read::{machines_folder, read_settings, settings_in_force};
pub use slurm::{JobKind, tag_slurm_task};
pub use tag::{tag_as_job, tag_of};
