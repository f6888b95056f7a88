//! A snapshot as text, 80 columns wide.

use super::words::{self, MISSING, count, duration};
use crate::text::percent;
use gpufrac_host::snapshot::{GpuStatus, ProcessSwap, Snapshot, TenantStatus};
use gpufrac_policy::{Bytes, printable};
use gpufrac_text::{Table, display_width, left, right, wrap};

const NAME_WIDTH: u16 = 18;
/// The JSON has them all.
const PROCESSES_SHOWN: usize = 12;

pub fn lines(snapshot: &Snapshot) -> Vec<String> {
    let daemon = words::daemon(snapshot);
    let mut lines = wrap(&format!("Table {}, {daemon}", printable(&snapshot.folder)), "", "  ");
    lines.extend(words::nvml_caution(snapshot).iter().flat_map(|text| wrap(text, "", "  ")));
    if snapshot.gpus.is_empty() {
        lines.push(words::NO_GPUS.into());
    }
    for gpu in &snapshot.gpus {
        lines.push(String::new());
        lines.extend(gpu_lines(gpu));
    }
    if let Some(jobs) = snapshot.queue.as_ref().filter(|jobs| !jobs.is_empty()) {
        lines.extend([String::new(), "Queue".into()]);
        lines.extend(crate::queue::lines(jobs, "  ", false));
    }
    lines
}

fn gpu_lines(gpu: &GpuStatus) -> Vec<String> {
    let facts = [
        gpu.name.clone(),
        gpu.memory_bytes.map(|bytes| Bytes(bytes).to_string()),
        (gpu.reserve_bytes > 0).then(|| format!("{} reserved", Bytes(gpu.reserve_bytes))),
        words::power(gpu),
    ];
    let facts: Vec<_> = facts.into_iter().flatten().collect();
    let title = words::gpu_title(gpu);
    let mut lines = wrap(&format!("{title}  {}", facts.join(", ")), "", "  ");
    let kept = if gpu.is_awaited { ", kept for a waiting job" } else { "" };
    lines.extend(words::grantable(gpu).map(|free| format!("  Free to grant: {free}{kept}.")));
    if let Some(error) = &gpu.error {
        lines.extend(wrap(error, "  Unreadable: ", "    "));
    } else if gpu.tenants.is_empty() {
        lines.push("  No tenants.".into());
    } else {
        lines.extend(tenant_lines(&gpu.tenants));
    }
    if let Some(swapped_out) = gpu.swapped_out_bytes().filter(|bytes| *bytes > 0) {
        let [on_card, swapped_out] = [gpu.used_bytes(), swapped_out].map(Bytes);
        lines.push(format!("  {on_card} is on the card, and {swapped_out} is swapped out."));
    }
    if let Some(unmanaged) = gpu.unmanaged.as_ref().filter(|unmanaged| !unmanaged.is_empty()) {
        let processes =
            unmanaged.iter().map(|p| process(p.pid, p.command.as_deref(), p.used_bytes, None));
        lines.extend(wrap(&list(processes), "  Unmanaged: ", "    "));
    }
    lines.extend(words::cautions(gpu).map(|caution| format!("  {caution}")));
    lines
}

fn tenant_lines(tenants: &[TenantStatus]) -> Vec<String> {
    let columns = [
        left("TENANT").at_least(NAME_WIDTH),
        right("PROMISED").at_least(8),
        right("RECEIVED").at_least(9),
        right("LIMIT").at_least(6),
        right("THROTTLED").at_least(10),
        right("MEMORY GiB").at_least(14),
        right("REFUSED").at_least(7),
    ];
    let mut rows = Table::new(&columns, 1, tenants.iter().map(cells)).lines("  ").into_iter();
    let mut lines = Vec::from_iter(rows.next());
    for (tenant, row) in tenants.iter().zip(rows) {
        if has_long_name(tenant) {
            lines.extend(wrap(&tenant.name, "  ", "  "));
        }
        lines.extend([row].into_iter().chain(details(tenant)));
    }
    lines
}

/// Such a name stands on lines of its own, above its row.
fn has_long_name(tenant: &TenantStatus) -> bool {
    display_width(&tenant.name) > NAME_WIDTH.into()
}

fn cells(tenant: &TenantStatus) -> Vec<String> {
    let share = |share: Option<f64>| share.map_or(MISSING.into(), percent);
    let quota = tenant.quota_bytes.map_or(MISSING.into(), gib);
    vec![
        if has_long_name(tenant) { String::new() } else { tenant.name.clone() },
        if words::has_no_share(tenant) { words::REST.into() } else { share(tenant.promised_share) },
        share(tenant.received_share),
        share(tenant.settings.compute_limit.value),
        duration(tenant.throttled_seconds),
        format!("{} / {quota}", gib(tenant.used_bytes)),
        count(tenant.refusals),
    ]
}

