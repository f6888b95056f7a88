//! The totals as CSV that a spreadsheet can open without running anything.

use super::totals::{By, Report, Totals};
use anyhow::Result;
use csv::{QuoteStyle, WriterBuilder};

const FIGURES: [&str; 7] = [
    "jobs",
    "gpu_hours",
    "held_gpu_hours",
    "gib_hours",
    "held_gib_hours",
    "idle_gib_hours",
    "peak_bytes",
];

/// It has no row of totals, which a sum over a column would count again.
pub fn csv(report: &Report) -> Result<Vec<u8>> {
    // Quotes keep a name in one cell where a spreadsheet splits at semicolons too.
    let mut out = WriterBuilder::new().quote_style(QuoteStyle::NonNumeric).from_writer(Vec::new());
    match report.by {
        By::User => {
            out.write_record(["user", "uid"].iter().chain(&FIGURES))?;
            for user in &report.users {
                out.write_record(row(&[text(&user.name), user.uid.to_string()], &user.totals))?;
            }
        }
        By::Group => {
            out.write_record(["group", "users", "users_in_other_groups"].iter().chain(&FIGURES))?;
            for group in report.groups.iter().flatten() {
                let [users, shared] =
                    [group.users.len(), group.users_in_other_groups].map(|it| it.to_string());
                out.write_record(row(&[text(&group.name), users, shared], &group.totals))?;
            }
        }
        By::Account => {
            out.write_record(["account"].iter().chain(&FIGURES))?;
            for account in report.accounts.iter().flatten() {
                out.write_record(row(&[text(&account.name)], &account.totals))?;
            }
        }
        By::Job => {
            let names = ["job_id", "user", "account", "shards", "should_share"];
            out.write_record(names.iter().chain(&FIGURES))?;
            for job in &report.slurm_jobs {
                let cells = [
                    job.job_id.to_string(),
                    text(&job.user),
                    text(job.account.as_deref().unwrap_or_default()),
                    job.shards.map(|shards| shards.to_string()).unwrap_or_default(),
                    job.should_share.to_string(),
                ];
                out.write_record(row(&cells, &job.totals))?;
            }
        }
    }
    Ok(out.into_inner()?)
}

fn text(name: &str) -> String {
    let is_formula = name.starts_with(['=', '+', '-', '@', '\t', '\r']);
    if is_formula { format!("'{name}") } else { name.into() }
}

fn row(first: &[String], totals: &Totals) -> Vec<String> {
    let hours = totals.hours().map(|hours| hours.map(|it| format!("{it:.4}")).unwrap_or_default());
    let (jobs, peak) = (totals.jobs.to_string(), totals.peak_bytes.to_string());
    [first, &[jobs], &hours, &[peak]].concat()
}
