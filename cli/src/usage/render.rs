//! The totals, for people.

use super::HOUR;
use super::range::local;
use super::slurm::SlurmJob;
use super::totals::{By, Report, Totals};
use super::waste::{Idle, Oversized};
use crate::text::{gib, percent};
use gpufrac_policy::Bytes;
use gpufrac_text::{Table, left, right, wrap};

const MAX_NAMED: usize = 10;

pub fn lines(report: &Report) -> Vec<String> {
    let mut paragraphs = match report.from_ms.zip(report.to_ms) {
        Some((from, to)) => {
            vec![vec![format!("From {} to {}", time(from), time(to))], totals(report)]
        }
        None if report.range.since_ms.or(report.range.until_ms).is_some() => {
            vec![vec!["No tenant has been recorded in that time.".into()]]
        }
        None => vec![vec!["No tenant has been recorded yet.".into()]],
    };
    if !report.idle.is_empty() {
        let figures = ["HOURS IDLE", "GiB-H IDLE"];
        let rows = report.idle.iter().map(idle);
        paragraphs.push(vec!["Jobs that held memory while idle:".into()]);
        paragraphs.push(ranking("LAST SEEN", &figures, rows));
    }
    if !report.oversized.is_empty() {
        let figures = ["HOURS", "PEAK / QUOTA", "TIME / SHARE"];
        let rows = report.oversized.iter().map(oversized);
        paragraphs.push(vec!["Jobs that held far more than they used:".into()]);
        paragraphs.push(ranking("DATE", &figures, rows));
        paragraphs.push(vec!["`gpufrac advise` sizes a job.".into()]);
    }
    let small: Vec<_> = report.slurm_jobs.iter().filter(|job| job.should_share).collect();
    if !small.is_empty() {
        let figures = ["GPUS", "HOURS", "PEAK MEMORY", "GPU TIME"];
        paragraphs.push(vec![
            "Slurm jobs that had whole GPUs, and used under half the memory and time:".into(),
        ]);
        paragraphs.push(ranking("ACCOUNT", &figures, small.into_iter().map(should_share)));
    }
    paragraphs.extend(notes(report).iter().map(|note| wrap(note, "", "")));
    paragraphs.join(&String::new())
}

/// What the figures don't say for themselves.
pub fn notes(report: &Report) -> Vec<String> {
    let earliest_bound = report.range.since_ms.or(report.range.until_ms);
    let begins = report.record_begins_ms.filter(|ms| earliest_bound.is_some_and(|it| it < *ms));
    let overlaps = report.groups.iter().flatten().any(|group| group.users_in_other_groups > 0);
    let (unmetered, skipped) = (report.unmetered_gib_hours, report.skipped_lines);
    let notes = [
        begins.map(|ms| {
            format!("The record reaches back only to {}, so earlier use is missing.", time(ms))
        }),
        overlaps.then(|| {
            "A user who is in several groups counts in each, so the groups add up to more than \
             was used."
                .into()
        }),
        (unmetered >= 0.005).then(|| {
            format!(
                "Idleness is unknown for {unmetered:.2} of the GiB-hours held: those had compute \
                 off, ran under MPS or without the shim, or were recorded by an older version."
            )
        }),
        (skipped > 0).then(|| {
            format!(
                "Lines of the record that are damaged or from another version, and left out: \
                 {skipped}."
            )
        }),
    ];
    notes.into_iter().flatten().collect()
}

fn time(unix_ms: u64) -> String {
    local(unix_ms).strftime("%F %R %Z").to_string()
}

fn day(unix_ms: u64) -> String {
    local(unix_ms).strftime("%m-%d").to_string()
}

