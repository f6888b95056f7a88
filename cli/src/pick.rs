//! `gpufrac pick`.

use crate::host;
use crate::run::gpus;
use crate::run::numbering::Numbering;
use crate::text::{print, print_json};
use anyhow::Result;
use gpufrac_api::Pick;

#[derive(clap::Args)]
#[command(after_help = "Example: export CUDA_VISIBLE_DEVICES=$(gpufrac pick)\n\n\
    It prints the GPU's number, or its UUID where CUDA doesn't count as nvidia-smi does.")]
pub struct Args {
    /// Print JSON, with what the GPU has free
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    host: host::Choice,
}

pub fn run(args: &Args) -> Result<()> {
    let host = args.host.open_for_caller()?;
    // The variable is not consulted: it most likely holds the last pick, or nothing if that failed.
    let among = gpus::own_ids(&host);
    let gpu = host.ask_daemon(|client| client.pick(&Pick { among }))?;
    if args.json {
        return print_json(&gpu);
    }
    // The caller can't be given another order, so a number has to be right in theirs.
    print(&[Numbering::of(&host).index(&gpu.uuid).unwrap_or(gpu.uuid)])
}
