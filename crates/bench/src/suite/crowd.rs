//! A large simulated machine, full of tenants that a daemon has admitted.

use super::lab::Lab;
use super::stage::{Member, Stage};
use super::tenant::Contender;
use crate::interrupt;
use crate::load::{Idler, Idlers, KillOnDrop, Load, Shape};
use anyhow::{Context, Result, bail, ensure};
use gpufrac_sim::Spec;
use procfs::{Current, Meminfo};
use std::fs::{self, File};
use std::process::Command;
use std::time::Duration;

pub const GPUS: usize = 8;
pub const MAX_TENANTS: usize = 256;
pub const PROCESSES_EACH: usize = 4;
/// Room for four contexts. 32 of them leave some of each card for one more job.
const LIMITS: &str = "--memory 2304MiB --compute 1/40";
/// What the host loses to one process, its page tables and its place in the simulator, and a margin.
const KIB_EACH: usize = 1536;

#[derive(Clone, Copy)]
pub struct Size {
    pub gpus: usize,
    pub tenants: usize,
    /// Of the tenant that keeps each GPU busy.
    pub kernel_ns: u64,
}

pub struct Crowd<'a> {
    // Before the stage, so that they end before their folder goes.
    daemon: KillOnDrop,
    idlers: Idlers,
    pub stage: Stage<'a>,
    pub metrics_url: String,
    pub tenants: usize,
}

impl<'a> Crowd<'a> {
    /// Every process has a context, and one tenant keeps each GPU busy.
    pub fn gather(lab: &Lab<'a>, Size { gpus, tenants, kernel_ns }: Size) -> Result<Self> {
        check_room(tenants * PROCESSES_EACH)?;
        let spec = Spec { gpus, timing: lab.timing, ..Spec::default() };
        let stage = Stage::new(lab.product, &Contender::NoShim, Some(&spec))?;
        let (daemon, metrics_url) = start_daemon(&stage)?;
        let mut crowd = Self { daemon, idlers: Idlers::new()?, stage, metrics_url, tenants };
        for process in 0..PROCESSES_EACH {
            // A few at a time. The first process of a tenant gets it its grant.
            for batch in Vec::from_iter(0..tenants).chunks(GPUS) {
                interrupt::check()?;
                for &tenant in batch {
                    let asks = format!("{LIMITS} --gpu {}", tenant % gpus);
                    let asks = if process == 0 { &asks } else { "" };
                    let mut command =
                        crowd.stage.gpufrac(&format!("run --tenant t{tenant} {asks} --"));
                    command.arg(&lab.product.program);
                    if process == 0 && tenant < gpus {
                        let load = Load::spawn(&mut command, &Shape::saturating(kernel_ns))?;
                        crowd.stage.members.push(Member::new(vec![load], false));
                    } else {
                        crowd.idlers.spawn(&mut command, Idler::HoldsAContext)?;
                    }
                }
                crowd.stage.loads().try_for_each(|load| load.ready().map(drop))?;
                crowd.idlers.wait_until_ready()?;
            }
        }
        crowd.stage.go()?;
        Ok(crowd)
    }

    /// The process that keeps GPU 0 busy, as tenant `t0`.
    pub fn busy_load(&mut self) -> &mut Load {
        self.stage.load(0)
    }

    /// The GPU time that it has had.
    pub fn busy_ns(&self) -> u64 {
        self.stage.usages().map_or(0, |(_, usages)| usages[0][0].busy_ns)
    }

    /// The process that came last, and so met all the others.
    pub fn newest_pid(&self) -> u32 {
        self.idlers.last_pid().unwrap_or_default()
    }

    pub fn daemon_pid(&self) -> u32 {
        self.daemon.0.id()
    }
}

/// Returns it once it serves, with the address of its metrics.
fn start_daemon(stage: &Stage) -> Result<(KillOnDrop, String)> {
    let (config, log) = (stage.dir().join("daemon.toml"), stage.dir().join("daemon.log"));
    fs::write(&config, "metrics.listen = '127.0.0.1:0'\n")?;
    let mut command = stage.gpufrac("daemon --config");
    let mut daemon = KillOnDrop(command.arg(config).stderr(File::create(&log)?).spawn()?);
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

pub fn output(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8(output.stdout)?)
}

/// Running out of memory would harm whatever else the machine is doing.
fn check_room(processes: usize) -> Result<()> {
    let available =
        Meminfo::current()?.mem_available.context("the kernel reports no free memory")?;
    let (needed, free) = (processes * KIB_EACH, usize::try_from(available >> 10)?);
    let [needed_mib, free_mib] = [needed >> 10, free >> 10];
    ensure!(
        needed <= free,
        "{processes} processes need {needed_mib} MiB of memory, and {free_mib} MiB are free; \
         --tenants starts fewer"
    );
    Ok(())
}
