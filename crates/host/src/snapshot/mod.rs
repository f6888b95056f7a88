//! What each tenant was promised and what it gets: the one type behind every report.
//!
//! Its JSON form is public. Fields may be added; one that changes meaning raises [`VERSION`].
//! A reading that is missing is `None`, never zero.

mod monitor;
mod observer;
mod processes;
pub mod queue;
mod rates;
mod recent;
mod sampler;
mod swap;
mod tenant;
mod totals;

pub use monitor::Monitor;
pub use observer::Observer;
pub use processes::{command, command_line, login};
pub use queue::QueuedJob;
pub use rates::{Activity, counter_increase};
pub use recent::{FILE_NAME as RECENT_FILE, Recent};
pub use sampler::Tables;
pub use swap::{ProcessSwap, TenantSwap};

use gpufrac_policy::swap::Residence;
use serde::Serialize;
use std::collections::BTreeMap;
use std::time::Duration;

pub const VERSION: u32 = 1;
/// Reports call a tenant idle after this long. A shorter pause is part of its work.
pub const IDLE_AFTER: Duration = Duration::from_secs(10);

/// What a grant's maker says about it, such as its namespace and pod.
pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Snapshot {
    pub version: u32,
    /// The table's folder.
    pub folder: String,
    pub daemon: Option<DaemonStatus>,
    /// The time over which shares received were measured.
    pub interval_seconds: Option<f64>,
    /// Why GPUs have no names, and why only those in the table are listed.
    pub nvml_error: Option<String>,
    pub gpus: Vec<GpuStatus>,
    /// The waiting jobs, in order. `None` unless a daemon is running.
    pub queue: Option<Vec<QueuedJob>>,
}

#[derive(Clone, Debug, Serialize)]
pub struct DaemonStatus {
    pub pid: u32,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct GpuStatus {
    pub uuid: String,
    /// As in `nvidia-smi`. The MIG devices of one card share it.
    pub index: Option<u32>,
    pub name: Option<String>,
    /// As CUDA reports it.
    pub memory_bytes: Option<u64>,
    pub reserve_bytes: u64,
    /// The largest fixed quota that `run` and `set` could get here now. `None` with no daemon.
    pub grantable_bytes: Option<u64>,
    /// The same for a share.
    pub grantable_share: Option<f64>,
    /// What is free here is kept for a job in the queue.
    pub is_awaited: bool,
    /// The whole card's, for a MIG device too.
    pub power_watts: Option<f64>,
    pub power_limit_watts: Option<f64>,
    /// Self-declared shares add up to more than grants leave.
    pub shares_are_weights: bool,
    pub tenants: Vec<TenantStatus>,
    /// Tenants that this observer saw and that have lately left, with their final totals.
    #[serde(skip)]
    pub departed: Vec<TenantStatus>,
    /// Processes on this GPU that are not in the table.
    pub unmanaged: Option<Vec<UnmanagedProcess>>,
    /// NVML's PIDs are not this namespace's, so `unmanaged` may include tenants' processes.
    pub unmanaged_is_uncertain: bool,
    /// Why this GPU's part of the table can't be read.
    pub error: Option<String>,
}

impl GpuStatus {
    /// What tenants and unmanaged processes have on the card.
    pub fn used_bytes(&self) -> u64 {
        let tenants = self.tenants.iter().map(TenantStatus::on_card_bytes);
        tenants.chain(self.unmanaged_bytes()).fold(0, u64::saturating_add)
    }

    /// `None` unless a tenant takes part in swapping.
    pub fn swapped_out_bytes(&self) -> Option<u64> {
        let tenants = self.tenants.iter().filter_map(|tenant| tenant.swap);
        tenants.map(|swap| swap.swapped_out_bytes).reduce(u64::saturating_add)
    }

    /// `None` unless NVML has listed processes, and they are known not to be tenants'.
    pub fn unmanaged_bytes(&self) -> Option<u64> {
        let unmanaged = self.unmanaged.as_ref().filter(|_| !self.unmanaged_is_uncertain)?;
        unmanaged.iter().try_fold(0u64, |sum, other| Some(sum.saturating_add(other.used_bytes?)))
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct TenantStatus {
    /// Tells apart tenants that have the same name.
    pub id: String,
    pub name: String,
    /// Whom its grant is for, or without a grant whose processes it has. `None` if its grant is
    /// open to anyone.
    pub user: Option<String>,
    pub is_granted: bool,
    /// Its processes are MPS clients, so their launches are left alone.
    pub is_under_mps: bool,
    pub labels: Labels,
    /// What it is due while it has work waiting. `None` if its launches are left alone, or if it has
    /// neither a share nor a process.
    pub promised_share: Option<f64>,
    pub received_share: Option<f64>,
    /// What it received beyond its promise, from time that others left idle.
    pub borrowed_share: Option<f64>,
    /// The part of the interval for which its launches waited.
    pub throttled_share: Option<f64>,
    /// Since it last had GPU work here. `None` if its launches are left alone. With no process here,
    /// it is known only while a daemon is watching.
    pub idle_seconds: Option<f64>,
    /// Like `throttled_seconds` and `refusals`, it never falls while one observer sees the tenant.
    pub gpu_seconds: f64,
    pub throttled_seconds: f64,
    /// What counts against its quota, on the card or swapped out.
    pub used_bytes: u64,
    /// The size of the GPU that it sees.
    pub quota_bytes: Option<u64>,
    /// Allocations that were refused, or would have been in `observe` mode.
    pub refusals: u64,
    /// Left out unless it is swappable, or has been swapped.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub swap: Option<TenantSwap>,
    pub settings: TenantSettings,
    pub processes: Vec<ProcessStatus>,
}

impl TenantStatus {
    pub fn on_card_bytes(&self) -> u64 {
        self.swap.map_or(self.used_bytes, |swap| swap.on_card_bytes)
    }
}

/// The values in force.
#[derive(Clone, Debug, Default, Serialize)]
pub struct TenantSettings {
    pub memory_bytes: Setting<Option<u64>>,
    /// A source and no value means `off`.
    pub compute: Setting<Option<f64>>,
    pub compute_limit: Setting<Option<f64>>,
    pub priority: Setting<String>,
    pub mode: Setting<String>,
    /// Whether it is swappable. Left out unless something sets it.
    #[serde(skip_serializing_if = "Setting::is_default")]
    pub swap: Setting<bool>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Setting<T> {
    pub value: T,
    pub source: SettingSource,
}

impl<T> Setting<T> {
    pub fn is_default(&self) -> bool {
        self.source == SettingSource::Default
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum SettingSource {
    Grant,
    File,
    Environment,
    #[default]
    Default,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct ProcessStatus {
    /// In the process's own PID namespace.
    pub pid: u32,
    /// In the observer's, where that is known.
    pub local_pid: Option<u32>,
    pub command: Option<String>,
    /// Its arguments, if the reader may see them in `/proc`.
    pub command_line: Option<Vec<String>>,
    pub uid: u32,
    /// The login, or the number if it has none.
    pub user: Option<String>,
    pub used_bytes: u64,
    /// Left out for a fixed tenant's process, unless it is swapped out or waits for room.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub swap: Option<ProcessSwap>,
}

impl ProcessStatus {
    pub fn residence(&self) -> Residence {
        self.swap.unwrap_or_default().residence
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct UnmanagedProcess {
    pub pid: u32,
    pub command: Option<String>,
    pub command_line: Option<Vec<String>>,
    pub user: Option<String>,
    pub used_bytes: Option<u64>,
}
