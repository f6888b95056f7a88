//! Swapping this process's memory to the host and back.
//!
//! `gpufrac_policy::swap` decides, and this module carries it out. A call that finds no room on the
//! card waits for some, in [`shortfall`]. A thread of its own, the *swapper*, moves this process out
//! when the plan needs its room, and in again when a call is waiting at the gate.

mod host_memory;
mod measure;
mod moves;
mod neighbours;
mod readiness;
pub mod report;
pub mod shortfall;
mod swapper;

pub use moves::Services;
pub use neighbours::{arriving, wait_for_restores};
pub use swapper::before_exit;

use crate::gate;
use crate::gpu::Gpu;
use gpufrac_policy::swap::Obstacle;

/// For a GPU that this process has just joined, before it takes any memory there.
pub fn join(gpu: &'static Gpu, services: Services) {
    if gate::is_present() && gate::set_home(gpu) {
        swapper::start(gpu, services);
    } else if gate::is_present() {
        gate::pin(Obstacle::SeveralGpus);
        gpu.member.update_swap_status(|status| status.obstacle = Some(Obstacle::SeveralGpus));
    }
    neighbours::wait_for_quota(gpu);
}
