//! Ending the allocations whose epilog never ran.
//!
//! A job that has a slurmstepd here is running. One that has none may be between two steps, so only
//! the controller can tell. It serves the whole cluster, and is asked seldom.

use crate::{Allocation, State, steps};
use anyhow::{Context, Result};
use gpufrac_policy::Share;
use gpufrac_table::{Folder, now_ms};
use std::collections::{HashMap, HashSet};

/// Time enough for a job's first step to start, or for its epilog to run.
const GRACE_MS: u64 = 10_000;
/// How often the daemon asks about a job that goes on without a step.
const RECHECK_MS: u64 = 60_000;

fn without_steps(state: &State) -> Vec<&Allocation> {
    let running = if state.allocations.is_empty() { HashSet::new() } else { steps::running_jobs() };
    state.allocations.iter().filter(|it| !running.contains(&it.job)).collect()
}

/// Drops those of `doubted` that the controller doesn't have on this node.
fn drop_unlisted(folder: &Folder, state: &State, doubted: &[&Allocation]) -> Result<()> {
    if doubted.is_empty() {
        return Ok(());
    }
    let slurm = &state.node.as_ref().context("no prolog has found Slurm's commands")?.slurm;
    let words = ["--all", "--noheader", "--format=%A", "--nodelist", &slurm.node()];
    let listed: HashSet<u32> = slurm.ask("squeue", &words)?.lines().flat_map(str::parse).collect();
    let ended: Vec<_> = doubted.iter().filter(|it| !listed.contains(&it.job)).copied().collect();
    // Compared whole, since a requeued job may have started again meanwhile.
    if !ended.is_empty() {
        State::change(folder, |state| state.allocations.retain(|it| !ended.contains(&it)))?;
    }
    Ok(())
}

/// Whether `job` is on a GPU of which more is allocated than there is. Slurm never does that.
fn is_crowded(job: &Allocation, state: &State) -> bool {
    job.parts.iter().any(|part| {
        let all = state.allocations.iter().flat_map(|it| &it.parts).filter(|it| it.gpu == part.gpu);
        let billionths = |part: Option<Share>| u64::from(part.unwrap_or(Share::WHOLE).billionths());
        all.map(|it| billionths(it.fraction())).sum::<u64>() > billionths(None)
    })
}

/// For a prolog, so that it needs no daemon. It asks only if a job is in another's way.
pub fn forget_ended(folder: &Folder) -> Result<()> {
    let state = State::read(folder)?;
    if state.allocations.iter().any(|job| is_crowded(job, &state)) {
        drop_unlisted(folder, &state, &Vec::from_iter(&state.allocations))?;
    }
    Ok(())
}

/// For the daemon.
#[derive(Default)]
pub struct Sweeper {
    /// When to ask about each run of a job that has no step.
    due_ms: HashMap<(u32, u64), u64>,
}

impl Sweeper {
    pub fn sweep(&mut self, folder: &Folder) -> Result<()> {
        let (state, now) = (State::read(folder)?, now_ms());
        let (mut doubted, earlier) = (Vec::new(), std::mem::take(&mut self.due_ms));
        for job in without_steps(&state) {
            let run = (job.job, job.since_ms);
            let due = earlier.get(&run).copied().unwrap_or(now + GRACE_MS);
            doubted.extend((due <= now).then_some(job));
            self.due_ms.insert(run, if due <= now { now + RECHECK_MS } else { due });
        }
        drop_unlisted(folder, &state, &doubted)
    }
}
