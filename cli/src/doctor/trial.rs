//! Really meeting a quota and a limit, in an ordinary CUDA program.

use super::{Finding, Lab, Target};
use crate::text::percent;
use anyhow::{Result, ensure};
use gpufrac_bench::load::{Load, Shape};
use gpufrac_policy::Bytes;
use std::thread::sleep;
use std::time::{Duration, Instant};

/// Leaves room beside the largest context.
pub const QUOTA: Bytes = Bytes::mib(1024);
const BLOCK_BYTES: usize = 32 << 20;
/// Half as much again as the quota.
const MAX_BLOCKS: usize = 48;
const KERNEL_NS: u64 = 1_000_000;
/// Long enough to spend a limit's burst.
const WARM_UP: Duration = Duration::from_millis(200);
const WINDOW: Duration = Duration::from_millis(1000);
/// The limit is a part of what the child gets without one, so that it bites on a busy GPU too.
const LIMITED_PART: f64 = 0.3;
/// Halfway between a limit that holds and one that does nothing.
const MAX_KEPT: f64 = 0.65;
const MIN_FREE_SHARE: f64 = 0.1;

const NOT_ENFORCED: &str = "reinstall gpufrac, and take other CUDA interposers out of LD_PRELOAD \
    and /etc/ld.so.preload; a tenant in `observe` mode is never held";

pub fn broke(error: anyhow::Error) -> Finding {
    Finding::failed(
        format!("{error:#}"),
        "the test needs 1 GiB free on the GPU, in the default compute mode: see `nvidia-smi`, or \
         choose another with CUDA_VISIBLE_DEVICES",
    )
}

fn start(lab: &Lab, target: &Target, setting: &str, value: &str) -> Result<Load> {
    let mut command = lab.child_on(target)?;
    command.env(setting, value).env("GPUFRAC_LOG", "warn");
    Load::spawn(&mut command, &Shape::saturating(KERNEL_NS))
}

pub fn quota(lab: &Lab, target: &Target) -> Result<Finding> {
    let mut load = start(lab, target, "GPUFRAC_MEMORY", &QUOTA.0.to_string())?;
    let seen = Bytes(load.ready()?.memory.total_bytes as u64);
    let filled = load.fill(BLOCK_BYTES, MAX_BLOCKS)?;
    let held = Bytes(filled.held_bytes as u64);
    if seen > QUOTA || held > QUOTA {
        let found = format!("a child with a quota of {QUOTA} saw a GPU of {seen}, and got {held}");
        return Ok(Finding::failed(found, NOT_ENFORCED));
    }
    // The shim's line says whether it was the quota or a full card.
    ensure!(load.stderr().contains("of its quota of"), "the GPU ran out of memory after {held}");
    Ok(Finding::ok(format!(
        "a child saw a GPU of {seen}, and was refused more than {held} beside its context"
    )))
}

pub fn limit(lab: &Lab, target: &Target) -> Result<Finding> {
    let (free, _) = share(lab, target, 1.0, WINDOW / 2)?;
    if free < MIN_FREE_SHARE {
        return Ok(Finding::skipped(
            format!("with no limit a child got only {}, too little to test one", percent(free)),
            Some("try again when the GPU and the CPUs are less busy"),
        ));
    }
    let limit = (free * LIMITED_PART * 100.0).round() / 100.0;
    let (limited, said) = share(lab, target, limit, WINDOW)?;
    let found = format!(
        "a child got {} of the GPU's time under a limit of {}, and {} with none",
        percent(limited),
        percent(limit),
        percent(free)
    );
    Ok(if said.contains("MPS is on") {
        Finding::failed(found, "stop MPS, under which launches are left alone")
    } else if limited > MAX_KEPT * free {
        Finding::failed(found, NOT_ENFORCED)
    } else if limited == 0.0 {
        Finding::failed(found, "it should only be slowed: report this with the driver's version")
    } else {
        Finding::ok(found)
    })
}

/// The part of the GPU's time that a greedy child gets, by its kernels' own count, and its stderr.
fn share(lab: &Lab, target: &Target, limit: f64, window: Duration) -> Result<(f64, String)> {
    let mut load = start(lab, target, "GPUFRAC_COMPUTE_LIMIT", &limit.to_string())?;
    load.go()?;
    sleep(WARM_UP);
    let (before_ns, since) = (load.progress()?.work_ns, Instant::now());
    sleep(window);
    let work_ns = load.progress()?.work_ns.saturating_sub(before_ns);
    Ok(((work_ns as f64 / since.elapsed().as_nanos() as f64).min(1.0), load.stderr()))
}
