//! Before each task, as the job's user: puts the task in its job, or refuses to let it start.
//!
//! Slurm reads what this prints, and sets the variables for the task.

use super::{folder, job_id, number, variable};
use crate::run::NOT_STARTED;
use crate::run::numbering::VISIBLE_DEVICES;
use crate::text::{print, say};
use crate::{libraries, preload};
use anyhow::{Context, Result, anyhow};
use gpufrac_settings::{JobKind, tag_slurm_task};
use gpufrac_slurm::{Node, State};
use std::process::ExitCode;

/// The last line. Without it, the hook takes this program to be broken: an empty file exits with 0.
const READY: &str = "ready";
const NO_RECORD: &str =
    "the Prolog has not set this job's limits; `gpufrac doctor` on this node may say why";

pub fn run() -> Result<ExitCode> {
    let (job, state) = (job_id()?, State::read(&folder()?)?);
    match prepare(state.own_job(job), &state) {
        Ok(lines) => print(&[lines, vec![READY.into()]].concat()).map(|()| ExitCode::SUCCESS),
        Err(error) => {
            say(format_args!("{error:#}"));
            Ok(NOT_STARTED.into())
        }
    }
}

fn prepare(job: u32, state: &State) -> Result<Vec<String>> {
    let tag = |kind| {
        tag_slurm_task(number("SLURM_TASK_PID")?, job, kind)
            .context("cannot tag the task; start slurmd with no hard limit on file locks")
    };
    let step_has = |name| variable(name).is_some_and(|count| count != "0");
    let has_shards = step_has("SLURM_SHARDS_ON_NODE");
    let is_shared_node = state.node.as_ref().is_some_and(Node::has_shards);
    let missing = || anyhow!(state.fault.clone().unwrap_or(NO_RECORD.into()));
    let gpus = state.node.as_ref().map(|node| &node.gpus[..]).unwrap_or_default();
    let mut lines = Vec::new();
    match state.allocation(job) {
        Some(job) if job.has_shards() => {
            tag(JobKind::Limited)?;
            lines.extend(preload_shim()?);
            // Slurm names a shard's device by its own number, which CUDA can't read beside MIG.
            if has_shards && gpus.iter().any(|gpu| gpu.profile.is_some()) {
                let ids = Vec::from_iter(job.parts.iter().map(|part| part.gpu.as_str()));
                lines.push(format!("export {VISIBLE_DEVICES}={}", ids.join(",")));
            }
        }
        // It is only measured, so nothing that fails here is worth stopping it for.
        Some(job) if !job.parts.is_empty() => {
            lines.extend(tag(JobKind::Whole).and_then(|()| preload_shim()).unwrap_or_default());
        }
        Some(_) => {}
        // Only now: a job with whole GPUs inherits this count if a job with shards submitted it.
        None if has_shards => return Err(missing()),
        None if !is_shared_node => {}
        None if step_has("SLURM_GPUS_ON_NODE") && state.fault.is_some() => return Err(missing()),
        None if step_has("SLURM_GPUS_ON_NODE") => {}
        // Otherwise asking for no shard would get more than asking for one.
        None => _ = tag(JobKind::Limited),
    }
    // Slurm numbers GPUs by their bus, and CUDA by default puts the fastest first.
    if is_shared_node && gpus.windows(2).any(|pair| pair[0].name != pair[1].name) {
        lines.push("export CUDA_DEVICE_ORDER=PCI_BUS_ID".into());
    }
    Ok(lines)
}

/// The line that preloads the shim, unless the whole machine does.
fn preload_shim() -> Result<Option<String>> {
    if preload::state().is_ok_and(|state| state.enabled && state.problem.is_none()) {
        return Ok(None);
    }
    let list = libraries::preload_for_job()?;
    Ok(Some(format!("export LD_PRELOAD={}", list.to_string_lossy().replace('\n', " "))))
}