fn totals(report: &Report) -> Vec<String> {
    let (groups, accounts) = (report.groups.iter().flatten(), report.accounts.iter().flatten());
    let (title, mut rows): (_, Vec<_>) = match report.by {
        By::User => ("USER", report.users.iter().map(|it| row(&it.name, &it.totals)).collect()),
        By::Group => ("GROUP", groups.map(|it| row(&it.name, &it.totals)).collect()),
        By::Account => ("ACCOUNT", accounts.map(|it| row(&it.name, &it.totals)).collect()),
        By::Job => return slurm_jobs(&report.slurm_jobs),
    };
    if rows.len() > 1 {
        rows.push(row("in all", &report.total));
    }
    let figures = ["JOBS", "GPU-H USED", "HELD", "GiB-H USED", "HELD", "IDLE", "PEAK"].map(right);
    let columns = Vec::from_iter([left(title)].into_iter().chain(figures));
    Table::new(&columns, 2, rows).wrapped().lines("")
}

fn slurm_jobs(jobs: &[SlurmJob]) -> Vec<String> {
    if jobs.is_empty() {
        return vec!["None of the tenants was a Slurm job.".into()];
    }
    let figures = ["SHARDS", "GPU-H USED", "HELD", "PEAK"].map(right);
    let columns = Vec::from_iter(["JOB", "USER", "ACCOUNT"].map(left).into_iter().chain(figures));
    let row = |job: &SlurmJob| {
        let Totals { gpu_hours, held_gpu_hours, peak_bytes, .. } = job.totals;
        let shards = job.shards.map_or("whole".into(), |shards| shards.to_string());
        let [used, held] = [gpu_hours, held_gpu_hours].map(|hours| format!("{hours:.2}"));
        [slurm_names(job), vec![shards, used, held, Bytes(peak_bytes).to_string()]].concat()
    };
    Table::new(&columns, 2, jobs.iter().map(row)).wrapped().lines("")
}

fn slurm_names(job: &SlurmJob) -> Vec<String> {
    vec![job.job_id.to_string(), job.user.clone(), job.account.clone().unwrap_or("-".into())]
}

fn should_share(job: &SlurmJob) -> Vec<String> {
    let [memory, time] = [job.memory_part.unwrap_or_default(), job.used_share].map(percent);
    [slurm_names(job), vec![job.gpus.to_string(), format!("{:.2}", job.hours), memory, time]]
        .concat()
}

fn row(name: &str, totals: &Totals) -> Vec<String> {
    let hours = totals.hours().map(|hours| hours.map_or("-".into(), |it| format!("{it:.2}")));
    let peak = Bytes(totals.peak_bytes).to_string();
    [&[name.into(), totals.jobs.to_string()][..], &hours, &[peak]].concat()
}

/// The first rows of a list of jobs.
fn ranking(
    third: &str,
    figures: &[&str],
    rows: impl ExactSizeIterator<Item = Vec<String>>,
) -> Vec<String> {
    let names = ["JOB", "USER", third].map(left);
    let columns = Vec::from_iter(names.into_iter().chain(figures.iter().copied().map(right)));
    let more = rows.len().saturating_sub(MAX_NAMED);
    let mut lines = Table::new(&columns, 2, rows.take(MAX_NAMED)).wrapped().lines("");
    lines.extend((more > 0).then(|| format!("--json lists {more} more.")));
    lines
}

fn idle(job: &Idle) -> Vec<String> {
    let [hours, gib_hours] = [job.hours, job.gib_hours].map(|hours| format!("{hours:.2}"));
    vec![job.name.clone(), job.user.clone(), day(job.last_seen_ms), hours, gib_hours]
}

fn oversized(job: &Oversized) -> Vec<String> {
    let memory = (job.quota_bytes.filter(|_| job.in_memory))
        .map(|quota| format!("{:.1} / {:.1} GiB", gib(job.peak_bytes), gib(quota)));
    let share = (job.in_time)
        .then(|| format!("{:.0}% / {:.0}%", job.used_share * 100.0, job.held_share * 100.0));
    vec![
        job.name.clone(),
        job.user.clone(),
        day(job.first_seen_ms),
        format!("{:.2}", job.seconds / HOUR),
        memory.unwrap_or("-".into()),
        share.unwrap_or("-".into()),
    ]
}
