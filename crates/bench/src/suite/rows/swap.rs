//! Swappable tenants that don't fit on the card together.

use super::shares::worst;
use super::{Row, overhead};
use crate::interrupt;
use crate::load::{Load, Probe, Shape};
use crate::percentile;
use crate::suite::finding::{Figure, Finding};
use crate::suite::lab::Trial;
use crate::suite::outcome::share_between;
use crate::suite::stage::{Sample, Stage, Swaps};
use crate::suite::tenant::{Settings, Tenant};
use anyhow::{Context, Result, ensure};
use gpufrac_sim::Spec;
use procfs::{Current, Meminfo};
use std::time::{Duration, Instant};

const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;
const CARD: &str = "RTX4090";
/// What each tenant holds of that card. On any other it holds the same part.
const SIZES_GIB: [usize; 3] = [16, 12, 5];
const SHARES: [f64; 2] = [0.3, 0.7];
/// How much faster than the driver's the swaps of the short rows are.
const SPEEDUP: u32 = 25;
/// Longer than any turn on the largest card, at the driver's speed.
const PATIENCE: Duration = Duration::from_secs(1800);
/// `--seconds` by default. Another value changes the number of requests and rounds in proportion.
const USUAL_WINDOW: Duration = Duration::from_millis(1500);
const SAMPLE_PERIOD: Duration = Duration::from_millis(5);
const SEED: u64 = 1;
/// A few launches, and a synchronise.
const REQUEST: Probe = Probe::LaunchCpuNs { batch: 8 };
const MAX_WAKE_MS: f64 = 50.0;

pub fn rows() -> Vec<Row> {
    let requests = "time added to a wake-up, for 16, 12 and 5 GiB on a 24 GiB card";
    let hogs = "hogs of 16 and 12 GiB take turns on a 24 GiB card, at 0.3 / 0.7";
    let faster = |about| format!("{about}, with swaps {SPEEDUP} times as fast");
    let long = |about| format!("{about}, with swaps at the driver's speed");
    let gate = "time that being swappable adds to a launch";
    let rows = [
        Row::new("swap-wake", faster(requests), |it| wake(it, SPEEDUP, 60)).simulated(),
        Row::new("swap-launch", gate, overhead::gate).simulated(),
        Row::new("swap-turns", faster(hogs), |it| turns(it, SPEEDUP)).simulated(),
        Row::new("longswap-wake", long(requests), |it| wake(it, 1, 200)).on_request(),
        Row::new("longswap-turns", long(hogs), |it| turns(it, 1)).on_request(),
    ];
    rows.map(Row::ours_only).into()
}

fn count(trial: &Trial, usual: u32) -> u128 {
    (trial.window * usual).as_millis().div_ceil(USUAL_WINDOW.as_millis())
}

/// Measures tenants with these shares, each of which holds its part of the card.
fn with_tenants(
    trial: &Trial,
    speedup: u32,
    shares: &[Option<f64>],
    measure: impl FnOnce(&mut Stage) -> Result<Finding>,
) -> Result<Finding> {
    let card = Spec::of_model(CARD).context("no such model")?;
    let card_bytes = usize::try_from(card.memory_bytes)?;
    let timing = trial.lab.timing.with_faster_swaps(speedup.into());
    let tenant = |&share| {
        Tenant::new(Settings { share, swap: true, ..Settings::default() }, Shape::default())
    };
    let mut stage =
        trial.stage_on(Spec { timing, ..card }, &Vec::from_iter(shares.iter().map(tenant)))?;
    stage.loads().for_each(|load| load.reply_timeout = PATIENCE / speedup);

    let mut sizes = SIZES_GIB.map(|gib| gib * GIB)[..shares.len()].to_vec();
    if !trial.simulated {
        let total_bytes = stage.load(0).ready()?.memory.total_bytes;
        sizes.iter_mut().for_each(|bytes| *bytes = *bytes / MIB * total_bytes / card_bytes * MIB);
        // One goes out before another comes in, so the host may have to hold them all.
        let needed: usize = sizes.iter().map(|bytes| bytes + GIB).sum();
        let available = usize::try_from(Meminfo::current()?.mem_available.unwrap_or(0))?;
        let [needed_gib, available_gib] = [needed, available].map(|bytes| bytes / GIB);
        ensure!(
            needed <= available,
            "needs {needed_gib} GiB of host memory, and {available_gib} are free"
        );
    }
    let filled = stage.loads().zip(sizes).try_for_each(|(load, bytes)| {
        ensure!(!load.fill(bytes, 1)?.refused, "a tenant was refused its {} GiB", bytes / GIB);
        load.write_pattern()
    });
    let finding = filled.and_then(|()| measure(&mut stage));
    trial.stderr.borrow_mut().extend(stage.stderr());
    // A real driver may not survive the death of a checkpointed process. Freeing brings each back.
    if !trial.simulated {
        stage.loads().for_each(|load| drop(load.pause()));
        for mut load in stage.members.drain(..).flat_map(|member| member.loads) {
            drop(load.free());
            load.finish();
        }
    }
    finding
}