fn details(tenant: &TenantStatus) -> Vec<String> {
    let user = words::users(tenant).map(|users| format!("user: {users}"));
    let idle = words::idle_seconds(tenant).map(|idle| format!("idle for {}", words::age(idle)));
    let who = user.into_iter().chain(idle).reduce(|user, idle| format!("{user}, {idle}"));
    let command = words::command(tenant).map(|command| format!("command: {command}"));
    let mut facts =
        Vec::from_iter(who.into_iter().chain(command).chain(words::facts(tenant, true)));
    let swapped_out = tenant.swap.map(|swap| swap.swapped_out_bytes).filter(|bytes| *bytes > 0);
    facts.extend(swapped_out.map(|bytes| format!("swapped out: {}", Bytes(bytes))));
    facts.extend(words::swaps(tenant).map(|swaps| format!("swaps: {swaps}")));
    let processes = (tenant.processes.iter())
        .map(|p| process(words::pid(p), p.command.as_deref(), Some(p.used_bytes), p.swap));
    facts.push(format!("processes: {}", list(processes)));
    facts.extend(words::obstacles(tenant));
    facts.iter().flat_map(|fact| wrap(fact, "    ", "      ")).collect()
}

fn process(
    pid: u32,
    command: Option<&str>,
    used_bytes: Option<u64>,
    swap: Option<ProcessSwap>,
) -> String {
    let command = command.map(|command| format!(" {command}")).unwrap_or_default();
    let place = swap.and_then(words::whereabouts).map(|it| format!(", {it}")).unwrap_or_default();
    let used = used_bytes.map(|bytes| format!(" ({}{place})", Bytes(bytes))).unwrap_or_default();
    format!("{pid}{command}{used}")
}

fn list(items: impl ExactSizeIterator<Item = String>) -> String {
    let more = items.len().saturating_sub(PROCESSES_SHOWN);
    let more = (more > 0).then(|| format!("and {more} more"));
    let shown: Vec<_> = items.take(PROCESSES_SHOWN).chain(more).collect();
    if shown.is_empty() { "none".into() } else { shown.join(", ") }
}

fn gib(bytes: u64) -> String {
    let gib = crate::text::gib(bytes);
    let places = if gib < 100.0 { 2 } else { usize::from(gib < 1000.0) };
    format!("{gib:.places$}")
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpufrac_host::snapshot::{
        ProcessStatus, Setting, SettingSource, TenantSettings, TenantSwap,
    };
    use gpufrac_policy::swap::{Obstacle, Residence};
    use gpufrac_text::WIDTH;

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
                swap: Setting::default(),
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
        assert_eq!(tenant_lines(&[tenant("chat")])[1..], wanted);
    }

    #[test]
    fn a_hoarder_shows_its_user_its_command_and_its_idle_time_and_no_promise() {
        let arguments = ["python", "-c", "print('a; b')", ""].map(String::from);
        let process = ProcessStatus { command_line: Some(arguments.into()), ..<_>::default() };
        let mut hoarder = TenantStatus { processes: vec![process], ..tenant("big") };
        (hoarder.user, hoarder.idle_seconds) = (Some("bob".into()), Some(11_000.0));
        hoarder.settings.compute = Setting::default();
        let lines = tenant_lines(&[hoarder]);
        assert!(lines[1].starts_with("  big                    rest  "), "{}", lines[1]);
        let wanted =
            ["    user: bob, idle for 3 h", r"    command: python -c 'print('\''a; b'\'')' ''"];
        assert_eq!(lines[2..4], wanted);
    }

    #[test]
    fn a_swappable_tenant_shows_where_its_memory_is_and_what_keeps_it_resident() {
        let process = |pid, swap| ProcessStatus {
            pid,
            used_bytes: 1 << 29,
            swap: Some(swap),
            ..ProcessStatus::default()
        };
        let out =
            ProcessSwap { residence: Residence::SwappedOut, is_waiting: true, ..<_>::default() };
        let kept = ProcessSwap { obstacle: Some(Obstacle::ManagedMemory), ..<_>::default() };
        let mut chat = tenant("chat");
        chat.settings.swap = Setting { value: true, source: SettingSource::Grant };
        chat.processes = vec![process(7, out), process(8, kept), process(9, kept)];
        chat.swap = Some(TenantSwap {
            swapped_out_bytes: 1 << 29,
            on_card_bytes: 1 << 30,
            swap_outs: 3,
            swap_ins: 2,
            swap_seconds: 1.5,
        });
        let lines = gpu_lines(&GpuStatus { tenants: vec![chat], ..GpuStatus::default() });
        assert_eq!(lines[3], "    grant: memory 4 GiB, swappable, share 50.0%");
        let wanted = [
            "    swapped out: 512 MiB",
            "    swaps: 3 out and 2 in, taking 1.5 s",
            "    processes: 7 (512 MiB, swapped out, waiting for room), 8 (512 MiB), 9 (512",
            "      MiB)",
            "    8 (and 1 more) stays resident because it has used managed memory",
            "  1 GiB is on the card, and 512 MiB is swapped out.",
        ];
        assert_eq!(lines[7..], wanted);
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
