//! The flags that set a tenant's limits.

use gpufrac_policy::mig::Profile;
use gpufrac_policy::settings::Layer;
use gpufrac_policy::{Compute, Memory, PerGpu, Priority, Share};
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
    }
}

pub fn export(environment: &Layer, command: &mut Command) {
    let variables = [
        ("GPUFRAC_FRACTION", environment.fraction.as_ref().map(ToString::to_string)),
        ("GPUFRAC_PROFILE", environment.profile.as_ref().map(ToString::to_string)),
        ("GPUFRAC_MEMORY", environment.memory.as_ref().map(ToString::to_string)),
        ("GPUFRAC_COMPUTE", environment.compute.as_ref().map(ToString::to_string)),
        ("GPUFRAC_COMPUTE_LIMIT", environment.compute_limit.as_ref().map(ToString::to_string)),
        ("GPUFRAC_PRIORITY", environment.priority.as_ref().map(ToString::to_string)),
    ];
    for (name, value) in variables {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
}

/// Whether `layer` holds a tenant to anything. A priority, or `off` alone, doesn't.
pub fn has_limit(layer: &Layer) -> bool {
    let has_share = layer.compute.is_some() && layer.compute != "off".parse().ok();
    let has_both = layer.fraction.is_some() || layer.profile.is_some();
    has_share || has_both || layer.memory.is_some() || layer.compute_limit.is_some()
}
