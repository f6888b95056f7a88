//! Tenants that behave like real programs: what does sharing cost them?

use super::{MS, NO_WORSE, Row, US};
use crate::load::{Collective, Rest, Shape, Synchronise};
use crate::stats::{median, percentile};
use crate::suite::finding::{Figure, Finding};
use crate::suite::lab::Trial;
use crate::suite::outcome::Outcome;
use crate::suite::tenant::{Contender, Settings, Tenant};
use anyhow::{Context, Result};

pub fn rows() -> Vec<Row> {
    let groups = [launch_bound_rows(), latency_rows(), collective_rows(), mixed_rows()];
    groups.into_iter().flatten().collect()
}

fn launch_bound_rows() -> Vec<Row> {
    let two = [0.1, 0.9].map(|share| Tenant::sharing(share, launch_bound()));
    // Sleeping gaps, so that the three don't need a core each.
    let sleeping = Shape { rest: Rest::Sleep { ns: 200 * US }, ..Shape::launch_bound(60 * US, 0) };
    let three = [0.1, 0.6, 0.3].map(|share| Tenant::sharing(share, sleeping.clone()));
    let synchronous = Shape::synchronising(100 * US, Synchronise::Stream);
    vec![
        Row::new(
            "synchronous",
            "a 0.5 tenant that waits for each 100 µs kernel, beside a hog",
            move |trial| beside_a_hog(trial, synchronous.clone(), 0.475, None),
        ),
        Row::new(
            "bound-hog",
            "a launch-bound 30% tenant with a 0.5 share, beside a hog",
            |trial| beside_a_hog(trial, launch_bound(), 0.93, Some(0.65)),
        ),
        each_no_worse("bound-two", "two launch-bound 30% tenants, with shares of 0.1 and 0.9", two),
        each_no_worse(
            "bound-three",
            "three launch-bound tenants of about 22%, at 0.1 / 0.6 / 0.3",
            three,
        ),
    ]
}

fn latency_rows() -> Vec<Row> {
    let rows = [
        Row::new("latency-high", "5 ms requests at high priority, beside two hogs", high),
        Row::new("latency-normal", "5 ms requests at normal priority, beside two hogs", normal),
    ];
    rows.map(|row| row.stretched(2.5)).into()
}

fn collective_rows() -> Vec<Row> {
    let rows = [
        Row::new(
            "collective-thread",
            "two 0.5 tenants with collectives on two GPUs, from one thread",
            |trial| collectives(trial, &[&[0, 1]]),
        ),
        Row::new(
            "collective-processes",
            "two 0.5 tenants with collectives on two GPUs, a process on each",
            |trial| collectives(trial, &[&[0], &[1]]),
        ),
        Row::new(
            "collective-unequal",
            "tenants at 0.25 and 0.75 with collectives on two GPUs, a process on each",
            unequal_collectives,
        ),
    ];
    rows.map(Row::simulated).into()
}

fn mixed_rows() -> Vec<Row> {
    let phases = Shape::phases(10, MS, 15 * MS);
    let persistent = Tenant::sharing(0.5, Shape { persistent: true, ..Shape::default() });
    vec![
        each_no_worse(
            "mix-phases",
            "two 0.5 tenants that alternate GPU and CPU phases, 40% busy each",
            [phases.clone(), Shape::phases(14, 500 * US, 10 * MS)]
                .map(|it| Tenant::sharing(0.5, it)),
        ),
        light("mix-hog-phases", "a 0.5 tenant with GPU and CPU phases, beside a hog", phases),
        light(
            "mix-copies",
            "a 0.5 tenant with 256 MiB copies between kernels, beside a hog",
            copying(),
        ),
        each_no_worse(
            "mix-persistent",
            "a 0.5 tenant with a kernel that never ends, beside a hog",
            [persistent, Tenant::hog(0.5)],
        ),
        Row::new("mix-unmanaged", "hogs at 0.3 and 0.7, beside a hog with no shim", unmanaged),
    ]
}

pub fn copying() -> Shape {
    Shape { copy_bytes: 256 << 20, ..Shape::default() }
}

/// With a launch's cost on the CPU and a kernel's on the GPU, 30 µs in every 100.
fn launch_bound() -> Shape {
    Shape::launch_bound(28 * US, 96 * US)
}

fn total(outcome: &Outcome, bare: &Outcome) -> Figure {
    Figure::new("GPU busy / no shim", outcome.busy() / bare.busy()).at_least(NO_WORSE)
}

fn beside_a_hog(
    trial: &Trial,
    shape: Shape,
    min_speed: f64,
    min_hog: Option<f64>,
) -> Result<Finding> {
    let tenant = Tenant::sharing(0.5, shape);
    let (alone, outcome) = (trial.run_alone(&tenant)?, trial.run(&[tenant, Tenant::hog(0.5)])?);
    let speed = Figure::new("speed / alone", outcome.share(0) / alone.share(0));
    let hog = Figure { at_least: min_hog, ..Figure::new("hog's share", outcome.share(1)) };
    Ok(outcome.finding([speed.at_least(min_speed), hog]))
}

/// A tenant that wants less than its share must not lose by the shim, and nor must the total.
fn light(name: &str, about: &str, shape: Shape) -> Row {
    let tenants = [Tenant::sharing(0.5, shape), Tenant::hog(0.5)];
    Row::new(name, about, move |trial| {
        let (bare, outcome) = (trial.run_with_no_shim(&tenants)?, trial.run(&tenants)?);
        let speed = Figure::new("speed / no shim", outcome.share(0) / bare.share(0));
        Ok(outcome.finding([speed.at_least(NO_WORSE), total(&outcome, &bare)]))
    })
}

