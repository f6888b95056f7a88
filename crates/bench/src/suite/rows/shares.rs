//! Tenants that always have work: does each get its share?

use super::{MS, Row, US};
use crate::interrupt;
use crate::load::Shape;
use crate::suite::finding::{Figure, Finding};
use crate::suite::lab::Trial;
use crate::suite::outcome::Outcome;
use crate::suite::tenant::Tenant;
use anyhow::Result;
use std::time::Duration;

const SHARES: [f64; 3] = [0.2, 0.5, 0.3];

pub const UNLIKE_LEGEND: [(f64, &str); 3] = [
    (SHARES[0], "20 ms kernels"),
    (SHARES[1], "20 µs kernels"),
    (SHARES[2], "graphs of 50 kernels"),
];

pub fn unlike_tenants() -> [Tenant; 3] {
    three([Shape::saturating(20 * MS), Shape::saturating(20 * US), graphs()])
}

pub fn graphs() -> Shape {
    Shape::graphs(50, 40 * US)
}

pub fn rows() -> Vec<Row> {
    let equal = [1, 1024, 65536].map(|grid| {
        let tenants = three([(); 3].map(|()| Shape { grid, ..Shape::default() }));
        let about = format!("0.2 / 0.5 / 0.3, all with 1 ms kernels on a grid of {grid}");
        Row::new(format!("shares-grid-{grid}"), about, move |trial| {
            split(trial, &tenants, 0.5, 0.98)
        })
    });
    let others = [
        Row::new(
            "shares-unlike",
            "0.2 / 0.5 / 0.3 with 20 ms kernels, 20 µs kernels and graphs",
            |trial| split(trial, &unlike_tenants(), 1.0, 0.97),
        ),
        Row::new(
            "shares-varied",
            "0.2 / 0.5 / 0.3 with unpredictable lengths, 20 µs to 10 ms",
            |trial| split(trial, &three([1, 2, 3].map(Shape::unpredictable)), 1.0, 0.97),
        ),
        Row::new("shares-processes", "a tenant of 8 processes against a tenant of one", |trial| {
            against_one(trial, Tenant { processes: vec![Shape::default(); 8], ..Tenant::hog(0.5) })
        }),
        Row::new("shares-streams", "a tenant of 8 streams against a tenant of one", |trial| {
            against_one(trial, Tenant::sharing(0.5, Shape { streams: 8, ..Shape::default() }))
        }),
        Row::new("shares-32-tenants", "32 saturating tenants, with shares of 1/64 and 3/64", crowd)
            .stretched(3.0),
        Row::new("borrow", "a 0.2 tenant beside an idle 0.8 one", |trial| {
            let outcome =
                trial.run(&[Tenant::hog(0.2), Tenant { idle: true, ..Tenant::hog(0.8) }])?;
            Ok(outcome.finding([Figure::new("share", outcome.share(0)).at_least(0.98)]))
        }),
    ];
    equal.into_iter().chain(others).collect()
}

fn three(shapes: [Shape; 3]) -> [Tenant; 3] {
    std::array::from_fn(|tenant| Tenant::sharing(SHARES[tenant], shapes[tenant].clone()))
}

/// Each tenant's part of the busy time, and what it was promised. Switching is judged apart.
fn parts(outcome: &Outcome, tenants: &[Tenant]) -> impl Iterator<Item = (f64, f64)> {
    let promised = tenants.iter().filter_map(|tenant| tenant.settings?.share);
    outcome.tenants.iter().map(|received| received.share / outcome.busy()).zip(promised)
}

/// Unlike `f64::max`, keeps the NaN of a run in which nothing ran.
pub fn worst(errors: impl Iterator<Item = f64>) -> f64 {
    errors.map(f64::abs).max_by(f64::total_cmp).unwrap_or(f64::NAN)
}

fn points_off(outcome: &Outcome, tenants: &[Tenant]) -> Figure {
    let points = parts(outcome, tenants).map(|(part, promised)| 100.0 * (part - promised));
    Figure::new("points off", worst(points))
}

fn split(trial: &Trial, tenants: &[Tenant], max_points: f64, min_busy: f64) -> Result<Finding> {
    let outcome = trial.run(tenants)?;
    let busy = Figure::new("GPU busy", outcome.busy()).at_least(min_busy);
    Ok(outcome.finding([points_off(&outcome, tenants).at_most(max_points), busy]))
}

fn against_one(trial: &Trial, many: Tenant) -> Result<Finding> {
    let tenants = [many, Tenant::hog(0.5)];
    let outcome = trial.run(&tenants)?;
    let busy = Figure::new("GPU busy", outcome.busy());
    Ok(outcome.finding([points_off(&outcome, &tenants).at_most(1.0), busy]))
}

/// The shares are unequal, because the driver's time slices alone would meet equal ones.
fn crowd(trial: &Trial) -> Result<Finding> {
    let tenants: Vec<_> =
        [1.0, 3.0].repeat(16).iter().map(|parts| Tenant::hog(parts / 64.0)).collect();
    let mut stage = trial.start(&tenants)?;
    // Between them they queue half a second of work before any of it has been timed.
    interrupt::sleep(Duration::from_secs(1))?;
    let outcome = Outcome::measure(&mut stage, trial.window)?;
    let errors = parts(&outcome, &tenants).map(|(part, promised)| part / promised - 1.0);
    let figures = [
        Figure::new("worst relative error", worst(errors)).at_most(0.1),
        Figure::new("GPU busy", outcome.busy()).at_least(0.93),
    ];
    Ok(outcome.finding(figures))
}
