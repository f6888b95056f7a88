//! The totals, for people.

use super::totals::{Oversized, Report, User};
use crate::text::gib;
use gpufrac_policy::Bytes;
use gpufrac_text::{Table, left, right, wrap};
use std::time::{Duration, UNIX_EPOCH};

const MAX_OVERSIZED: usize = 10;

pub fn lines(report: &Report, is_recent_only: bool) -> Vec<String> {
    let mut lines = match report.from_ms.zip(report.to_ms) {
        Some((from, to)) => vec![format!("From {} to {} UTC", time(from), time(to)), String::new()],
        None if is_recent_only => vec!["No tenant has been recorded in that time.".into()],
        None => vec!["No tenant has been recorded yet.".into()],
    };
    if !report.users.is_empty() {
        let figures = ["JOBS", "GPU-H USED", "HELD", "GiB-H USED", "HELD", "PEAK"].map(right);
        let columns = Vec::from_iter([left("USER")].into_iter().chain(figures));
        lines.extend(Table::new(&columns, 2, report.users.iter().map(user)).wrapped().lines(""));
    }
    if !report.oversized.is_empty() {
        lines.extend(["", "Jobs that held far more than they used:", ""].map(String::from));
        let figures = ["HOURS", "PEAK / QUOTA", "TIME / SHARE"].map(right);
        let columns = Vec::from_iter(["JOB", "USER", "DATE"].map(left).into_iter().chain(figures));
        let rows = report.oversized.iter().take(MAX_OVERSIZED).map(job);
        lines.extend(Table::new(&columns, 2, rows).wrapped().lines(""));
        let more = match report.oversized.len().saturating_sub(MAX_OVERSIZED) {
            0 => String::new(),
            count => format!("--json lists {count} more. "),
        };
        lines.extend([String::new(), format!("{more}`gpufrac advise` sizes a job.")]);
    }
    if report.skipped_lines > 0 {
        let note = format!(
            "Lines of the record that are damaged or from another version, and left out: {}.",
            report.skipped_lines
        );
        lines.push(String::new());
        lines.extend(wrap(&note, "", ""));
    }
    lines
}

/// To the minute.
fn time(unix_ms: u64) -> String {
    // The formatter stops at the year 9999.
    let since_epoch = Duration::from_millis(unix_ms.min(253_402_300_799_000));
    let text = humantime::format_rfc3339_seconds(UNIX_EPOCH + since_epoch).to_string();
    format!("{} {}", &text[..10], &text[11..16])
}

fn user(user: &User) -> Vec<String> {
    let hours = [user.gpu_hours, user.held_gpu_hours, user.gib_hours, user.held_gib_hours];
    ([user.name.clone(), user.jobs.to_string()].into_iter())
        .chain(hours.map(|hours| format!("{hours:.2}")))
        .chain([Bytes(user.peak_bytes).to_string()])
        .collect()
}

fn job(job: &Oversized) -> Vec<String> {
    let memory = (job.quota_bytes.filter(|_| job.in_memory))
        .map(|quota| format!("{:.1} / {:.1} GiB", gib(job.peak_bytes), gib(quota)));
    let share = (job.in_time)
        .then(|| format!("{:.0}% / {:.0}%", job.used_share * 100.0, job.held_share * 100.0));
    vec![
        job.name.clone(),
        job.user.clone(),
        time(job.first_seen_ms)[5..10].into(),
        format!("{:.2}", job.seconds / 3600.0),
        memory.unwrap_or("-".into()),
        share.unwrap_or("-".into()),
    ]
}
