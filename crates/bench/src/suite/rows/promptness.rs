//! How soon things happen: many processes starting at once, and a change to a running tenant.

use super::{MS, Row, times};
use crate::interrupt;
use crate::load::{Idler, Idlers};
use crate::stats::median;
use crate::suite::crowd::{Crowd, Size, output};
use crate::suite::finding::{Figure, Finding};
use crate::suite::lab::{Lab, Trial};
use crate::suite::stage::Stage;
use crate::suite::tenant::{Contender, Tenant};
use anyhow::{Result, ensure};
use gpufrac_sim::Spec;
use std::time::{Duration, Instant};

const STARTERS: u32 = 256;
const SET_MAX_MS: f64 = 100.0;
const TIMEOUT: Duration = Duration::from_secs(10);

pub fn rows() -> Vec<Row> {
    let set = |name, about, change: fn(&mut Crowd, u32) -> Result<f64>| {
        let measure = move |trial: &Trial| {
            let size = Size { gpus: 1, tenants: 1, kernel_ns: MS };
            let mut crowd = Crowd::gather(trial.lab, size)?;
            let all_ms = (0..rounds(trial, 14.0)).map(|round| change(&mut crowd, round));
            Ok(Finding::new(times(&all_ms.collect::<Result<Vec<_>>>()?, SET_MAX_MS)))
        };
        Row::new(name, about, measure).ours_only().simulated()
    };
    let start = |name, what, idler| {
        let about = format!("{STARTERS} processes {what} together");
        Row::new(name, about, move |trial| start(trial, idler)).simulated()
    };
    vec![
        start("together-init", "call cuInit", Idler::InitialisesOnCue),
        start("together-context", "call cuInit and make a context", Idler::MakesAContextOnCue),
        set("set-memory", "from starting `set` until the tenant sees its new quota", resize),
        set("set-limit", "from starting `set` until a throttled tenant runs freely", lift_limit),
    ]
}

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "a small count")]
fn rounds(trial: &Trial, per_second: f64) -> u32 {
    (trial.window.as_secs_f64() * per_second).ceil() as u32
}

fn start(trial: &Trial, idler: Idler) -> Result<Finding> {
    let ms = |contender| start_ms(trial.lab, contender, idler);
    // Turn about, so that both meet the same machine.
    let pairs =
        (0..rounds(trial, 3.0)).map(|_| Ok([ms(trial.contender)?, ms(&Contender::NoShim)?]));
    let pairs: Vec<_> = pairs.collect::<Result<_>>()?;
    let [ms, bare_ms] = [0, 1].map(|side| median(pairs.iter().map(|pair| pair[side])));
    // The simulator's `cuInit` costs far less than a real one, so a ratio would mislead.
    let added = Figure::new("ms added to each", (ms - bare_ms) / f64::from(STARTERS));
    // Only `cuInit` is promised. A context also costs a share of NVML, which is simulated here.
    let added = if matches!(idler, Idler::InitialisesOnCue) { added.at_most(1.0) } else { added };
    Ok(Finding::new([Figure::new("ms for all", ms), added]))
}

fn start_ms(lab: &Lab, contender: &Contender, idler: Idler) -> Result<f64> {
    // A card with room for every context.
    let spec =
        Spec { memory_bytes: u64::from(STARTERS) << 30, timing: lab.timing, ..Spec::default() };
    let (stage, tenant) = (Stage::new(lab.product, contender, Some(&spec))?, Tenant::hog(1.0));
    let mut idlers = Idlers::new()?;
    for _ in 0..STARTERS {
        let mut command = stage.command(&lab.product.program, tenant.settings);
        idlers.spawn(&mut command, idler)?;
    }
    idlers.wait_until_ready()?;
    let began = Instant::now();
    idlers.cue();
    idlers.wait_until_ready()?;
    Ok(began.elapsed().as_secs_f64() * 1e3)
}

fn resize(crowd: &mut Crowd, round: u32) -> Result<f64> {
    let mib = 4096 + round as usize;
    until(crowd, &format!("--memory {mib}MiB"), |crowd| {
        Ok(crowd.busy_load().memory()?.total_bytes == mib << 20)
    })
}

fn lift_limit(crowd: &mut Crowd, _: u32) -> Result<f64> {
    /// At the limit below, this much work would take a second.
    const WORK_MS: u64 = 10;
    output(&mut crowd.stage.gpufrac("set t0 --compute-limit 0.01"))?;
    interrupt::sleep(Duration::from_millis(200))?;
    let goal_ns = crowd.busy_ns() + WORK_MS * MS;
    Ok(until(crowd, "--compute-limit 1", |crowd| Ok(crowd.busy_ns() >= goal_ns))? - WORK_MS as f64)
}

/// The milliseconds from starting `set` with `flags` until it `has_effect`.
fn until(
    crowd: &mut Crowd,
    flags: &str,
    has_effect: impl Fn(&mut Crowd) -> Result<bool>,
) -> Result<f64> {
    let began = Instant::now();
    output(&mut crowd.stage.gpufrac(&format!("set t0 {flags}")))?;
    while !has_effect(crowd)? {
        ensure!(began.elapsed() < TIMEOUT, "`set {flags}` had no effect in {TIMEOUT:?}");
        interrupt::sleep(Duration::from_micros(500))?;
    }
    Ok(began.elapsed().as_secs_f64() * 1e3)
}
