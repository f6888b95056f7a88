//! What Slurm has allocated on this node, as grants.
//!
//! Slurm's prolog runs as root before a job's first task. It learns the job's [`Allocation`], and
//! publishes that in a grants file of its own, so a job's limits never depend on the daemon. Slurm
//! has done the admitting, so no allocation is refused.
//!
//! Everything is learnt from Slurm's commands. A plugin would have to be built for each release.

mod allocation;
mod commands;
mod detail;
mod devices;
mod hostlist;
mod node;
mod state;
mod steps;
mod sweep;

pub use allocation::{Allocation, Part};
pub use commands::{Slurm, host_name};
pub use detail::{Shards, parts_in};
pub use devices::Gpu;
pub use node::{Device, Node};
pub use state::State;
pub use sweep::{Sweeper, forget_ended};
