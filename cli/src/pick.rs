//! `gpufrac pick`.

use crate::host;
use crate::run::gpus;
use anyhow::Result;
use gpufrac_daemon::Client;
use gpufrac_daemon::api::Pick;
use std::io::Write;
use std::process::ExitCode;

#[derive(clap::Args)]
#[command(after_help = "Example: export CUDA_VISIBLE_DEVICES=$(gpufrac pick)")]
pub struct Args {
    /// Print JSON, with what the GPU has free
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    host: host::Choice,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let host = args.host.open(&host::read_settings()?)?;
    // The variable is not consulted: it most likely holds the last pick, or nothing if that failed.
    let among = gpus::own_ids(&host);
    let gpu = Client::new(&host.folder).pick(&Pick { among })?;
    let text = if args.json { serde_json::to_string_pretty(&gpu)? } else { gpu.uuid };
    writeln!(std::io::stdout(), "{text}")?;
    Ok(ExitCode::SUCCESS)
}
