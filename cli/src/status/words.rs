//! The phrases that `status` and `top` share.

use crate::text::{percent, quoted};
use crate::{Cli, Command};
use clap::Parser;
use gpufrac_host::snapshot::{
    GpuStatus, IDLE_AFTER, ProcessStatus, ProcessSwap, SettingSource, Snapshot, TenantSettings,
    TenantStatus,
};
use gpufrac_policy::swap::{Obstacle, Residence};
use gpufrac_policy::{Bytes, TenantName};
use gpufrac_settings::FILE;
use gpufrac_text::display_width;

pub const MISSING: &str = "-";
/// In place of the share of a tenant that has none, and so lives on what the others leave.
pub const REST: &str = "rest";
/// Two lines of `status`. The JSON has more.
const COMMAND_WIDTH: usize = 130;
pub const NO_GPUS: &str =
    "No GPUs or MIG instances, and no tenants. For simulated ones, add --simulate.";

pub fn daemon(snapshot: &Snapshot) -> String {
    let is_daemons =
        |it: &TenantStatus| it.is_granted && TenantName::lossy(&it.name).slurm_job().is_none();
    match &snapshot.daemon {
        Some(daemon) => format!("daemon running (PID {})", daemon.pid),
        None if snapshot.gpus.iter().flat_map(|gpu| &gpu.tenants).any(is_daemons) => {
            "no daemon; the last one's grants hold".into()
        }
        None => "no daemon".into(),
    }
}

pub fn nvml_caution(snapshot: &Snapshot) -> Option<String> {
    Some(format!("No NVML, so only the table is shown: {}", snapshot.nvml_error.as_ref()?))
}

pub fn gpu_title(gpu: &GpuStatus) -> String {
    match (gpu.index, gpu.uuid.strip_prefix("MIG-").and_then(|id| id.split('-').next())) {
        (Some(index), Some(id)) => format!("GPU {index} MIG-{id}"),
        (Some(index), None) => format!("GPU {index}"),
        (None, _) => gpu.uuid.clone(),
    }
}

pub fn power(gpu: &GpuStatus) -> Option<String> {
    match (gpu.power_watts, gpu.power_limit_watts) {
        (Some(drawn), Some(limit)) => Some(format!("{drawn:.0} of {limit:.0} W")),
        (Some(drawn), None) => Some(format!("{drawn:.0} W")),
        (None, limit) => Some(format!("at most {:.0} W", limit?)),
    }
}

/// Such as "12 GiB and 50% of its time".
pub fn grantable(gpu: &GpuStatus) -> Option<String> {
    let time = format!("{}% of its time", (gpu.grantable_share? * 1000.0).floor() / 10.0);
    Some(gpu.grantable_bytes.map_or(time.clone(), |bytes| format!("{} and {time}", Bytes(bytes))))
}

pub fn has_no_share(tenant: &TenantStatus) -> bool {
    tenant.settings.compute.is_default() && !tenant.is_under_mps
}

/// Whom its grant is for, or else whose processes it has.
pub fn users(tenant: &TenantStatus) -> Option<String> {
    let mut users: Vec<_> = tenant.processes.iter().filter_map(|it| it.user.as_deref()).collect();
    users.sort_unstable();
    users.dedup();
    tenant.user.clone().or((!users.is_empty()).then(|| users.join(", ")))
}

/// `None` while it is busy, or if that is unknown.
pub fn idle_seconds(tenant: &TenantStatus) -> Option<f64> {
    tenant.idle_seconds.filter(|seconds| *seconds >= IDLE_AFTER.as_secs_f64())
}

/// That of the process that holds the most, or the first of those.
pub fn command(tenant: &TenantStatus) -> Option<String> {
    let known = tenant.processes.iter().filter(|process| process.command_line.is_some());
    Some(command_line(known.rev().max_by_key(|it| it.used_bytes)?.command_line.as_ref()?))
}

/// As a shell would take it, and cut short if it is long.
pub fn command_line(arguments: &[String]) -> String {
    cut(&Vec::from_iter(arguments.iter().map(|word| quoted(word))).join(" "), COMMAND_WIDTH)
}

/// What a waiting process is going to run, which for `gpufrac run` follows its flags.
pub fn job_command(arguments: &[String]) -> String {
    match Cli::try_parse_from(arguments).map(|cli| cli.command) {
        Ok(Command::Run(run)) => command_line(&arguments[arguments.len() - run.command.len()..]),
        _ => command_line(arguments),
    }
}

/// The start of `text`, in at most `width` columns.
pub fn cut(text: &str, width: usize) -> String {
    if display_width(text) <= width {
        return text.into();
    }
    let fits = |end: &usize| display_width(&text[..*end]) < width;
    let end = text.char_indices().map(|(at, _)| at).take_while(fits).last();
    format!("{}…", &text[..end.unwrap_or(0)])
}

/// For how long something has gone on, such as "45 s", "20 min", "3 h" or "12 d".
pub fn age(seconds: f64) -> String {
    let (count, unit) = match seconds {
        ..120.0 => (seconds, "s"),
        ..7200.0 => (seconds / 60.0, "min"),
        ..172_800.0 => (seconds / 3600.0, "h"),
        _ => (seconds / 86_400.0, "d"),
    };
    format!("{} {unit}", count.floor())
}

