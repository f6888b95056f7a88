//! Swapping a child out and in again. Swapping is optional, so only a child that is harmed fails.

use super::{Finding, Lab, Target, trial};
use crate::swap::{self, Errand, Outcome};
use anyhow::{Context, Result};
use gpufrac_bench::load::{Load, PATTERN_BYTES, Probe, Shape};
use gpufrac_policy::Bytes;
use gpufrac_table::{Folder, SwapRequest};
use std::time::{Duration, Instant};

const BLOCKS: usize = 32;
/// Room for the child and for the shim's own trial, and as much again. A restore without room is fatal.
const MIN_FREE: Bytes = Bytes::mib(4096);
const TIMEOUT: Duration = Duration::from_secs(30);
const UNSWAPPED: &str = "leave swap off on this machine, and report this with the driver's version";

pub fn check(lab: &Lab, target: &Target) -> Result<Finding> {
    let not_tried = |why: String| Ok(Finding::note(format!("swapping was not tried: {why}")));
    let free = || lab.nvml.and_then(|nvml| nvml.free_memory(target.uuid));
    match free() {
        None => return not_tried("NVML doesn't give the card's free memory".into()),
        Some(free) if free < MIN_FREE => {
            return not_tried(format!("the test needs {MIN_FREE} free, and the card has {free}"));
        }
        Some(_) => {}
    }
    let mut command = lab.child_on(target)?;
    command.env("GPUFRAC_MEMORY", trial::QUOTA.0.to_string()).env("GPUFRAC_SWAP", "on");
    let mut load = Load::spawn(command.env("GPUFRAC_LOG", "warn"), &Shape::default())?;
    let finding = round_trip(lab, &mut load, free)?;
    load.finish();
    Ok(finding)
}

fn round_trip(lab: &Lab, load: &mut Load, free: impl Fn() -> Option<Bytes>) -> Result<Finding> {
    let data = Bytes(load.fill(PATTERN_BYTES, BLOCKS)?.held_bytes as u64);
    load.write_pattern()?;
    // The machine's settings may keep the child out of the private table.
    let folders = [Folder::locate(Some(lab.table.path())), lab.host.folder.clone()];
    let found = folders.iter().find_map(|it| Some((it, swap::find_process(it, load.pid())?)));
    let (folder, (gpu, tenant, process)) = found.context("the child is not in the table")?;
    if !tenant.limits.is_swappable() {
        return Ok(Finding::note("this machine's settings or grants keep your programs fixed"));
    }

    let (before, began, mut errand) = (free(), Instant::now(), [Errand::new(gpu, &process)]);
    swap::carry_out(folder, SwapRequest::Out, &mut errand, |_, pause| {
        std::thread::sleep(pause);
        Ok(began.elapsed() < TIMEOUT)
    })?;
    let out_seconds = began.elapsed().as_secs_f64();
    match errand[0].outcome() {
        Outcome::Swapped => {}
        Outcome::Obstacle(obstacle) => {
            // The shim's line may go on to say what the driver did.
            let (said, clause) = (load.stderr(), obstacle.to_string());
            let detail = said.lines().find_map(|line| Some(line.split_once(&clause)?.1));
            let found = format!("a swappable child stays resident because {clause}");
            return Ok(Finding::note(found + detail.unwrap_or_default()));
        }
        _ => {
            let found = format!(
                "a swappable child hung or ended instead of swapping out. {}",
                load.stderr()
            );
            return Ok(Finding::failed(found.trim_end(), UNSWAPPED));
        }
    }
    let freed =
        free().zip(before).map(|(now, before)| now.saturating_sub(before)).unwrap_or_default();

    // The shim restores it only once the card has room, and until then this call waits.
    let began = Instant::now();
    let called = load.probe(Probe::AllocationCpuNs { batch: 1, bytes: PATTERN_BYTES });
    let in_seconds = began.elapsed().as_secs_f64();
    let harm = match called.and_then(|_| load.has_pattern()) {
        Ok(true) => None,
        Ok(false) => Some("a child came back from a swap with its data changed".into()),
        Err(error) => Some(format!("a child did not come back from a swap: {error:#}")),
    };
    let found = format!(
        "a child was swapped out in {out_seconds:.1} s, which freed {freed} on the card; its next \
         call took {in_seconds:.1} s, and its {data} of data was intact"
    );
    Ok(match harm {
        Some(harm) => Finding::failed(harm, UNSWAPPED),
        None if freed < data => {
            Finding::warning(found, "that is too little: try again while nothing else uses the GPU")
        }
        None => Finding::ok(found),
    })
}
