//! `gpufrac daemon`.

use crate::host;
use crate::text::say;
use anyhow::Result;
use gpufrac_api::Unresponsive;
use std::path::PathBuf;
use std::sync::Once;

#[derive(clap::Args)]
pub struct Args {
    /// The TOML file of tenants, read again on SIGHUP [default, unless simulating: /etc/gpufrac/daemon.toml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print the grants that the file would make, and publish nothing
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    host: host::Choice,
}

pub fn run(args: &Args) -> Result<()> {
    host::drop_own_limits();
    let settings = host::read_settings()?;
    let host = args.host.open(&settings)?;
    let simulator = host.simulator.as_ref().map(|machine| machine.dir());
    let options = gpufrac_daemon::Options {
        folder: &host.folder,
        config: args.config.as_deref(),
        simulator,
        sysroot: simulator.unwrap_or(settings.sysroot()),
        check: args.check,
    };
    gpufrac_daemon::run(options, || host.nvml())
}

/// For a command that goes on as if the daemon were down. Says once that it is only silent.
pub fn say_if_unresponsive(error: &anyhow::Error) {
    static ONCE: Once = Once::new();
    if let Some(silence) = error.downcast_ref::<Unresponsive>() {
        ONCE.call_once(|| say(silence));
    }
}
