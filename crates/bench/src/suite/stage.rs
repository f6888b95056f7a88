//! One run's processes, on the real GPU or on a simulated machine of their own.

use super::Product;
use super::tenant::{Contender, Settings, Tenant, is_setting};
use crate::interrupt;
use crate::load::Load;
use anyhow::{Context, Result};
use gpufrac_sim::{Machine, Spec, Usage};
use gpufrac_table::Folder;
use std::ffi::OsStr;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use tempfile::TempDir;

/// Stops or kills a process.
pub type Fault = fn(&mut Load) -> std::io::Result<()>;

pub struct Stage<'a> {
    product: &'a Product,
    contender: &'a Contender,
    pub members: Vec<Member>,
    machine: Option<Machine>,
    dir: TempDir,
    began: Instant,
}

/// A tenant that has been started.
pub struct Member {
    pub loads: Vec<Load>,
    /// On a real GPU: the time that the GPU takes for each nanosecond of this tenant's kernels.
    pub cost_per_work: f64,
    /// Stopped or killed, so it can't be asked.
    pub is_faulted: bool,
    idle: bool,
}

impl Member {
    pub fn new(loads: Vec<Load>, idle: bool) -> Self {
        Self { loads, cost_per_work: 1.0, is_faulted: false, idle }
    }
}

/// Each tenant's GPU time so far, averaged over the GPUs.
#[derive(Clone, Debug)]
pub struct Sample {
    pub at_s: f64,
    pub gpu_s: Vec<f64>,
}

/// A tenant's swaps so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct Swaps {
    pub ins: u64,
    /// The driver's time for them, both ways.
    pub ns: u64,
}

impl<'a> Stage<'a> {
    /// With no `spec`, the GPU is the real one.
    pub fn new(
        product: &'a Product,
        contender: &'a Contender,
        spec: Option<&Spec>,
    ) -> Result<Self> {
        // On a disk, writing back the shared mappings would stall whoever touches them.
        let dir = TempDir::with_prefix_in("gpufrac-bench-", "/dev/shm")?;
        let machine = spec.map(|spec| {
            let machine = Machine::create(&dir.path().join("driver"), spec)?;
            machine.install(&product.simulator_dir).map(|()| machine)
        });
        let machine = machine.transpose().context("can't set up the simulated GPU")?;
        Ok(Self { product, contender, members: Vec::new(), machine, dir, began: Instant::now() })
    }

    /// `program` as a process of the next tenant to be added.
    pub fn command(&self, program: impl AsRef<OsStr>, settings: Option<Settings>) -> Command {
        let mut command = Command::new(program);
        for (name, _) in std::env::vars_os() {
            if name.to_str().is_some_and(is_setting) {
                command.env_remove(name);
            }
        }
        if let Some(machine) = &self.machine {
            command.envs(machine.env()).env_remove("CUDA_VISIBLE_DEVICES");
        }
        if let Some(settings) = settings {
            let name = tenant_name(self.members.len());
            command.envs(self.contender.env(&name, settings, self.dir.path()));
        }
        command
    }

    /// `gpufrac` with these arguments, with no shim and on this stage's table.
    pub fn gpufrac(&self, words: &str) -> Command {
        let mut command = self.command(&self.product.program, None);
        command.args(words.split_whitespace()).env("GPUFRAC_DIR", self.dir().join("table"));
        command.stdin(Stdio::null());
        command
    }

    /// A scratch folder that goes with the stage.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// Starts the tenants' processes, and waits until all are set up.
    pub fn add(&mut self, tenants: &[Tenant]) -> Result<()> {
        for tenant in tenants {
            let spawn = |shape| {
                let mut load =
                    Load::spawn(&mut self.command(&self.product.program, tenant.settings), shape)?;
                // HAMi finds its PID by seeing who is new on the card, so its processes come singly.
                if matches!(self.contender, Contender::Peer(_)) {
                    interrupt::check()?;
                    load.ready()?;
                }
                Ok(load)
            };
            let loads = tenant.processes.iter().map(spawn).collect::<Result<_>>()?;
            self.members.push(Member::new(loads, tenant.idle));
        }
        self.loads().try_for_each(|load| interrupt::check().and_then(|()| load.ready().map(drop)))
    }

    pub fn go(&mut self) -> Result<()> {
        let active = self.members.iter_mut().filter(|member| !member.idle);
        active.flat_map(|member| &mut member.loads).try_for_each(Load::go)
    }

    pub fn loads(&mut self) -> impl Iterator<Item = &mut Load> {
        self.members.iter_mut().flat_map(|member| &mut member.loads)
    }

