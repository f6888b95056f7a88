//! `gpufrac usage`.

mod render;
mod totals;

use crate::advise::parse_duration;
use crate::host;
use crate::text::{print, print_json};
use anyhow::{Context, Result};
use gpufrac_store::{state_dir, usage};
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

pub fn run(args: &Args) -> Result<()> {
    let host = args.host.open_for_caller()?;
    let (dir, hint) = (state_dir(&host.folder), host.daemon_hint());
    let history = usage::read(&dir)?.with_context(|| {
        format!("there is no record in {dir:?}; `gpufrac daemon` keeps one while it runs{hint}")
    })?;
    let now = SystemTime::now().duration_since(UNIX_EPOCH)?;
    let from = args.since.map_or(Duration::ZERO, |since| now.saturating_sub(since));
    let report = totals::Report::new(history, from.as_millis().try_into()?);
    if args.json {
        print_json(&report)
    } else {
        print(&render::lines(&report, args.since.is_some()))
    }
}
