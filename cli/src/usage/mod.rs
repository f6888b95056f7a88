//! `gpufrac usage`.

mod jobs;
mod range;
mod render;
mod slurm;
mod spreadsheet;
mod totals;
mod waste;

use crate::host;
use crate::text::{print, print_json, say};
use anyhow::{Context, Result};
use gpufrac_store::{state_dir, usage};
use jiff::Zoned;
use range::{Range, When};
use std::io::Write;
use totals::{By, Report};

/// In seconds, and in byte-seconds.
const HOUR: f64 = 3600.0;
const GIB_HOUR: f64 = (1u64 << 30) as f64 * HOUR;

#[derive(clap::Args)]
#[command(
    after_help = "Example: gpufrac usage --since 2026-12-01 --until 2026-12-31 --by group\n\n\
    WHEN is a local date or time, such as 2026-12-01 or '2026-12-01 14:00', a time in RFC 3339,\n\
    or a time ago, such as 12h, 7d or 4weeks."
)]
pub struct Args {
    /// Count from this date, time or time ago
    #[arg(long, value_name = "WHEN")]
    since: Option<When>,
    /// Count up to this time or time ago, or to the end of this date
    #[arg(long, value_name = "WHEN")]
    until: Option<When>,
    /// Give a row to each user, Unix group, Slurm account or Slurm job
    #[arg(long, value_name = "WHAT", default_value = "user")]
    by: By,
    /// Print the rows as CSV, for a spreadsheet
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    host: host::Choice,
}

pub fn run(args: &Args) -> Result<()> {
    let range = Range::new(args.since, args.until, &Zoned::now())?;
    let host = args.host.open_for_caller()?;
    let (dir, hint) = (state_dir(&host.folder), host.daemon_hint());
    let history = usage::read(&dir)?.with_context(|| {
        format!("there is no record in {dir:?}; `gpufrac daemon` keeps one while it runs{hint}")
    })?;
    let report = Report::new(history, range, args.by);
    if args.json {
        print_json(&report)
    } else if args.csv {
        render::notes(&report).iter().for_each(say);
        Ok(std::io::stdout().write_all(&spreadsheet::csv(&report)?)?)
    } else {
        print(&render::lines(&report))
    }
}
