//! A large simulated machine, full of tenants that a daemon has admitted.

use super::interrupt;
use super::lab::Lab;
use super::stage::{Member, Stage};
use super::tenant::{Contender, Tenant};
use crate::load::{Load, Shape};
use anyhow::{Context, Result, bail, ensure};
use gpufrac_sim::Spec;
use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

pub const GPUS: usize = 8;
/// The simulator holds 1,024 processes.
pub const MOST_TENANTS: usize = 256;
pub const PROCESSES_EACH: usize = 4;
/// Room for four contexts. 32 of them leave some of each card for one more job.
const LIMITS: &str = "--memory 2304MiB --compute 1/40";
const BUSY_KERNEL_NS: u64 = 20_000_000;

pub struct Crowd<'a> {
    // Before the stage, so that it ends before its folder goes.
    daemon: Daemon,
    stage: Stage<'a>,
    program: &'a Path,
    pub metrics_url: String,
    pub tenants: usize,
}

struct Daemon(Child);

impl Drop for Daemon {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}

fn gpufrac(stage: &Stage, program: &Path, words: &str) -> Command {
    let mut command = stage.command(program, &Tenant::hog(1.0).unmanaged());
    command.args(words.split_whitespace()).env("GPUFRAC_DIR", stage.dir().join("table"));
    command.stdin(Stdio::null());
    command
}

impl<'a> Crowd<'a> {
    /// Every process has a context, and one tenant keeps each GPU busy.
    pub fn gather(lab: &Lab<'a>, tenants: usize) -> Result<Self> {
        allow_many_files()?;
        let spec = Spec { gpus: GPUS, timing: lab.timing, ..Spec::default() };
        let mut stage = Stage::new(lab.product, &Contender::NoShim, Some(&spec))?;
        stage.cast.resize_with(tenants, || Member::new(Vec::new(), true));
        let program = lab.product.program.as_path();
        let (daemon, metrics_url) = start_daemon(&stage, program)?;
        let mut crowd = Self { daemon, stage, program, metrics_url, tenants };
        for process in 0..PROCESSES_EACH {
            // One for each GPU at a time. The first process of a tenant gets it its grant.
            for batch in Vec::from_iter(0..tenants).chunks(GPUS) {
                interrupt::check()?;
                for &tenant in batch {
                    let asks = format!("{LIMITS} --gpu {}", tenant % GPUS);
                    let asks = if process == 0 { &asks } else { "" };
                    let mut command = crowd.gpufrac(&format!("run --tenant t{tenant} {asks} --"));
                    let shape = Shape::saturating(BUSY_KERNEL_NS);
                    crowd.stage.cast[tenant].loads.push(Load::spawn(command.arg(program), &shape)?);
                }
                crowd.stage.loads().try_for_each(|load| load.ready().map(drop))?;
            }
        }
        (0..GPUS).try_for_each(|tenant| crowd.stage.load(tenant).go())?;
        Ok(crowd)
    }

    /// The command with these arguments, on this machine.
    pub fn gpufrac(&self, words: &str) -> Command {
        gpufrac(&self.stage, self.program, words)
    }

    pub fn daemon_pid(&self) -> u32 {
        self.daemon.0.id()
    }
}

/// Returns it once it serves, with the address of its metrics.
fn start_daemon(stage: &Stage, program: &Path) -> Result<(Daemon, String)> {
    let (config, log) = (stage.dir().join("daemon.toml"), stage.dir().join("daemon.log"));
    fs::write(&config, "metrics.listen = '127.0.0.1:0'\n")?;
    let mut command = gpufrac(stage, program, "daemon --config");
    let mut daemon = Daemon(command.arg(config).stderr(File::create(&log)?).spawn()?);
    loop {
        interrupt::sleep(Duration::from_millis(20))?;
        let (ended, said) = (daemon.0.try_wait()?, fs::read_to_string(&log)?);
        if let Some(status) = ended {
            bail!("the daemon ended ({status}): {}", said.trim());
        } else if said.contains("serving") {
            let url = said.split_whitespace().find(|word| word.starts_with("http://"));
            return Ok((daemon, url.context("the daemon serves no metrics")?.into()));
        }
    }
}

/// Each load takes three descriptors, and the usual soft limit is 1,024.
fn allow_many_files() -> Result<()> {
    const NEEDED: libc::rlim_t = (4 * MOST_TENANTS * PROCESSES_EACH) as _;
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: each call takes one `rlimit`.
    let status = unsafe {
        libc::getrlimit(libc::RLIMIT_NOFILE, &raw mut limit);
        limit.rlim_cur = limit.rlim_cur.max(NEEDED);
        libc::setrlimit(libc::RLIMIT_NOFILE, &raw const limit)
    };
    ensure!(
        status == 0,
        "this needs {NEEDED} open files ({}); raise `ulimit -Hn`",
        io::Error::last_os_error()
    );
    Ok(())
}