/// Speed is in kernels, because a kernel that spins for a peer is busy without getting on.
fn each_no_worse<const N: usize>(name: &str, about: &str, tenants: [Tenant; N]) -> Row {
    Row::new(name, about, move |trial| {
        let (bare, outcome) = (trial.run_with_no_shim(&tenants)?, trial.run(&tenants)?);
        let pairs = outcome.tenants.iter().zip(&bare.tenants);
        let names = ["first's speed / no shim", "second's", "third's"];
        let speeds = pairs.zip(names).map(|((shimmed, bare), name)| {
            Figure::new(name, shimmed.kernels_per_s / bare.kernels_per_s).at_least(NO_WORSE)
        });
        Ok(outcome.finding(Vec::from_iter(speeds)))
    })
}

fn high(trial: &Trial) -> Result<Finding> {
    let tenants = server_and_hogs(true);
    let (alone, outcome) = (trial.run_alone(&tenants[0])?, trial.run(&tenants)?);
    let more_ms = latency_ms(&outcome, 99)? - latency_ms(&alone, 99)?;
    latencies(&outcome, Figure::new("p99 ms more than alone", more_ms).at_most(2.5), Some(0.95))
}

fn normal(trial: &Trial) -> Result<Finding> {
    let tenants = server_and_hogs(false);
    let (bare, outcome) = (trial.run_with_no_shim(&tenants)?, trial.run(&tenants)?);
    let ratio = latency_ms(&outcome, 99)? / latency_ms(&bare, 99)?;
    latencies(&outcome, Figure::new("p99 / no shim", ratio).at_most(1.03), None)
}

fn server_and_hogs(high_priority: bool) -> [Tenant; 3] {
    let settings = Settings { share: Some(0.4), high_priority, ..Settings::default() };
    let server = Tenant::new(settings, Shape::requests(10, 500 * US, 20 * MS));
    [server, Tenant::hog(0.3), Tenant::hog(0.3)]
}

fn latencies(outcome: &Outcome, headline: Figure, min_busy: Option<f64>) -> Result<Finding> {
    Ok(outcome.finding([
        headline,
        Figure { at_least: min_busy, ..Figure::new("GPU busy", outcome.busy()) },
        Figure::new("p50 ms", latency_ms(outcome, 50)?),
        Figure::new("p99 ms", latency_ms(outcome, 99)?),
    ]))
}

fn latency_ms(outcome: &Outcome, percent: usize) -> Result<f64> {
    let ns =
        percentile(&outcome.tenants[0].latencies_ns, percent).context("no request finished")?;
    Ok(ns as f64 / 1e6)
}

/// Two jobs that compute for 1 ms on each GPU and then meet. Each list of GPUs is one process's.
fn collective_jobs(shares: [f64; 2], processes: &[&[i32]]) -> [Tenant; 2] {
    [(1, shares[0]), (2, shares[1])].map(|(job, share)| {
        let collective = Some(Collective { job, ranks: 2, ns: 100 * US });
        let step = Shape { collective, ..Shape::requests(1, MS, 100 * US) };
        let shape = |gpus: &&[i32]| Shape { gpus: gpus.to_vec(), ..step };
        Tenant { processes: processes.iter().map(shape).collect(), ..Tenant::hog(share) }
    })
}

fn unequal_collectives(trial: &Trial) -> Result<Finding> {
    let tenants = collective_jobs([0.25, 0.75], &[&[0], &[1]]);
    let (bare, outcome) = (trial.run_with_no_shim(&tenants)?, trial.run(&tenants)?);
    let all = |outcome: &Outcome| outcome.tenants.iter().map(|it| it.kernels_per_s).sum::<f64>();
    Ok(outcome.finding([
        Figure::new("first's part of the steps", outcome.tenants[0].kernels_per_s / all(&outcome)),
        Figure::new("all steps / no shim", all(&outcome) / all(&bare)).at_least(0.85),
    ]))
}

/// The two GPUs' time slices keep the phase in which a run starts, and that alone moves its speed by
/// a quarter, shim or no shim. So each figure is the median of several runs.
fn collectives(trial: &Trial, processes: &[&[i32]]) -> Result<Finding> {
    const RUNS: usize = 5;
    let tenants = collective_jobs([0.5, 0.5], processes);
    let median_speed = |trial: &Trial| {
        let slower_speed = |_| {
            let outcome = Outcome::measure(&mut trial.start(&tenants)?, trial.window)?;
            Ok(outcome.tenants[0].kernels_per_s.min(outcome.tenants[1].kernels_per_s))
        };
        (0..RUNS).map(slower_speed).collect::<Result<Vec<_>>>().map(median)
    };
    let bare = median_speed(&trial.lab.trial(&Contender::NoShim, trial.simulated, trial.window))?;
    let speed = if *trial.contender == Contender::NoShim { bare } else { median_speed(trial)? };
    Ok(Finding::new([Figure::new("slower one's speed / no shim", speed / bare).at_least(NO_WORSE)]))
}

/// Shares can't be guaranteed here, so only the total has a target.
fn unmanaged(trial: &Trial) -> Result<Finding> {
    let tenants = [Tenant::hog(0.3), Tenant::hog(0.7), Tenant::hog(1.0).unmanaged()];
    let (bare, outcome) = (trial.run_with_no_shim(&tenants)?, trial.run(&tenants)?);
    let managed = |outcome: &Outcome| outcome.share(0) + outcome.share(1);
    let figures = [
        total(&outcome, &bare),
        Figure::new("tenants' time / no shim", managed(&outcome) / managed(&bare)),
        Figure::new("first's part of it", outcome.share(0) / managed(&outcome)),
    ];
    Ok(outcome.finding(figures))
}
