//! Before a job's first task on this node, as root: learns what the job has, and puts that in force.

use super::{folder, job_id, number, variable};
use crate::run::numbering::VISIBLE_DEVICES;
use anyhow::{Context, Result, anyhow};
use gpufrac_policy::{GpuUuid, TenantKey, TenantName};
use gpufrac_slurm::{Allocation, Node, Part, Shards, Slurm, State, forget_ended, parts_in};
use gpufrac_table::{Folder, now_ms};
use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant};

/// For a controller that is busy or restarting.
const PATIENCE: Duration = Duration::from_secs(20);
const RETRY_PERIOD: Duration = Duration::from_secs(1);

pub fn run(is_ceiling: bool) -> Result<()> {
    let (folder, job, slurm) = (folder()?, job_id()?, Slurm::find()?);
    if !folder.path().exists() {
        folder.create()?;
        fs::set_permissions(folder.path(), Permissions::from_mode(0o1777))?;
    }
    let earlier = State::read(&folder)?;
    let known = earlier.node.clone().filter(|node| node.is_current(&slurm));
    let numbers = variable("SLURM_JOB_GPUS");
    if numbers.is_none() && known.is_some() && earlier.allocation(job).is_none() {
        return Ok(());
    }
    let node = known.map_or_else(|| Node::read(slurm), Ok);
    let outcome = match (&node, &numbers) {
        (Ok(node), Some(numbers)) => allocate(&folder, node, job, numbers, is_ceiling).map(Some),
        (Ok(_), None) => Ok(None),
        (Err(error), _) => Err(anyhow!("{error:#}")),
    };
    State::change(&folder, |state| {
        state.node = node.ok().or(state.node.take());
        state.allocations.retain(|it| it.job != job);
        state.allocations.extend(outcome.iter().flatten().cloned());
        if numbers.is_some() {
            state.fault = outcome.as_ref().err().map(|error| format!("{error:#}"));
        }
    })?;
    outcome.and_then(|_| forget_ended(&folder))
}

/// `numbers` are Slurm's for the job's GPUs, with commas between them.
fn allocate(
    folder: &Folder,
    node: &Node,
    job: u32,
    numbers: &str,
    is_ceiling: bool,
) -> Result<Allocation> {
    let named: Result<Vec<_>, _> = numbers.split(',').map(str::parse).collect();
    let named = named.with_context(|| format!("SLURM_JOB_GPUS is {numbers:?}"))?;
    let is_under_mps = variable("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE").is_some();
    let allocation = Allocation {
        job,
        leader: number("SLURM_HET_JOB_ID").ok(),
        uid: number("SLURM_JOB_UID")?,
        account: variable("SLURM_JOB_ACCOUNT").map(|name| TenantName::lossy(&name).to_string()),
        parts: if is_under_mps { Vec::new() } else { parts(node, job, &named)? },
        since_ms: now_ms(),
        is_ceiling,
    };
    // A requeued job would start with the totals of its last run. Its tasks report a damaged table.
    for grant in allocation.grants() {
        let _ = folder.reset_account(grant.gpu, TenantKey::granted(&grant.name));
    }
    Ok(allocation)
}

/// `named` may be only some of the job's GPUs: Slurm 22.05 names those of one type.
fn parts(node: &Node, job: u32, named: &[usize]) -> Result<Vec<Part>> {
    let is_shared = |number: &usize| node.device(*number).map_or(true, |device| device.shards > 0);
    let held = match node.has_shards().then(|| ask_controller(node, job, named)) {
        Some(held) if held.is_ok() || named.iter().any(is_shared) => held?,
        _ => named.iter().map(|number| (*number, None)).collect(),
    };
    // Where Slurm knows UUIDs, they are what it will give the job.
    let visible = variable(VISIBLE_DEVICES).unwrap_or_default();
    let uuids =
        named.iter().zip(visible.split(',')).filter(|(_, id)| id.parse::<GpuUuid>().is_ok());
    let uuids: BTreeMap<_, _> = uuids.collect();
    let mut parts = Vec::new();
    for (number, shards) in held {
        let device = node.device(number)?;
        let gpu = uuids.get(&number).map_or_else(|| device.gpu.clone(), |id| Ok(id.to_string()));
        let of = shards.map_or(device.shards, |(_, of)| of);
        match (gpu, shards.map(|(count, _)| count)) {
            (Ok(gpu), shards) => parts.push(Part { gpu, shards, of }),
            (Err(why), Some(_)) => return Err(anyhow!(why)),
            // Such as another maker's GPU. A job that has it whole needs nothing of us.
            (Err(_), None) => return Ok(Vec::new()),
        }
    }
    Ok(parts)
}

/// Only the controller knows a job's shards. A step is told only its own.
fn ask_controller(node: &Node, job: u32, named: &[usize]) -> Result<BTreeMap<usize, Shards>> {
    // The id of a heterogeneous job's first component stands for them all.
    let is_leader = number("SLURM_HET_JOB_ID").is_ok_and(|leader: u32| leader == job);
    let id = format!("{job}{}", if is_leader { "+0" } else { "" });
    let began = Instant::now();
    let text = loop {
        match node.slurm.ask("scontrol", &["--all", "--details", "show", "job", &id]) {
            Err(_) if began.elapsed() < PATIENCE => std::thread::sleep(RETRY_PERIOD),
            answer => break answer?,
        }
    };
    let name = node.slurm.node();
    let totals: Vec<_> = node.devices.iter().map(|device| device.shards).collect();
    parts_in(&text, &name, named, &totals).with_context(|| {
        format!("`scontrol --details show job {id}` lists no GPU or shard on {name}")
    })
}
