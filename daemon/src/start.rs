//! Finding the config, and checking it or starting the daemon's parts.

use crate::registry::{Registry, preview};
use crate::serve::{Daemon, FolderLock};
use crate::usage::{Poller, Recorder};
use crate::{Config, log, metrics, sweep};
use anyhow::{Context, Result, ensure};
use gpufrac_host::snapshot::Monitor;
use gpufrac_host::{Nvml, Signals};
use gpufrac_store::{CONFIG_PATH, Store, choose_state_dir, state_dir};
use gpufrac_table::{DAEMON_GRANTS, Folder};
use std::collections::HashSet;
use std::io::Write;
use std::path::Path;

const NO_GPUS: &str = "cannot list the GPUs (without NVIDIA's driver, try --simulate)";

pub struct Options<'a> {
    pub folder: &'a Folder,
    /// `None` for the machine's own, if it has one.
    pub config: Option<&'a Path>,
    /// The simulated machine's folder. `None` for the real GPUs.
    pub simulator: Option<&'a Path>,
    /// Stands for `/` when the host's memory is read.
    pub sysroot: &'a Path,
    /// Print the grants that the config would make, and publish nothing.
    pub check: bool,
}

/// Serves until SIGTERM or SIGINT. Call it while there is one thread: it blocks those signals, and
/// only then calls `open_nvml`, since NVML starts threads.
pub fn run(options: Options, open_nvml: impl FnOnce() -> Result<Nvml>) -> Result<()> {
    let Options { folder, config, simulator, sysroot, check } = options;
    let path = config.unwrap_or(Path::new(CONFIG_PATH));
    let in_file = || format!("{path:?}");
    // The machine's own file names the real GPUs, the real port and the real grants' folder.
    let is_skipped = simulator.is_some() && config.is_none() && !check;
    let why_none = match is_skipped {
        true => format!("--simulate does not read {CONFIG_PATH}"),
        false => format!("there is no {CONFIG_PATH}"),
    };
    let read = || {
        ensure!(!is_skipped, "{why_none}");
        Config::read(path).with_context(in_file)
    };
    let has_file = config.is_some() || check || !is_skipped && path.exists();
    let config = if has_file { read()? } else { without_config(folder, &why_none)? };
    let signals = Signals::block(&[libc::SIGTERM, libc::SIGINT, libc::SIGHUP]);
    let nvml = open_nvml().context(NO_GPUS)?;
    let grants =
        || preview(&config, &nvml.cards().context(NO_GPUS)?, sysroot).with_context(in_file);
    let state_dir = choose_state_dir(config.state_dir.as_deref(), folder);
    if check {
        let (steps, changes_layout) =
            config.hardware.check(&nvml, &state_dir).with_context(in_file)?;
        for line in steps {
            writeln!(std::io::stdout(), "{}", line.trim_end())?;
        }
        if changes_layout {
            log("the grants can be checked only once the MIG layout is applied");
            return Ok(());
        }
        return Ok(grants()?.iter().try_for_each(|line| writeln!(std::io::stdout(), "{line}"))?);
    }

    let lock = FolderLock::acquire(folder.clone())?;
    config.hardware.apply(&nvml, folder, &state_dir);
    grants()?;
    let listen = config.metrics;
    let monitor = Monitor::new(folder.clone(), simulator.map(Path::to_owned));
    let registry =
        Registry::open(folder.clone(), nvml.clone(), config, &state_dir, sysroot, monitor.clone())?;
    let daemon = Daemon::start(lock, registry, state_dir.clone())?;
    metrics::serve(listen, monitor.clone())?;
    let _poller = Poller::start(monitor, Recorder::new(folder.clone(), state_dir, nvml))?;
    sweep::start(folder.clone())?;

    daemon.report();
    let simulated = if simulator.is_some() { " for simulated GPUs" } else { "" };
    log(format_args!("serving {:?}{simulated}", folder.path()));
    daemon.serve(signals, read)?;
    log("stopped; the grants stay in force");
    Ok(())
}

/// A forgotten `--config` must not lift the limits of running tenants.
fn without_config(folder: &Folder, why: &str) -> Result<Config> {
    let stored = Store { dir: state_dir(folder) }.load(|_| {}).unwrap_or_default();
    let stored: HashSet<_> = stored.iter().map(|record| &record.name.0).collect();
    let grants = folder.grants_in(DAEMON_GRANTS)?.unwrap_or_default();
    ensure!(
        grants.reserve.0 == 0 && grants.entries.iter().all(|grant| stored.contains(&grant.name)),
        "{:?} has grants and {why}; give --config FILE",
        folder.path()
    );
    log(format_args!("{why}, so only `set` and `run` grant"));
    Ok(Config::default())
}
