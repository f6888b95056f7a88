//! The flags that set a tenant's limits.

use gpufrac_policy::mig::Profile;
use gpufrac_policy::{Compute, Memory, PerGpu, Priority, Share, Swap};
use gpufrac_settings::{FALLBACK, Layer, SWAP};
use std::process::Command;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Limits (amounts may differ by GPU: 0=4GiB,1=8GiB)")]
pub struct LimitFlags {
    /// Memory quota and compute share together: 0.2, 20% or 4/20
    #[arg(long, value_name = "F")]
    fraction: Option<PerGpu<Share>>,
    /// The memory and compute of a MIG size, on any GPU: 1g.10gb or A100-80:1g.10gb
    #[arg(long, value_name = "P", conflicts_with = "fraction")]
    profile: Option<Profile>,
    /// Memory quota, contexts included: 4GiB, 4096m or 25%
    #[arg(long, value_name = "M")]
    memory: Option<PerGpu<Memory>>,
    /// Guaranteed part of the GPU's time, or off
    #[arg(long, value_name = "F")]
    compute: Option<PerGpu<Compute>>,
    /// Ceiling on GPU time, even on an idle card
    #[arg(long, value_name = "F")]
    compute_limit: Option<PerGpu<Share>>,
    /// high, normal or low
    #[arg(long, value_name = "P")]
    priority: Option<Priority>,
    /// Move its memory to the host while others need the room (experimental); --swap=off doesn't
    #[arg(long, value_name = "on|off", num_args = 0..=1, require_equals = true, default_missing_value = "on")]
    pub swap: Option<Swap>,
}

impl LimitFlags {
    /// Flags win over the caller's variables.
    pub fn apply(self, environment: &mut Layer) {
        if self.fraction.is_some() || self.profile.is_some() {
            // Inherited amounts would override what was asked for.
            (environment.memory, environment.compute) = (None, None);
            (environment.fraction, environment.profile) = (self.fraction, self.profile);
        }
        environment.memory = self.memory.or(environment.memory.take());
        environment.compute = self.compute.or(environment.compute.take());
        environment.compute_limit = self.compute_limit.or(environment.compute_limit.take());
        environment.priority = self.priority.or(environment.priority);
        environment.swap = self.swap.or(environment.swap);
    }
}

/// Sets the job's `own` amounts, and those that hold while no grant does.
pub fn export(own: &Layer, fallback: Option<&Layer>, command: &mut Command) {
    let swap = (SWAP, own.swap.map(|swap| swap.to_string()));
    for (name, value) in own.amounts().chain([swap, (FALLBACK, fallback.map(Layer::to_fallback))]) {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
}
