//! The machine that a command acts on, real or simulated: its table and its driver.

use crate::libraries;
use anyhow::{Context, Result, anyhow, bail, ensure};
use gpufrac_api::Client;
use gpufrac_host::{Card, Nvml};
use gpufrac_policy::TenantName;
use gpufrac_settings::{FILE, Settings, VARIABLES};
use gpufrac_sim::{DIR_VARIABLE, Machine, Spec};
use gpufrac_table::{Folder, TenantSnapshot, current_uid};
use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;

/// More than one, so that `--gpu` and per-GPU amounts can be tried.
const SIMULATED_GPUS: usize = 2;

#[derive(clap::Args)]
pub struct Choice {
    /// Use this user's simulated GPUs: two H100s, or such as --simulate=8xA100-40
    #[arg(long, value_name = "GPUS", require_equals = true)]
    simulate: Option<Option<Spec>>,
}

pub struct Host {
    pub folder: Folder,
    /// The folder isn't the default one, so children have to be told.
    is_folder_chosen: bool,
    pub simulator: Option<Machine>,
}

/// The caller's settings.
pub fn read_settings() -> Result<Settings> {
    gpufrac_settings::read_settings().map_err(anyhow::Error::msg)
}

/// Stops a shim that the caller's shell preloads from showing this process a slice of the card.
/// Call it while there is one thread.
pub fn drop_own_limits() {
    for name in
        VARIABLES.into_iter().filter(|name| !["GPUFRAC_DIR", "GPUFRAC_SYSROOT"].contains(name))
    {
        // SAFETY: no other thread has started.
        unsafe { std::env::remove_var(name) };
    }
}

impl Choice {
    pub fn open_for_caller(&self) -> Result<Host> {
        self.open(&read_settings()?)
    }

    /// The machine's driver, with no limit of the caller's in the way.
    pub fn open_hardware(&self) -> Result<(Host, Nvml)> {
        drop_own_limits();
        let host = self.open_for_caller()?;
        let nvml = host
            .nvml()
            .context("cannot reach the GPUs (without NVIDIA's driver, try --simulate)")?;
        Ok((host, nvml))
    }

    pub fn open(&self, settings: &Settings) -> Result<Host> {
        let Some(asked) = &self.simulate else {
            return Ok(Host::real(settings.dir()));
        };
        let name = |spec: &Spec| format!("{}x{}", spec.gpus, spec.model.name);
        let dir = match std::env::var_os(DIR_VARIABLE).filter(|dir| !dir.is_empty()) {
            Some(dir) => dir.into(),
            None => users_simulator_dir()?.join(asked.as_ref().map(name).unwrap_or_default()),
        };
        let spec = asked.clone().unwrap_or(Spec { gpus: SIMULATED_GPUS, ..Spec::default() });
        let host = Host::simulated(settings, &dir, &spec)?;
        let found = host.simulator.as_ref().map(|machine| name(machine.spec())).unwrap_or_default();
        ensure!(
            asked.is_none() || found == name(&spec),
            "the simulated machine in {dir:?} is {found}; set {DIR_VARIABLE} to another folder"
        );
        Ok(host)
    }
}

/// Programs load libraries from it and its name can be guessed, so nobody else may have made it.
fn users_simulator_dir() -> Result<PathBuf> {
    let dir = PathBuf::from(format!("/dev/shm/gpufrac-sim-{}", current_uid()));
    let found = (DirBuilder::new().recursive(true).mode(0o700).create(&dir))
        .and_then(|()| fs::symlink_metadata(&dir))
        .with_context(|| format!("cannot make {dir:?} (set {DIR_VARIABLE} to another folder)"))?;
    ensure!(
        found.is_dir() && found.uid() == current_uid() && found.mode() & 0o077 == 0,
        "{dir:?} must be a folder that only this user owns and can open; remove it, or set \
         {DIR_VARIABLE} to another"
    );
    Ok(dir)
}

