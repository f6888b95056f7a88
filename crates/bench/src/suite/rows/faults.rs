//! A neighbour that stops or dies while it has the GPU: how long do the others wait?

use super::Row;
use crate::load::Load;
use crate::suite::finding::{Figure, Finding};
use crate::suite::lab::Trial;
use crate::suite::outcome::share_between;
use crate::suite::stage::{Fault, Sample, Stage};
use crate::suite::tenant::Tenant;
use anyhow::{Result, bail};
use std::time::Duration;

const VICTIM: usize = 0;
const SURVIVOR: usize = 1;
const PERIOD: Duration = Duration::from_micros(500);

pub fn rows() -> Vec<Row> {
    vec![
        Row::new("neighbour-stopped", "one of two hogs gets SIGSTOP in its turn", |trial| {
            recovery(trial, Load::stop)
        }),
        Row::new("neighbour-killed", "one of two hogs gets SIGKILL in its turn", |trial| {
            recovery(trial, Load::kill)
        }),
    ]
}

fn recovery(trial: &Trial, fault: Fault) -> Result<Finding> {
    let mut stage = trial.start(&[Tenant::hog(0.5), Tenant::hog(0.5)])?;
    wait_until_the_victim_runs(&mut stage)?;
    let mut trace = vec![stage.sample()?];
    stage.inject(VICTIM, fault)?;
    trace.extend(stage.trace(trial.window / 2, 4 * PERIOD)?);
    trial.stderr.borrow_mut().extend(stage.stderr());
    let share = share_between(&trace[trace.len() / 2], &trace[trace.len() - 1], SURVIVOR);
    let figures = [
        Figure::new("longest stall ms", longest_stall_s(&trace) * 1e3).at_most(100.0),
        Figure::new("survivor's share after", share),
    ];
    Ok(Finding::new(figures))
}

/// Returns when the victim has just started to run, and the survivor to wait.
fn wait_until_the_victim_runs(stage: &mut Stage) -> Result<()> {
    let mut survivor_has_run = false;
    for _ in 0..10_000 {
        let trace = stage.trace(Duration::ZERO, PERIOD)?;
        let ran = |tenant| share_between(&trace[0], &trace[1], tenant) > 0.0;
        if survivor_has_run && ran(VICTIM) && !ran(SURVIVOR) {
            return Ok(());
        }
        survivor_has_run |= ran(SURVIVOR);
    }
    bail!("the neighbour never had the GPU to itself")
}

/// The longest time between samples in which the survivor got nothing, to the end if need be.
fn longest_stall_s(trace: &[Sample]) -> f64 {
    let stalls = trace.chunk_by(|a, b| a.gpu_s[SURVIVOR] == b.gpu_s[SURVIVOR]);
    stalls.map(|stall| stall[stall.len() - 1].at_s - stall[0].at_s).fold(0.0, f64::max)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stall_s(survivor_gpu_s: &[u8]) -> f64 {
        let sample = |(at_s, &gpu_s): (u8, &u8)| Sample {
            at_s: at_s.into(),
            gpu_s: vec![0.0, gpu_s.into()],
        };
        longest_stall_s(&(0..).zip(survivor_gpu_s).map(sample).collect::<Vec<_>>())
    }

    #[test]
    fn a_stall_counts_wherever_it_falls() {
        assert_eq!(stall_s(&[0, 1, 2]), 0.0);
        assert_eq!(stall_s(&[0, 0, 1, 1, 1, 2]), 2.0);
        assert_eq!(stall_s(&[0, 1, 1, 1, 1]), 3.0);
    }
}
