//! A snapshot as text, 80 columns wide.

use crate::text::{percent, wrap};
use gpufrac_daemon::snapshot::{GpuStatus, SettingSource, Snapshot, TenantSettings, TenantStatus};
use gpufrac_policy::Bytes;
use gpufrac_policy::settings::FILE;
use textwrap::core::display_width;

const NAME_WIDTH: usize = 18;
const MISSING: &str = "-";
/// The JSON has them all.
const PROCESSES_SHOWN: usize = 12;

pub fn lines(snapshot: &Snapshot) -> Vec<String> {
    let daemon = match &snapshot.daemon {
        Some(daemon) => format!("daemon running (PID {})", daemon.pid),
        None if snapshot.gpus.iter().flat_map(|gpu| &gpu.tenants).any(|t| t.is_granted) => {
            "no daemon; the last one's grants hold".into()
        }
        None => "no daemon".into(),
    };
    let mut lines = wrap(&format!("Table {}, {daemon}", snapshot.folder.escape_debug()), "", "  ");
    if let Some(error) = &snapshot.nvml_error {
        lines.extend(wrap(&format!("No NVML, so only the table is shown: {error}"), "", "  "));
    }
    if snapshot.gpus.is_empty() {
        lines.push("No GPUs and no tenants. For simulated ones, add --simulate.".into());
    }
    for gpu in &snapshot.gpus {
        lines.push(String::new());
        lines.extend(gpu_lines(gpu));
    }
    lines
}

fn gpu_lines(gpu: &GpuStatus) -> Vec<String> {
    let facts = [
        gpu.name.clone(),
        gpu.memory_bytes.map(|bytes| Bytes(bytes).to_string()),
        (gpu.reserve_bytes > 0).then(|| format!("{} reserved", Bytes(gpu.reserve_bytes))),
    ];
    let facts: Vec<_> = facts.into_iter().flatten().collect();
    let title = gpu.index.map_or(gpu.uuid.clone(), |index| format!("GPU {index}"));
    let mut lines = wrap(&format!("{title}  {}", facts.join(", ")), "", "  ");
    if let Some(error) = &gpu.error {
        lines.extend(wrap(error, "  Unreadable: ", "    "));
    } else if gpu.tenants.is_empty() {
        lines.push("  No tenants.".into());
    } else {
        let headings = ["PROMISED", "RECEIVED", "LIMIT", "THROTTLED", "MEMORY GiB", "REFUSED"];
        lines.push(row("TENANT", headings.map(String::from)));
        lines.extend(gpu.tenants.iter().flat_map(tenant_lines));
    }
    if let Some(unmanaged) = gpu.unmanaged.as_ref().filter(|unmanaged| !unmanaged.is_empty()) {
        let processes =
            unmanaged.iter().map(|p| process(p.pid, p.command.as_deref(), p.used_bytes));
        lines.extend(wrap(&list(processes), "  Unmanaged: ", "    "));
        if gpu.unmanaged_is_uncertain {
            lines.push("  NVML gives PIDs of another namespace, so these may be tenants'.".into());
        } else if !gpu.tenants.is_empty() {
            lines.push("  Shares can't be guaranteed beside unmanaged processes.".into());
        }
    }
    if gpu.shares_are_weights {
        lines.push(
            "  The shares asked for add up to more than is free, so they act as weights.".into(),
        );
    }
    lines
}

fn row(name: &str, [promised, received, limit, throttled, memory, refused]: [String; 6]) -> String {
    let padding = " ".repeat(NAME_WIDTH.saturating_sub(display_width(name)));
    format!(
        "  {name}{padding} {promised:>8} {received:>9} {limit:>6} {throttled:>10} {memory:>14} {refused:>7}"
    )
}

fn tenant_lines(tenant: &TenantStatus) -> Vec<String> {
    let share = |share: Option<f64>| share.map_or(MISSING.into(), percent);
    let quota = tenant.quota_bytes.map_or(MISSING.into(), gib);
    let cells = [
        share(tenant.promised_share),
        share(tenant.received_share),
        share(tenant.settings.compute_limit.value),
        duration(tenant.throttled_seconds),
        format!("{} / {quota}", gib(tenant.used_bytes)),
        count(tenant.refusals),
    ];
    let mut lines = if display_width(&tenant.name) <= NAME_WIDTH {
        vec![row(&tenant.name, cells)]
    } else {
        [wrap(&tenant.name, "  ", "  "), vec![row("", cells)]].concat()
    };
    lines.extend(settings_lines(&tenant.settings));
    let processes = (tenant.processes.iter())
        .map(|p| process(p.local_pid.unwrap_or(p.pid), p.command.as_deref(), Some(p.used_bytes)));
    lines.extend(wrap(&list(processes), "    processes: ", "      "));
    lines
}

