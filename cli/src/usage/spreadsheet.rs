//! The totals as CSV that a spreadsheet can open without running anything.

use super::totals::{Report, Totals};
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
    if let Some(groups) = &report.groups {
        out.write_record(["group", "users", "users_in_other_groups"].iter().chain(&FIGURES))?;
        for group in groups {
            let counts = [group.users.len(), group.users_in_other_groups].map(|it| it.to_string());
            out.write_record(row(&group.name, &counts, &group.totals))?;
        }
    } else {
        out.write_record(["user", "uid"].iter().chain(&FIGURES))?;
        for user in &report.users {
            out.write_record(row(&user.name, &[user.uid.to_string()], &user.totals))?;
        }
    }
    Ok(out.into_inner()?)
}

fn row(name: &str, numbers: &[String], totals: &Totals) -> Vec<String> {
    let is_formula = name.starts_with(['=', '+', '-', '@', '\t', '\r']);
    let name = if is_formula { format!("'{name}") } else { name.into() };
    let hours = totals.hours().map(|hours| hours.map(|it| format!("{it:.4}")).unwrap_or_default());
    let (jobs, peak) = (totals.jobs.to_string(), totals.peak_bytes.to_string());
    [&[name], numbers, &[jobs], &hours, &[peak]].concat()
}
