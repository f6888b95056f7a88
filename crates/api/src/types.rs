//! What crosses the socket. Fields may be added to answers, and none changes meaning within `/v1`.

use crate::Text;
use gpufrac_policy::mig::Profile;
use gpufrac_policy::{
    Compute, GpuSelector, Memory, Mode, PerGpu, Placement, Priority, Share, Swap,
};
use gpufrac_settings::Layer;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;

/// What a grant is to be. Waiting jobs are stored in this form.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Request {
    pub fraction: Option<Text<PerGpu<Share>>>,
    pub profile: Option<Text<Profile>>,
    pub memory: Option<Text<PerGpu<Memory>>>,
    pub compute: Option<Text<PerGpu<Compute>>>,
    pub compute_limit: Option<Text<PerGpu<Share>>>,
    pub priority: Option<Text<Priority>>,
    pub mode: Option<Text<Mode>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub swap: Option<bool>,
    /// Exactly these GPUs, in this order.
    pub gpu: Vec<Text<GpuSelector>>,
    /// How many GPUs the daemon is to choose.
    pub count: Option<usize>,
    /// Those that it may choose from, as the entries of `CUDA_VISIBLE_DEVICES`.
    pub among: Option<Vec<String>>,
    pub owner_uid: Option<u32>,
    pub labels: Option<BTreeMap<String, String>>,
    /// A job that doesn't fit joins the queue.
    pub wait: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub placement: Option<Text<Placement>>,
    /// Like a job, a lasting grant is refused memory that processes hold without a grant.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub must_be_free: bool,
}

impl Request {
    /// Such a job only joins a tenant.
    pub fn asks_for_nothing(&self) -> bool {
        *self == Self { wait: self.wait, ..Self::default() }
    }

    pub fn for_amounts(layer: &Layer) -> Self {
        Self {
            fraction: layer.fraction.clone().map(Text),
            profile: layer.profile.map(Text),
            memory: layer.memory.clone().map(Text),
            compute: layer.compute.clone().map(Text),
            compute_limit: layer.compute_limit.clone().map(Text),
            priority: layer.priority.map(Text),
            mode: layer.mode.map(Text),
            swap: layer.swap.map(|swap| swap == Swap::On),
            ..Self::default()
        }
    }

    /// The amounts that `GPUFRAC_*` variables with these values ask for.
    pub fn for_variables(variables: &[(&str, String)]) -> anyhow::Result<Self> {
        let lookup = |name: &str| variables.iter().find(|it| it.0 == name).map(|it| it.1.clone());
        Ok(Self::for_amounts(&Layer::from_variables(lookup).map_err(anyhow::Error::msg)?))
    }

    pub fn amounts(&self) -> Layer {
        Layer {
            fraction: self.fraction.clone().map(|text| text.0),
            profile: self.profile.map(|text| text.0),
            memory: self.memory.clone().map(|text| text.0),
            compute: self.compute.clone().map(|text| text.0),
            compute_limit: self.compute_limit.clone().map(|text| text.0),
            priority: self.priority.map(|text| text.0),
            mode: self.mode.map(|text| text.0),
            swap: self.swap.map(|is_on| if is_on { Swap::On } else { Swap::Off }),
            ..Layer::default()
        }
    }
}

/// Where a grant came from, which says how long it lasts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Config,
    /// A group member's own tenant.
    User,
    Set,
    Job,
    /// What Slurm has allocated to a job. It is no record of the daemon's.
    Slurm,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GrantView {
    pub name: String,
    pub kind: Kind,
    /// The only user whose processes it covers.
    pub owner_uid: Option<u32>,
    /// Who may change it, besides administrators.
    pub creator_uid: Option<u32>,
    pub labels: BTreeMap<String, String>,
    /// Empty while it waits.
    pub gpus: Vec<GpuGrantView>,
    /// From 1, while it waits.
    pub queue_position: Option<usize>,
    pub waiting_because: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub waiting_for: Option<Wait>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuGrantView {
    /// As `CUDA_VISIBLE_DEVICES` takes it.
    pub uuid: String,
    /// `None` for a GPU that the machine no longer has.
    pub index: Option<u32>,
    pub memory_bytes: Option<u64>,
    /// If the quota was given as a part of the card.
    pub memory_part: Option<f64>,
    pub compute: Option<f64>,
    pub is_metered: bool,
    pub compute_limit: Option<f64>,
    pub priority: Text<Priority>,
    pub mode: Text<Mode>,
    /// The tenant is swappable, so its memory isn't set aside.
    #[serde(default)]
    pub swap: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuView {
    pub uuid: String,
    pub index: u32,
    pub name: String,
    /// As CUDA reports it. The sizes are `None` where NVML can't say.
    pub memory_bytes: Option<u64>,
    /// Less the reserve.
    pub usable_bytes: Option<u64>,
    /// What no grant sets aside.
    pub ungranted_bytes: Option<u64>,
    /// That, less what processes hold beyond their grants or without one, and can't swap out.
    pub free_bytes: Option<u64>,
    /// What swappable tenants may want of the memory that is free. It can exceed that.
    #[serde(default)]
    pub swappable_bytes: u64,
    pub free_compute: f64,
    /// A waiting job keeps later ones off it.
    pub is_awaited: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Pick {
    pub among: Option<Vec<String>>,
}

/// What a job in the queue is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Wait {
    /// No GPU has enough free.
    Room,
    /// It would fit, but that room is kept for a job ahead of it.
    Turn,
    /// Its user or its tenant has as much as the config allows.
    Allowance,
    /// Its process is stopped, as by Ctrl-Z.
    Resume,
    /// The config or the machine has changed so that it can't start, and may change back.
    Config,
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The body of an eviction.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Evict {
    /// From SIGTERM to SIGKILL.
    pub grace_seconds: Option<f64>,
    /// Only this user's processes are ended.
    pub owner_uid: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EvictionView {
    pub name: String,
    /// The processes that have yet to end, in the daemon's PID namespace.
    pub pids: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    Invalid,
    Forbidden,
    NotFound,
    Conflict,
    /// It may fit later.
    NoRoom,
    TooLarge,
    #[serde(other)]
    Failed,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{error}")]
pub struct ApiError {
    pub code: Code,
    pub error: String,
}

impl Code {
    pub fn because(self, error: impl fmt::Display) -> ApiError {
        ApiError { code: self, error: format!("{error:#}") }
    }
}
