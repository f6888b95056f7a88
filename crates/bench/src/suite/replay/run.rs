//! Replays jobs together under one contender, and finds how long a pass of each takes.

use super::job::Job;
use crate::interrupt;
use crate::load::{FinishedPass, Load};
use crate::stats::slope;
use crate::suite::Product;
use crate::suite::stage::{Member, Stage};
use crate::suite::tenant::{Contender, Settings};
use anyhow::Result;
use gpufrac_sim::Spec;
use std::time::{Duration, Instant};

const POLL_PERIOD: Duration = Duration::from_millis(100);
/// A tenant is given up on when it runs this many times slower than its share would allow.
const MAX_SLOWDOWN: f64 = 10.0;
/// What any run is allowed beyond its window.
const SPARE_S: f64 = 30.0;

pub struct Setup<'a> {
    pub product: &'a Product,
    /// Nothing for the real GPU.
    pub spec: Option<&'a Spec>,
    pub window: Duration,
}

pub struct Run {
    /// For each tenant, nothing if it never finished enough passes.
    pub paces: Vec<Option<Pace>>,
    pub stderr: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pace {
    pub pass_s: f64,
    /// How many passes were measured.
    pub passes: u64,
}

impl Setup<'_> {
    /// Goes on until every tenant has finished whole passes that cover the window.
    pub fn run(&self, contender: &Contender, tenants: &[(&Job, f64)]) -> Result<Run> {
        let mut stage = Stage::new(self.product, contender, self.spec)?;
        for &(job, share) in tenants {
            let settings = Some(Settings { share: Some(share), ..Settings::default() });
            let mut command = stage.command(&self.product.program, settings);
            let load = Load::start(&mut command, &job.replay())?;
            stage.members.push(Member::new(vec![load], false));
            // One at a time, as a peer needs.
            stage.load(stage.members.len() - 1).ready()?;
            interrupt::check()?;
        }
        stage.go()?;

        let (began, window_s) = (Instant::now(), self.window.as_secs_f64());
        let warm_up_s = contender.warm_up().as_secs_f64();
        let slowest_pass_s = |&(job, share): &(&Job, f64)| {
            let share = share.min(1.0 / tenants.len() as f64);
            job.recorded_ns as f64 / 1e9 / share * MAX_SLOWDOWN
        };
        let slowest_pass_s = tenants.iter().map(slowest_pass_s).fold(0.0, f64::max);
        let timeout_s = warm_up_s + window_s + slowest_pass_s + SPARE_S;
        let mut finished = vec![Vec::new(); tenants.len()];
        loop {
            interrupt::sleep(POLL_PERIOD)?;
            for (load, finished) in stage.loads().zip(&mut finished) {
                finished.extend(load.take_passes()?);
            }
            let measured = || finished.iter().map(|passes| measured(passes, warm_up_s, window_s));
            if measured().all(|it| it.is_some()) || began.elapsed().as_secs_f64() > timeout_s {
                let paces = measured().map(|passes| passes.map(|it| pace(&it))).collect();
                return Ok(Run { paces, stderr: stage.stderr() });
            }
        }
    }
}

/// The ends of passes from the warm-up on, if they cover the window.
fn measured(passes: &[FinishedPass], warm_up_s: f64, window_s: f64) -> Option<Vec<FinishedPass>> {
    // The warm-up is lost in a pass that is this long, so it isn't worth a whole one.
    let start = FinishedPass { count: 0, at_s: 0.0 };
    let start = (passes.first()?.at_s >= window_s.max(10.0 * warm_up_s)).then_some(start);
    let warm = passes.iter().copied().filter(|pass| pass.at_s >= warm_up_s);
    let measured: Vec<_> = start.into_iter().chain(warm).collect();
    (measured.last()?.at_s - measured[0].at_s >= window_s).then_some(measured)
}

fn pace(ends: &[FinishedPass]) -> Pace {
    let points: Vec<_> = ends.iter().map(|end| (end.count as f64, end.at_s)).collect();
    Pace { pass_s: slope(&points), passes: ends[ends.len() - 1].count - ends[0].count }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pace_of(ends_s: &[f64]) -> Option<Pace> {
        let ends: Vec<_> =
            (1..).zip(ends_s).map(|(count, &at_s)| FinishedPass { count, at_s }).collect();
        measured(&ends, 0.4, 5.0).map(|ends| pace(&ends))
    }

    #[test]
    fn whole_passes_after_the_warm_up_must_cover_the_window() {
        assert_eq!(pace_of(&[]), None);
        assert_eq!(pace_of(&[0.1, 1.0, 3.0, 5.0]), None);
        assert_eq!(pace_of(&[0.1, 1.0, 3.0, 5.0, 7.0]), Some(Pace { pass_s: 2.0, passes: 3 }));
    }

    #[test]
    fn one_long_pass_is_enough() {
        assert_eq!(pace_of(&[20.0]), Some(Pace { pass_s: 20.0, passes: 1 }));
    }
}
