//! `gpufrac status`.

mod render;

use crate::host;
use anyhow::Result;
use gpufrac_daemon::Observer;
use std::io::Write;
use std::time::Duration;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// How long to measure the shares received; 0 leaves them out
    #[arg(long, value_name = "MS", default_value_t = 500)]
    interval_ms: u64,
    #[command(flatten)]
    host: host::Choice,
}

pub fn run(args: &Args) -> Result<()> {
    host::drop_own_limits();
    let host = args.host.open(&host::read_settings()?)?;
    let mut observer = Observer::new(host.folder.clone(), host.nvml());
    let mut snapshot = observer.snapshot()?;
    let mut tenants = snapshot.gpus.iter().flat_map(|gpu| &gpu.tenants);
    if args.interval_ms > 0 && tenants.any(|tenant| !tenant.processes.is_empty()) {
        std::thread::sleep(Duration::from_millis(args.interval_ms));
        snapshot = observer.snapshot()?;
    }
    let text = if args.json {
        serde_json::to_string_pretty(&snapshot)?
    } else {
        render::lines(&snapshot).join("\n")
    };
    Ok(writeln!(std::io::stdout(), "{text}")?)
}