impl Host {
    fn real(table: Option<&Path>) -> Self {
        Self { folder: Folder::locate(table), is_folder_chosen: table.is_some(), simulator: None }
    }

    /// The real GPUs, with a table in `dir` that no other tenant uses.
    pub fn apart(settings: &Settings, dir: &Path) -> Result<Self> {
        if let Some(job) = &settings.job {
            bail!(
                "every program in Slurm job {} is held to what the job was given, so none can be put \
                 in a table apart or on a simulated GPU; run this outside the job",
                job.id
            );
        }
        if let Some(user) = &settings.user {
            bail!(
                "every program of yours on this machine is held to tenant {}, so none can be put in \
                 a table apart or on a simulated GPU; run this as root or on another machine",
                user.name
            );
        }
        ensure!(
            settings.file.dir.is_none(),
            "{FILE} sets GPUFRAC_DIR, so these tenants could not be kept apart from the real ones"
        );
        Ok(Self::real(Some(&dir.join("table"))))
    }

    /// The simulated machine in `dir`. If there is none, one is made to `spec`.
    pub fn simulated(settings: &Settings, dir: &Path, spec: &Spec) -> Result<Self> {
        let host = Self::apart(settings, dir)?;
        libraries::check_loader_path(&std::path::absolute(dir)?, "LD_LIBRARY_PATH", ":;")?;
        let machine = Machine::open(dir)
            .or_else(|error| match error.kind() {
                ErrorKind::NotFound => Machine::create(dir, spec),
                _ => Err(error),
            })
            // Another command may have made it at the same moment.
            .or_else(|error| Machine::open(dir).map_err(|_| error))
            .with_context(|| {
                format!("cannot use the simulated machine in {dir:?} (remove it to start afresh)")
            })?;
        machine.install(&libraries::simulator_dir()?).context(
            "cannot install the simulated driver, which `cargo build --release` builds beside gpufrac",
        )?;
        Ok(Self { simulator: Some(machine), ..host })
    }

    /// Call it while there is one thread.
    pub fn nvml(&self) -> Result<Nvml> {
        let dir = self.simulator.as_ref().map(Machine::dir);
        if let Some(dir) = dir {
            // SAFETY: no other thread has started.
            unsafe { std::env::set_var(DIR_VARIABLE, dir) };
        }
        Nvml::open(dir)
    }

    pub fn cards(&self) -> Result<Vec<Card>> {
        self.nvml()?.cards()
    }

    /// The tenants called `name` on the GPUs where that name has a grant. What can't be read has none.
    pub fn tenants_on_granted_gpus(&self, name: &TenantName) -> Vec<TenantSnapshot> {
        let grants = self.folder.grants().ok().flatten().unwrap_or_default();
        let own = grants.entries.iter().filter(|grant| grant.name == *name);
        let tables = own.filter_map(|it| self.folder.snapshot(it.gpu, None, &grants, None).ok());
        tables.flat_map(|table| table.tenants).filter(|it| it.tenant.name == *name).collect()
    }

    /// To end a message that finds no trace of a daemon.
    pub fn daemon_hint(&self) -> &'static str {
        match self.simulator {
            Some(_) => "",
            None => "; one started with --simulate needs that flag here too",
        }
    }

    pub fn ask_daemon<T>(&self, request: impl FnOnce(Client) -> Result<T>) -> Result<T> {
        request(Client::new(&self.folder)).map_err(|error| match Client::find(&self.folder) {
            None => anyhow!("{error:#}{}", self.daemon_hint()),
            Some(_) => error,
        })
    }

    /// Puts `command` on this machine and in this table.
    pub fn enter(&self, command: &mut Command) {
        command.envs(self.simulator.iter().flat_map(Machine::env));
        if self.is_folder_chosen {
            // Absolute, so that children in other working directories meet.
            command.env("GPUFRAC_DIR", self.folder.path());
        }
    }
}
