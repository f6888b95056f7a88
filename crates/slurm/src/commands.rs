//! Finding and running Slurm's commands. Its hooks are given no `PATH`.

use anyhow::{Context, Result, ensure};
use gpufrac_policy::printable;
use process_control::{ChildExt, Control, Output};
use serde::{Deserialize, Serialize};
use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

/// `slurmd -G` may have to start the driver on every GPU.
const TIMEOUT: Duration = Duration::from_secs(30);
const USUAL_PATH: [&str; 4] = ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin"];
/// The second is where a configless node keeps its copy.
const USUAL_CONFS: [&str; 2] = ["/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf"];

/// One node's Slurm.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slurm {
    /// Its `NodeName`, which hooks are told.
    pub(crate) node: Option<String>,
    /// Its `slurm.conf`.
    conf: PathBuf,
    /// Where the commands may be.
    path: Vec<PathBuf>,
    /// The slurmd that this process descends from.
    slurmd_pid: Option<u32>,
}

/// Without its domain, as Slurm has it.
pub fn host_name() -> String {
    let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    name.split('.').next().unwrap_or_default().into()
}

/// The nearest ancestor that is one of Slurm's daemons: its PID and its program.
fn calling_daemon() -> Option<(u32, PathBuf)> {
    gpufrac_settings::ancestors().find_map(|pid| {
        let program = std::fs::read_link(format!("/proc/{pid}/exe")).ok()?;
        let name = program.file_name()?.to_str()?;
        ["slurmd", "slurmstepd"].iter().any(|it| name.starts_with(it)).then_some((pid, program))
    })
}

impl Slurm {
    /// The one that called this hook, or else the one on `PATH`.
    pub fn find() -> Result<Self> {
        let daemon = calling_daemon();
        let sbin = daemon.as_ref().and_then(|(_, program)| program.parent());
        let beside = sbin.into_iter().flat_map(|sbin| [sbin.into(), sbin.with_file_name("bin")]);
        let own = env::var_os("PATH").unwrap_or_default();
        let path = beside.chain(env::split_paths(&own)).chain(USUAL_PATH.map(PathBuf::from));
        let path: Vec<_> = path.filter(|dir| dir.is_absolute()).collect();
        // A command that has no slurm.conf waits a minute for one.
        let own_prefix = path.iter().map(|dir| dir.with_file_name("etc/slurm.conf"));
        let usual = USUAL_CONFS.map(PathBuf::from).into_iter().chain(own_prefix);
        let mut confs = env::var_os("SLURM_CONF").map(PathBuf::from).into_iter().chain(usual);
        let conf = confs.find(|conf| conf.exists());
        Ok(Self {
            node: env::var("SLURMD_NODENAME").ok(),
            conf: conf.context("cannot find slurm.conf; set SLURM_CONF")?,
            path,
            slurmd_pid: daemon.map(|(pid, _)| pid),
        })
    }

    pub fn node(&self) -> String {
        self.node.clone().unwrap_or_else(host_name)
    }

    pub(crate) fn conf(&self) -> &Path {
        &self.conf
    }

    /// A path that may be relative to the folder of `slurm.conf`.
    pub fn conf_file(&self, name: &str) -> PathBuf {
        self.conf.with_file_name(name)
    }

    pub fn program(&self, name: &str) -> Result<PathBuf> {
        let found = which::which_in(name, Some(env::join_paths(&self.path)?), Path::new("/"));
        found.with_context(|| format!("cannot find Slurm's {name}; put it on PATH"))
    }

    /// Fails with the last line of the command's complaint.
    pub(crate) fn output(&self, name: &str, arguments: &[&str]) -> Result<Output> {
        let mut command = Command::new(self.program(name)?);
        // Variables such as SQUEUE_USERS would change the answer.
        command.args(arguments).env_clear().stdin(Stdio::null());
        command.envs(env::var_os("LD_LIBRARY_PATH").map(|path| ("LD_LIBRARY_PATH", path)));
        command.env("SLURM_CONF", &self.conf).stdout(Stdio::piped()).stderr(Stdio::piped());
        let child = command.spawn().with_context(|| format!("cannot run {name}"))?;
        let output = child.controlled_with_output().time_limit(TIMEOUT).terminate_for_timeout();
        let output = output.wait()?.with_context(|| format!("{name} does not answer"))?;
        let said = [&output.stdout[..], &output.stderr].concat();
        ensure!(
            output.status.success(),
            "`{name} {}` failed: {}",
            arguments.join(" "),
            printable(String::from_utf8_lossy(&said).trim().lines().last().unwrap_or_default())
        );
        Ok(output)
    }

    /// What the command prints.
    pub fn ask(&self, name: &str, arguments: &[&str]) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.output(name, arguments)?.stdout).into())
    }
}
