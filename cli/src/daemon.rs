//! `gpufrac daemon`.

use crate::host::{self, Host};
use crate::text::{print, say};
use anyhow::{Context, Result, ensure};
use gpufrac_api::Unresponsive;
use gpufrac_daemon::usage::Recorder;
use gpufrac_daemon::{Claim, Config, Daemon, Log, Watch, metrics, preview};
use gpufrac_host::Signals;
use gpufrac_host::snapshot::Monitor;
use gpufrac_store::{choose_state_dir, state_dir};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Once;

const LOG: Log = |line| say(line);
const NO_GPUS: &str = "cannot list the GPUs (without NVIDIA's driver, try --simulate)";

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
    let host = args.host.open_for_caller()?;
    let path = args.config.as_deref().unwrap_or(Path::new(gpufrac_store::CONFIG_PATH));
    let in_file = || format!("{path:?}");
    // The machine's own file names the real GPUs, the real port and the real grants' folder.
    let is_passed_over = host.simulator.is_some() && args.config.is_none() && !args.check;
    let why_none = match is_passed_over {
        true => format!("--simulate does not read {}", gpufrac_store::CONFIG_PATH),
        false => format!("there is no {}", gpufrac_store::CONFIG_PATH),
    };
    let read = || {
        ensure!(!is_passed_over, "{why_none}");
        Config::read(path).with_context(in_file)
    };
    let has_file = args.config.is_some() || args.check || !is_passed_over && path.exists();
    let config = if has_file { read()? } else { without_config(&host, &why_none)? };
    let signals = Signals::hold(&[libc::SIGTERM, libc::SIGINT, libc::SIGHUP]);
    let nvml = host.nvml().context(NO_GPUS)?;
    let check = || preview(&config, &nvml.cards().context(NO_GPUS)?).with_context(in_file);
    let stored_in = choose_state_dir(config.state_dir.as_deref(), &host.folder);
    if args.check {
        print(&config.hardware.check(&nvml, &stored_in).with_context(in_file)?)?;
        if config.hardware.changes_layout(&nvml)? {
            say("the grants can be checked only once the MIG layout is applied");
            return Ok(());
        }
        return Ok(check()?.iter().try_for_each(|grant| write!(std::io::stdout(), "{grant}"))?);
    }

    let claim = Claim::take(host.folder.clone())?;
    config.hardware.apply(&nvml, &host.folder, &stored_in, LOG);
    check()?;
    let listen = config.metrics;
    let daemon = Daemon::start(claim, config, nvml, LOG)?;
    let nvml_dir = host.simulator.as_ref().map(|machine| machine.dir().into());
    let monitor = Monitor::new(host.folder.clone(), nvml_dir);
    daemon.label(monitor.clone());
    metrics::serve(listen, monitor.clone(), LOG)?;
    let recorder = Recorder::new(host.folder.clone(), daemon.state_dir().into());
    let _watch = Watch::start(monitor, recorder, LOG)?;

    daemon.report();
    let simulated = if host.simulator.is_some() { " for simulated GPUs" } else { "" };
    say(format_args!("serving {:?}{simulated}", host.folder.path()));
    daemon.serve(signals, read)?;
    say("stopped; the grants stay in force");
    Ok(())
}

/// For a command that goes on as if the daemon were down. Says once that it is only silent.
pub fn say_if_unresponsive(error: &anyhow::Error) {
    static ONCE: Once = Once::new();
    if let Some(silence) = error.downcast_ref::<Unresponsive>() {
        ONCE.call_once(|| say(silence));
    }
}

/// A forgotten `--config` must not lift the limits of running tenants.
fn without_config(host: &Host, why: &str) -> Result<Config> {
    let stored =
        gpufrac_store::Store { dir: state_dir(&host.folder) }.load(|_| {}).unwrap_or_default();
    let stored: std::collections::HashSet<_> = stored.iter().map(|record| &record.name.0).collect();
    let grants = host.folder.grants()?.unwrap_or_default();
    ensure!(
        grants.reserve.0 == 0 && grants.entries.iter().all(|grant| stored.contains(&grant.name)),
        "{:?} has grants and {why}; give --config FILE",
        host.folder.path()
    );
    say(format_args!("{why}, so only `set` and `run` grant"));
    Ok(Config::default())
}