fn total_ms(swaps: &[Swaps]) -> f64 {
    swaps.iter().map(|it| it.ns).sum::<u64>() as f64 / 1e6
}

fn request_ms(load: &mut Load) -> Result<f64> {
    let began = Instant::now();
    load.probe(REQUEST).map(|_| began.elapsed().as_secs_f64() * 1e3)
}

/// Each request follows the last at once, so its wait includes its neighbour's becoming idle.
fn wake(trial: &Trial, speedup: u32, usual_requests: u32) -> Result<Finding> {
    with_tenants(trial, speedup, &[None; SIZES_GIB.len()], |stage| {
        let (requests, mut random) = (count(trial, usual_requests), fastrand::Rng::with_seed(SEED));
        let (mut added_ms, mut driver_ms, mut errors, mut damaged) = (vec![], vec![], 0, 0);
        let mut before = stage.swaps()?;
        for _ in 0..requests {
            interrupt::check()?;
            let tenant = random.usize(..SIZES_GIB.len());
            let latency_ms = request_ms(stage.load(tenant));
            let after = stage.swaps()?;
            let answered = latency_ms.and_then(|latency_ms| {
                damaged += u32::from(!stage.load(tenant).has_pattern()?);
                // The same request again, now that it is awake, is its own work.
                Ok(latency_ms - request_ms(stage.load(tenant))?)
            });
            match answered {
                Ok(waited_ms) if after[tenant].ins > before[tenant].ins => {
                    let swapping_ms = total_ms(&after) - total_ms(&before);
                    added_ms.push(waited_ms - swapping_ms);
                    driver_ms.push(swapping_ms);
                }
                Ok(_) => {}
                Err(error) => {
                    errors += 1;
                    trial.stderr.borrow_mut().push(format!("{error:#}"));
                }
            }
            before = after;
        }
        let at = |all_ms: &[f64], percent| percentile(all_ms, percent).unwrap_or(f64::NAN);
        Ok(Finding::new([
            Figure::new("ms added", at(&added_ms, 50)).at_most(MAX_WAKE_MS),
            Figure::new("ms added at worst", at(&added_ms, 100)).at_most(MAX_WAKE_MS),
            Figure::new("errors", errors.into()).at_most(0.0),
            Figure::new("with damaged data", damaged.into()).at_most(0.0),
            Figure::new("ms in the driver", at(&driver_ms, 50)),
            Figure::new("wake-ups", added_ms.len() as f64),
            Figure::new("requests", requests as f64),
        ]))
    })
}

/// A round begins as the first tenant is swapped in.
fn next_round(stage: &mut Stage, patience: Duration) -> Result<(Sample, Vec<Swaps>)> {
    let (began, ins) = (Instant::now(), stage.swaps()?[0].ins);
    loop {
        interrupt::sleep(SAMPLE_PERIOD)?;
        let (swaps, sample) = (stage.swaps()?, stage.sample()?);
        if swaps[0].ins > ins {
            return Ok((sample, swaps));
        }
        ensure!(began.elapsed() < patience, "a round of turns took more than {patience:?}");
    }
}

fn turns(trial: &Trial, speedup: u32) -> Result<Finding> {
    with_tenants(trial, speedup, &SHARES.map(Some), |stage| {
        stage.go()?;
        let (rounds, patience) = (count(trial, 2), PATIENCE / speedup);
        let (first, swaps_before) = next_round(stage, patience)?;
        for _ in 1..rounds {
            next_round(stage, patience)?;
        }
        let (last, swaps_after) = next_round(stage, patience)?;
        let shares = Vec::from([0, 1].map(|tenant| share_between(&first, &last, tenant)));
        let (busy, seconds) = (shares.iter().sum::<f64>(), last.at_s - first.at_s);
        let points = shares.iter().zip(SHARES).map(|(got, due)| 100.0 * (got / busy - due));
        let swapping = (total_ms(&swaps_after) - total_ms(&swaps_before)) / 1e3 / seconds;
        let figures = vec![
            Figure::new("points off", worst(points)).at_most(5.0),
            Figure::new("GPU busy", busy).at_least(0.85),
            Figure::new("swapping", swapping).at_most(0.1),
            Figure::new("s a round", seconds / rounds as f64),
        ];
        Ok(Finding { figures, shares })
    })
}