    /// What each process has written.
    pub fn stderr(&mut self) -> Vec<String> {
        self.loads().map(|load| load.stderr()).collect()
    }

    /// The first process of a tenant.
    pub fn load(&mut self, tenant: usize) -> &mut Load {
        &mut self.members[tenant].loads[0]
    }

    /// The simulator's record of every process and GPU of each tenant, and when it was taken.
    pub fn usages(&self) -> Option<(u64, Vec<Vec<Usage>>)> {
        let record = self.machine.as_ref()?.record();
        let of_load = |load: &Load| {
            (0..record.gpus.len()).map(|gpu| record.process(load.pid(), gpu)).collect::<Vec<_>>()
        };
        let usages =
            self.members.iter().map(|member| member.loads.iter().flat_map(of_load).collect());
        Some((record.now_ns, usages.collect()))
    }

    pub fn sample(&mut self) -> Result<Sample> {
        if let Some((machine, (now_ns, usages))) = self.machine.as_ref().zip(self.usages()) {
            let gpus = machine.spec().gpus as f64;
            let busy_ns =
                |usages: &Vec<Usage>| usages.iter().map(|usage| usage.busy_ns).sum::<u64>();
            let gpu_s = usages.iter().map(|usages| busy_ns(usages) as f64 / 1e9 / gpus).collect();
            return Ok(Sample { at_s: now_ns as f64 / 1e9, gpu_s });
        }
        let at_s = self.began.elapsed().as_secs_f64();
        let gpu_s = self.members.iter_mut().map(|member| {
            let answering = member.loads.iter_mut().filter(|_| !member.is_faulted);
            let work_ns: Result<u64> = answering.map(|load| Ok(load.progress()?.work_ns)).sum();
            Ok(work_ns? as f64 / 1e9 * member.cost_per_work)
        });
        Ok(Sample { at_s, gpu_s: gpu_s.collect::<Result<_>>()? })
    }

    /// From the simulator's record. A real driver keeps none, so there it is what each shim has timed.
    pub fn swaps(&self) -> Result<Vec<Swaps>> {
        let mut swaps = vec![Swaps::default(); self.members.len()];
        if let Some(record) = self.machine.as_ref().map(Machine::record) {
            for (swaps, member) in swaps.iter_mut().zip(&self.members) {
                for it in member.loads.iter().map(|load| record.checkpoint(load.pid())) {
                    swaps.ins += it.restores;
                    swaps.ns += it.checkpoint_ns + it.restore_ns;
                }
            }
            return Ok(swaps);
        }
        let folder = Folder::locate(Some(&self.dir().join("table")));
        let gpu = *folder.gpus()?.first().context("no tenant has joined the table")?;
        let snapshot = folder.snapshot(gpu, None, &Default::default(), None)?;
        for (tenant, swaps) in swaps.iter_mut().enumerate() {
            let name = tenant_name(tenant);
            let entry = snapshot.tenants.iter().find(|it| it.tenant.name.to_string() == name);
            let key = entry.with_context(|| format!("{name} has left the table"))?.tenant.key;
            let totals = snapshot.accounts.get(&key).copied().unwrap_or_default();
            *swaps = Swaps { ins: totals.swap_ins, ns: totals.swap_ns };
        }
        Ok(swaps)
    }

    /// Samples for a while. There are always at least two.
    pub fn trace(&mut self, window: Duration, period: Duration) -> Result<Vec<Sample>> {
        let (began, mut trace) = (Instant::now(), vec![self.sample()?]);
        loop {
            interrupt::sleep(period)?;
            trace.push(self.sample()?);
            if began.elapsed() >= window {
                return Ok(trace);
            }
        }
    }

    /// Stops or kills a tenant, though never inside the simulator, which would hold up the rest.
    pub fn inject(&mut self, tenant: usize, fault: Fault) -> Result<()> {
        let member = &mut self.members[tenant];
        member.is_faulted = true;
        Ok(frozen(self.machine.as_ref(), || member.loads.iter_mut().try_for_each(fault))?)
    }
}

impl Drop for Stage<'_> {
    fn drop(&mut self) {
        // All at once: a real context takes a while to go.
        let loads = self.members.iter_mut().flat_map(|member| &mut member.loads);
        frozen(self.machine.as_ref(), || loads.for_each(|load| drop(load.kill())));
    }
}

fn tenant_name(tenant: usize) -> String {
    format!("tenant-{tenant}")
}

fn frozen<T>(machine: Option<&Machine>, action: impl FnOnce() -> T) -> T {
    match machine {
        Some(machine) => machine.frozen(action),
        None => action(),
    }
}
