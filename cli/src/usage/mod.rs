//! `gpufrac usage`.

mod render;
mod totals;

use crate::advise::parse_duration;
use crate::host;
use anyhow::{Context, Result};
use gpufrac_daemon::{state_dir, usage};
use std::io::Write;
use std::process::ExitCode;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

#[derive(clap::Args)]
pub struct Args {
    /// Count only this much of the recent past: 12h, 7d or 4weeks
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    since: Option<Duration>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    host: host::Choice,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let host = args.host.open(&host::read_settings()?)?;
    let dir = state_dir(&host.folder);
    let history = usage::read(&dir)?.with_context(|| {
        format!("there is no record in {dir:?}; `gpufrac daemon` keeps one while it runs")
    })?;
    let now = SystemTime::now().duration_since(UNIX_EPOCH)?;
    let from = args.since.map_or(Duration::ZERO, |since| now.saturating_sub(since));
    let report = totals::Report::new(history, from.as_millis().try_into()?);
    let text = match args.json {
        true => serde_json::to_string_pretty(&report)?,
        false => render::lines(&report).join("\n"),
    };
    writeln!(std::io::stdout(), "{text}")?;
    Ok(ExitCode::SUCCESS)
}
