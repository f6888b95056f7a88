//! `gpufrac status`.

mod render;
pub mod words;

use crate::host;
use crate::text::{print, print_json};
use anyhow::Result;
use gpufrac_host::snapshot::Observer;
use std::time::Duration;

/// Several rounds of leases, and short enough not to keep anyone waiting.
const INTERVAL_MS: u64 = 500;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Wait this long to measure the shares received [default: no wait with a daemon, else 500]
    #[arg(long, value_name = "MS")]
    interval_ms: Option<u64>,
    #[command(flatten)]
    host: host::Choice,
}

pub fn run(args: &Args) -> Result<()> {
    let host = args.host.open_for_caller()?;
    let mut observer = Observer::new(host.folder.clone(), host.nvml());
    observer.every_command_line = args.json;
    let mut snapshot = observer.snapshot()?;
    let is_measured = snapshot.interval_seconds.is_some();
    let interval_ms = args.interval_ms.unwrap_or(if is_measured { 0 } else { INTERVAL_MS });
    let mut tenants = snapshot.gpus.iter().flat_map(|gpu| &gpu.tenants);
    if interval_ms > 0 && tenants.any(|tenant| !tenant.processes.is_empty()) {
        std::thread::sleep(Duration::from_millis(interval_ms));
        snapshot = observer.snapshot()?;
    }
    if args.json { print_json(&snapshot) } else { print(&render::lines(&snapshot)) }
}