/// One line for each source that sets something.
fn settings_lines(settings: &TenantSettings) -> Vec<String> {
    let TenantSettings { memory_bytes, compute, compute_limit, priority, mode } = settings;
    let is_set = |source| source != SettingSource::Default;
    let share = compute.value.map(|share| format!("share {}", percent(share)));
    let values = [
        (memory_bytes.source, memory_bytes.value.map(|bytes| format!("memory {}", Bytes(bytes)))),
        (compute.source, share.or(is_set(compute.source).then(|| "compute off".into()))),
        (
            compute_limit.source,
            compute_limit.value.map(|limit| format!("limit {}", percent(limit))),
        ),
        (priority.source, Some(format!("{} priority", priority.value))),
        (mode.source, Some(format!("{} mode", mode.value))),
    ];
    let sources = [
        (SettingSource::Grant, "grant"),
        (SettingSource::File, FILE),
        (SettingSource::Environment, "environment"),
        (SettingSource::Default, "default"),
    ];
    let parts = sources.into_iter().filter_map(|(wanted, label)| {
        let from_here = values.iter().filter(|(source, _)| *source == wanted);
        let from_here: Vec<_> = from_here.filter_map(|(_, value)| value.as_deref()).collect();
        (!from_here.is_empty()).then(|| format!("{label}: {}", from_here.join(", ")))
    });
    parts.flat_map(|part| wrap(&part, "    ", "      ")).collect()
}

fn process(pid: u32, command: Option<&str>, used_bytes: Option<u64>) -> String {
    let command = command.map(|command| format!(" {command}")).unwrap_or_default();
    let used = used_bytes.map(|bytes| format!(" ({})", Bytes(bytes))).unwrap_or_default();
    format!("{pid}{command}{used}")
}

fn list(items: impl ExactSizeIterator<Item = String>) -> String {
    let more = items.len().saturating_sub(PROCESSES_SHOWN);
    let more = (more > 0).then(|| format!("and {more} more"));
    let shown: Vec<_> = items.take(PROCESSES_SHOWN).chain(more).collect();
    if shown.is_empty() { "none".into() } else { shown.join(", ") }
}

fn gib(bytes: u64) -> String {
    let gib = bytes as f64 / f64::from(1 << 30);
    let places = if gib < 100.0 { 2 } else { usize::from(gib < 1000.0) };
    format!("{gib:.places$}")
}

fn duration(seconds: f64) -> String {
    match seconds {
        ..600.0 => format!("{seconds:.1} s"),
        ..36_000.0 => format!("{:.0} min", seconds / 60.0),
        _ => format!("{:.0} h", seconds / 3600.0),
    }
}

fn count(count: u64) -> String {
    if count < 1_000_000 { count.to_string() } else { format!("{:.1e}", count as f64) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::WIDTH;
    use gpufrac_daemon::snapshot::{ProcessStatus, Setting};

    fn tenant(name: &str) -> TenantStatus {
        fn set<T>(value: T, source: SettingSource) -> Setting<T> {
            Setting { value, source }
        }
        TenantStatus {
            name: name.into(),
            promised_share: Some(0.5),
            throttled_seconds: 1.25,
            used_bytes: 3 << 29,
            quota_bytes: Some(4 << 30),
            refusals: 2,
            settings: TenantSettings {
                memory_bytes: set(Some(4 << 30), SettingSource::Grant),
                compute: set(Some(0.5), SettingSource::Grant),
                compute_limit: set(Some(0.75), SettingSource::Environment),
                priority: set("normal".into(), SettingSource::Default),
                mode: set("observe".into(), SettingSource::File),
            },
            ..TenantStatus::default()
        }
    }

    #[test]
    fn a_tenant_shows_each_value_with_its_source_and_a_missing_reading_as_missing() {
        let wanted = [
            "  chat                  50.0%         -  75.0%      1.2 s    1.50 / 4.00       2",
            "    grant: memory 4 GiB, share 50.0%",
            "    /etc/gpufrac/env: observe mode",
            "    environment: limit 75.0%",
            "    default: normal priority",
            "    processes: none",
        ];
        assert_eq!(tenant_lines(&tenant("chat")), wanted);
    }

    #[test]
    fn long_names_and_large_figures_fit_and_names_stay_whole() {
        let process = ProcessStatus { pid: 4_000_000, ..ProcessStatus::default() };
        let tenants = ["x".repeat(128), "模".repeat(9), "模".repeat(42)].map(|name| TenantStatus {
            promised_share: Some(1.0),
            received_share: Some(1.0),
            throttled_seconds: 3e8,
            used_bytes: 288 << 30,
            quota_bytes: Some(2 << 40),
            refusals: u64::MAX,
            processes: vec![process.clone(); 500],
            ..tenant(&name)
        });
        let gpu = GpuStatus { tenants: tenants.into(), shares_are_weights: true, ..<_>::default() };
        let folder = "/long".repeat(40);
        let lines = lines(&Snapshot { folder, gpus: vec![gpu], ..Snapshot::default() });
        for line in &lines {
            assert!(display_width(line) <= WIDTH, "{line}");
        }
        let joined = lines.concat().replace(' ', "");
        assert!(joined.contains(&"x".repeat(128)) && joined.contains("and488more"));
    }
}