/// Why the figures for `gpu` may not mean what they seem to.
pub fn cautions(gpu: &GpuStatus) -> impl Iterator<Item = &'static str> {
    let has_unmanaged = gpu.unmanaged.as_ref().is_some_and(|others| !others.is_empty());
    let unmanaged = if gpu.unmanaged_is_uncertain {
        Some("NVML gives PIDs of another namespace, so these may be tenants'.")
    } else {
        (has_unmanaged && !gpu.tenants.is_empty())
            .then_some("Shares can't be guaranteed beside unmanaged processes.")
    };
    let weights = "The shares asked for add up to more than is free, so they act as weights.";
    unmanaged.into_iter().chain(gpu.shares_are_weights.then_some(weights))
}

/// The values in force, a phrase for each source that sets something, and then the labels.
pub fn facts(tenant: &TenantStatus, with_defaults: bool) -> Vec<String> {
    let TenantSettings { memory_bytes, compute, compute_limit, priority, mode, swap } =
        &tenant.settings;
    let swappable = if swap.value { "swappable" } else { "swap off" };
    let is_set = |source| source != SettingSource::Default;
    let share = compute.value.map(|share| format!("share {}", percent(share)));
    let share = if tenant.is_under_mps { Some("compute off (MPS)".into()) } else { share };
    let limit = compute_limit.value.map(|limit| format!("limit {}", percent(limit)));
    let values = [
        (memory_bytes.source, memory_bytes.value.map(|bytes| format!("memory {}", Bytes(bytes)))),
        (swap.source, is_set(swap.source).then(|| swappable.into())),
        (compute.source, share.or(is_set(compute.source).then(|| "compute off".into()))),
        (compute_limit.source, limit),
        (priority.source, Some(format!("{} priority", priority.value))),
        (mode.source, Some(format!("{} mode", mode.value))),
    ];
    let sources = [
        (SettingSource::Grant, "grant"),
        (SettingSource::File, FILE),
        (SettingSource::Environment, "environment"),
        (SettingSource::Default, "default"),
    ];
    let sources = sources.into_iter().filter(|(source, _)| with_defaults || is_set(*source));
    let parts = sources.filter_map(|(wanted, label)| {
        let from_here = values.iter().filter(|(source, _)| *source == wanted);
        let from_here: Vec<_> = from_here.filter_map(|(_, value)| value.as_deref()).collect();
        (!from_here.is_empty()).then(|| format!("{label}: {}", from_here.join(", ")))
    });
    let labels = tenant.labels.iter().map(|(key, value)| format!("{key}={value}"));
    let labels = labels.map(|label| gpufrac_policy::printable(&label)).collect::<Vec<_>>();
    parts.chain((!labels.is_empty()).then(|| format!("labels: {}", labels.join(", ")))).collect()
}

/// Such as "3 out and 2 in, taking 12.5 s". `None` until there has been one.
pub fn swaps(tenant: &TenantStatus) -> Option<String> {
    let swap = tenant.swap.filter(|swap| swap.swap_outs > 0)?;
    let (outs, ins) = (count(swap.swap_outs), count(swap.swap_ins));
    Some(format!("{outs} out and {ins} in, taking {}", duration(swap.swap_seconds)))
}

/// `None` for a process that is simply resident.
pub fn residence(residence: Residence) -> Option<&'static str> {
    match residence {
        Residence::Resident => None,
        Residence::OnTrial => Some("trying a swap"),
        Residence::SwappingOut => Some("swapping out"),
        Residence::SwappedOut => Some("swapped out"),
        Residence::SwappingIn => Some("swapping in"),
    }
}

/// The same, and what else the process is doing about swapping.
pub fn whereabouts(swap: ProcessSwap) -> Option<String> {
    let residence = residence(swap.residence);
    let is_waiting = swap.is_waiting && swap.residence != Residence::SwappingIn;
    let states = [is_waiting.then_some("waiting for room"), swap.is_stopped.then_some("stopped")];
    let phrases: Vec<_> = residence.into_iter().chain(states.into_iter().flatten()).collect();
    (!phrases.is_empty()).then(|| phrases.join(", "))
}

/// What follows a process's number.
pub fn obstacle(obstacle: Obstacle) -> String {
    let effect = if obstacle == Obstacle::Lost { "has lost its memory" } else { "stays resident" };
    format!("{effect} because {obstacle}")
}

/// A sentence for each obstacle that the tenant's processes have, which names the first of them.
pub fn obstacles(tenant: &TenantStatus) -> Vec<String> {
    let sentence = |&which: &Obstacle| {
        let has_it = |it: &&ProcessStatus| it.swap.is_some_and(|swap| swap.obstacle == Some(which));
        let mut processes = tenant.processes.iter().filter(has_it);
        let first = pid(processes.next()?);
        Some(match processes.count() {
            0 => format!("{first} {}", obstacle(which)),
            more => format!("{first} (and {more} more) {}", obstacle(which)),
        })
    };
    Obstacle::ALL.iter().filter_map(sentence).collect()
}

/// In the reader's namespace, where that is known.
pub fn pid(process: &ProcessStatus) -> u32 {
    process.local_pid.unwrap_or(process.pid)
}

pub fn duration(seconds: f64) -> String {
    match seconds {
        ..600.0 => format!("{seconds:.1} s"),
        ..36_000.0 => format!("{:.0} min", seconds / 60.0),
        _ => format!("{:.0} h", seconds / 3600.0),
    }
}

pub fn count(count: u64) -> String {
    if count < 1_000_000 { count.to_string() } else { format!("{:.1e}", count as f64) }
}
