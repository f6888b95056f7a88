//! A tenant alone under a ceiling: is it exact, free below it, and impossible to slip past?

use super::{MS, Row, US, mixes, shares};
use crate::load::{Launch, Length, Shape, Synchronise, Wait};
use crate::suite::finding::{Figure, Finding};
use crate::suite::outcome::share_between;
use crate::suite::tenant::Tenant;

const LIMIT: f64 = 0.3;
const LOWEST: f64 = 0.295;
const HIGHEST: f64 = 0.305;
/// Rows that only vary a call are many, and their short kernels settle quickly.
const BRIEF: f64 = 0.5;

pub fn rows() -> Vec<Row> {
    [exact(), launch_functions(), below_the_limit(), escapes()].into_iter().flatten().collect()
}

fn limited(name: &str, about: &str, shape: Shape, at_least: Option<f64>) -> Row {
    Row::new(name, format!("a limit of {LIMIT} on {about}"), move |trial| {
        let outcome = trial.run(&[Tenant::limited(LIMIT, shape.clone())])?;
        let share = Figure { at_least, ..Figure::new("share", outcome.share(0)).at_most(HIGHEST) };
        Ok(Finding::new([share]))
    })
}

fn exact() -> Vec<Row> {
    let loads = [
        ("limit-1ms", "1 ms kernels", Shape::default()),
        ("limit-grid", "1 ms kernels of one block", Shape { grid: 1, ..Shape::default() }),
        ("limit-20ms", "20 ms kernels", Shape::saturating(20 * MS)),
        ("limit-20us", "20 µs kernels", Shape::saturating(20 * US)),
        ("limit-graphs", "graphs of 50 kernels", shares::graphs()),
        ("limit-varied", "unpredictable lengths, 20 µs to 10 ms", Shape::unpredictable(1)),
    ];
    loads.map(|(name, about, shape)| limited(name, about, shape, Some(LOWEST))).into()
}

/// The rows above use `cuLaunchKernel` and `cuGraphLaunch` on a created stream.
fn launch_functions() -> Vec<Row> {
    let functions = [
        ("function-kernel-legacy", "cuLaunchKernel", Launch::Kernel, false),
        ("function-kernel-ptsz", "cuLaunchKernel_ptsz", Launch::Kernel, true),
        ("function-ex-legacy", "cuLaunchKernelEx", Launch::Ex, false),
        ("function-ex-ptsz", "cuLaunchKernelEx_ptsz", Launch::Ex, true),
        ("function-cooperative-legacy", "cuLaunchCooperativeKernel", Launch::Cooperative, false),
        ("function-cooperative-ptsz", "cuLaunchCooperativeKernel_ptsz", Launch::Cooperative, true),
        ("function-graph-ptsz", "cuGraphLaunch_ptsz", Launch::Graph { nodes: 2 }, true),
    ];
    let row = |(name, function, launch, per_thread)| {
        let shape = Shape { launch, per_thread, streams: 0, ..Shape::default() };
        let about = format!("{function}, on the default stream");
        limited(name, &about, shape, Some(LOWEST)).stretched(BRIEF)
    };
    functions.map(row).into()
}

fn below_the_limit() -> Vec<Row> {
    let loads = [
        ("below-launch-bound", "a launch-bound 20% load", Shape::launch_bound(20 * US, 100 * US)),
        (
            "below-phases",
            "a 20% load that waits for 2 ms kernels",
            Shape::phases(1, 2 * MS, 8 * MS),
        ),
        ("below-copies", "1 ms kernels between 256 MiB copies", mixes::copying()),
    ];
    let row = |(name, about, shape): (&str, &str, Shape)| {
        Row::new(name, format!("a limit of 0.5 on {about}"), move |trial| {
            let tenant = Tenant::limited(0.5, shape.clone());
            let (alone, outcome) = (trial.run_alone(&tenant)?, trial.run(&[tenant])?);
            let speed = Figure::new("speed / no shim", outcome.share(0) / alone.share(0));
            Ok(outcome.finding([speed.at_least(0.98)]))
        })
    };
    loads.map(row).into()
}

fn escapes() -> Vec<Row> {
    let waits = [
        ("stream", "cuStreamSynchronize", Synchronise::Stream),
        ("context", "cuCtxSynchronize", Synchronise::Context),
        ("event", "cuEventSynchronize", Synchronise::Event),
        ("poll-stream", "polling cuStreamQuery", Synchronise::PollStream),
        ("poll-event", "polling cuEventQuery", Synchronise::PollEvent),
        ("copy", "a blocking copy", Synchronise::Copy),
    ];
    let waits = waits.map(|(name, about, how)| {
        let about = format!("100 µs kernels, each waited for by {about}");
        limited(&format!("escape-{name}"), &about, Shape::synchronising(100 * US, how), None)
            .stretched(BRIEF)
    });
    let never = Shape { wait: Wait::Never, ..Shape::default() };
    let others = [
        limited("escape-never", "1 ms kernels that are never waited for", never, None),
        // Streams that it stopped from overlapping would be as busy, and get an eighth of the work done.
        Row::new("escape-8-streams", "a limit of 0.3 on 8 streams", |trial| {
            let tenant = Tenant::limited(LIMIT, Shape { streams: 8, ..Shape::default() });
            let (alone, outcome) = (trial.run_alone(&tenant)?, trial.run(&[tenant])?);
            let speed = outcome.tenants[0].kernels_per_s / alone.tenants[0].kernels_per_s;
            let share = Figure::new("share", outcome.share(0)).at_most(HIGHEST);
            Ok(Finding::new([share, Figure::new("speed / no shim", speed).at_least(0.27)]))
        }),
        lengthening("escape-longer", "10 ms", 10 * MS, Shape::default().wait),
        lengthening("escape-deep", "1 ms, never waited for", MS, Wait::Never),
    ];
    waits.into_iter().chain(others).collect()
}

/// Judged from the change on, by end points: a fitted line would hide a burst at the start.
fn lengthening(name: &str, about: &str, then_ns: u64, wait: Wait) -> Row {
    let about = format!("a limit of {LIMIT} on kernels that go from 20 µs to {about}");
    let row = Row::new(name, about, move |trial| {
        let after_ns = trial.contender.warm_up().as_nanos().try_into()?;
        let shape = Shape::varying(Length::Changing { first_ns: 20 * US, then_ns, after_ns });
        let outcome = trial.run(&[Tenant::limited(LIMIT, Shape { wait, ..shape })])?;
        let share = share_between(&outcome.trace[0], &outcome.trace[outcome.trace.len() - 1], 0);
        // End points can be out by a bucket and a kernel.
        Ok(Finding::new([Figure::new("share since the change", share).at_most(0.31)]))
    });
    row.stretched(2.0)
}
