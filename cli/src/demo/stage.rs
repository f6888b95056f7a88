//! The demo's private folder, its daemon and its tenants. Dropping the stage removes them all.

use super::models;
use crate::host::{self, Host};
use crate::{interrupt, libraries};
use anyhow::{Context, Result, bail, ensure};
use gpufrac_bench::load::{KillOnDrop, Load, Shape, Synchronise};
use gpufrac_host::{Nvml, Signals};
use gpufrac_policy::Bytes;
use gpufrac_settings::FILE;
use gpufrac_sim::{Machine, Spec};
use rustix::process::{Signal, set_parent_process_death_signal};
use std::ffi::OsString;
use std::fmt::Write;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::process::{CommandExt, parent_id};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use tempfile::TempDir;

const DAEMON_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Role {
    pub name: &'static str,
    pub fraction: f64,
    pub kernels: &'static str,
    shape: fn() -> Shape,
}

/// Unlike kernels, which the driver alone would give unlike shares.
pub const ROLES: [Role; 3] = [
    Role {
        name: "notebook",
        fraction: 0.2,
        kernels: "8 ms kernels of one block",
        shape: || Shape::saturating(8_000_000),
    },
    Role {
        name: "training",
        fraction: 0.5,
        kernels: "0.2 ms kernels of 512 blocks",
        shape: || Shape { grid: 512, ..Shape::saturating(200_000) },
    },
    Role {
        name: "serving",
        fraction: 0.3,
        kernels: "1 ms kernels, awaited in bursts",
        shape: || Shape { burst: 16, ..Shape::synchronising(1_000_000, Synchronise::Event) },
    },
];

/// The fields are dropped in this order: the processes before their folder.
pub struct Stage {
    /// One for each of [`ROLES`].
    pub loads: Vec<Load>,
    _daemon: KillOnDrop,
    pub host: Host,
    preload: OsString,
    signals: Signals,
    /// Why the GPU is a simulated one, if it is.
    pub simulated_because: Option<&'static str>,
    _dir: TempDir,
}

impl Stage {
    pub fn set(simulate: bool, signals: Signals) -> Result<Self> {
        let settings = host::read_settings()?;
        ensure!(settings.file.tenant.is_none(), "{FILE} makes every process here one tenant");
        let dir = TempDir::with_prefix("gpufrac-demo-").context("cannot make a private folder")?;
        // Through a link, since a checkout's own path may have a space in it.
        let shim = dir.path().join(libraries::SHIM);
        std::os::unix::fs::symlink(libraries::working_shim()?, &shim)?;
        let preload = libraries::preload_with(&shim).context("TMPDIR")?;

        let has_gpu = || Nvml::open(None).and_then(|n| n.cards()).is_ok_and(|c| !c.is_empty());
        let simulated_because = match simulate {
            true => Some("No real GPU is used."),
            false => (!has_gpu()).then_some("NVML finds no real GPU here."),
        };
        let host = match simulated_because {
            Some(_) => Host::simulated(&settings, dir.path(), &Spec::default())?,
            None => Host::apart(&settings, dir.path())?,
        };
        let daemon = start_daemon(&host, dir.path(), signals)?;
        let loads = Vec::new();
        let mut stage =
            Self { loads, _daemon: daemon, host, preload, signals, simulated_because, _dir: dir };
        let start = |role: &Role| Load::spawn(&mut stage.tenant(role.name)?, &(role.shape)());
        stage.loads = ROLES.iter().map(start).collect::<Result<_>>()?;
        for load in &mut stage.loads {
            load.ready().context(match simulated_because {
                Some(_) => "a tenant did not start",
                None => "a tenant did not start on the GPU (--simulate needs none)",
            })?;
        }
        Ok(stage)
    }

    fn tenant(&self, name: &str) -> Result<Command> {
        let mut command = child(&self.host, self.signals)?;
        command.env("LD_PRELOAD", &self.preload).env("GPUFRAC_TENANT", name);
        Ok(command)
    }

    /// Changes a grant's memory, as a person would.
    pub fn set_memory(&self, name: &str, memory: Bytes) -> Result<()> {
        let mut command = child(&self.host, self.signals)?;
        let output = command.args(["set", name, "--memory", &memory.0.to_string()]).output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(())
    }

    /// One for each of [`models::NAMES`]. It doesn't wait for them.
    pub fn start_models(&self) -> Result<Vec<Load>> {
        let start = |name: &&str| {
            let mut command = self.tenant(name)?;
            command.env("GPUFRAC_SWAP", "on").env("GPUFRAC_MEMORY", models::QUOTA.0.to_string());
            Load::spawn(&mut command, &Shape::default())
        };
        models::NAMES.iter().map(start).collect()
    }

    /// Each tenant's GPU time so far. It comes from the simulator's record or from the kernels
    /// themselves, never from the shim that is being shown.
    pub fn gpu_time_ns(&mut self) -> Result<Vec<u64>> {
        match self.host.simulator.as_ref().map(Machine::record) {
            Some(record) => {
                Ok(self.loads.iter().map(|load| record.process(load.pid(), 0).busy_ns).collect())
            }
            None => self.loads.iter_mut().map(|load| Ok(load.progress()?.work_ns)).collect(),
        }
    }
}

/// This program again, on `host`. The kernel kills it if the demo dies without cleaning up.
fn child(host: &Host, signals: Signals) -> Result<Command> {
    let mut command = Command::new(libraries::this_program()?);
    host.enter(&mut command);
    if host.simulator.is_some() {
        command.env_remove("CUDA_VISIBLE_DEVICES");
    }
    let demo = std::process::id();
    // SAFETY: the closure makes three system calls and allocates nothing.
    unsafe {
        command.pre_exec(move || {
            signals.unblock();
            set_parent_process_death_signal(Some(Signal::KILL))?;
            if parent_id() == demo { Ok(()) } else { Err(ErrorKind::Interrupted.into()) }
        });
    }
    Ok(command)
}

fn start_daemon(host: &Host, dir: &Path, signals: Signals) -> Result<KillOnDrop> {
    let (config, mut text) = (dir.join("daemon.toml"), String::new());
    for role in &ROLES {
        writeln!(text, "[tenants.{}]\nfraction = {}", role.name, role.fraction)?;
    }
    fs::write(&config, text)?;
    let mut command = child(host, signals)?;
    command.args(["daemon", "--config"]).arg(config).stdin(Stdio::null()).stderr(Stdio::piped());
    let mut daemon = KillOnDrop(command.spawn().context("cannot start the daemon")?);
    let since = Instant::now();
    while host.folder.grants()?.is_none() {
        if daemon.0.try_wait()?.is_some() {
            let said = daemon.0.stderr.take().map(io::read_to_string).transpose()?;
            bail!("the daemon did not start: {}", said.unwrap_or_default().trim());
        }
        ensure!(since.elapsed() < DAEMON_TIMEOUT, "the daemon published no grants");
        interrupt::sleep(&signals, Duration::from_millis(10))?;
    }
    Ok(daemon)
}
