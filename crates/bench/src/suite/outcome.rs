//! What each tenant got in a steady run.

use super::finding::{Figure, Finding};
use super::stage::{Sample, Stage};
use crate::stats::slope;
use anyhow::Result;
use std::time::{Duration, Instant};

/// A prime number of milliseconds, so that samples don't keep step with leases or time slices.
const SAMPLE_PERIOD: Duration = Duration::from_millis(13);

pub struct Outcome {
    pub tenants: Vec<Received>,
    pub trace: Vec<Sample>,
    pub stderr: Vec<String>,
}

pub struct Received {
    /// Its part of the wall-clock time.
    pub share: f64,
    pub cpu_cores: f64,
    pub latencies_ns: Vec<u64>,
    /// From the simulator's record. On a real GPU, steps stand in for kernels.
    pub kernels_per_s: f64,
    /// Zero on a real GPU, which keeps no count.
    pub events_per_s: f64,
}

/// A tenant's counters at one moment.
#[derive(Default)]
struct Counts {
    cpu_ns: u64,
    kernels: u64,
    events: u64,
    latencies_ns: Vec<u64>,
}

impl Outcome {
    pub fn measure(stage: &mut Stage, window: Duration) -> Result<Self> {
        let (began, before) = (Instant::now(), counts(stage)?);
        let trace = stage.trace(window, SAMPLE_PERIOD)?;
        let (elapsed_s, after) = (began.elapsed().as_secs_f64(), counts(stage)?);
        let per_s = |before: u64, after: u64| after.saturating_sub(before) as f64 / elapsed_s;
        let tenants = before.into_iter().zip(after).enumerate().map(|(tenant, (before, after))| {
            let points: Vec<_> = trace.iter().map(|at| (at.at_s, at.gpu_s[tenant])).collect();
            Received {
                share: slope(&points).max(0.0),
                cpu_cores: per_s(before.cpu_ns, after.cpu_ns) / 1e9,
                latencies_ns: after.latencies_ns,
                kernels_per_s: per_s(before.kernels, after.kernels),
                events_per_s: per_s(before.events, after.events),
            }
        });
        let tenants = tenants.collect();
        Ok(Self { tenants, trace, stderr: stage.stderr() })
    }

    pub fn share(&self, tenant: usize) -> f64 {
        self.tenants[tenant].share
    }

    pub fn shares(&self) -> Vec<f64> {
        self.tenants.iter().map(|tenant| tenant.share).collect()
    }

    /// These figures, beside the shares.
    pub fn finding(&self, figures: impl Into<Vec<Figure>>) -> Finding {
        Finding { shares: self.shares(), figures: figures.into() }
    }

    pub fn busy(&self) -> f64 {
        self.shares().iter().sum()
    }
}

/// A tenant's part of the time between two samples.
pub fn share_between(first: &Sample, last: &Sample, tenant: usize) -> f64 {
    (last.gpu_s[tenant] - first.gpu_s[tenant]) / (last.at_s - first.at_s)
}

fn counts(stage: &mut Stage) -> Result<Vec<Counts>> {
    let usages = stage.usages().map(|(_, usages)| usages);
    let members = stage.members.iter_mut().enumerate().map(|(tenant, member)| {
        let mut counts = Counts::default();
        for load in &mut member.loads {
            let progress = load.progress()?;
            counts.cpu_ns += progress.cpu_ns;
            counts.kernels += progress.steps;
            counts.latencies_ns.extend(load.take_latencies_ns()?);
        }
        if let Some(usages) = usages.as_ref().map(|usages| &usages[tenant]) {
            counts.kernels = usages.iter().map(|usage| usage.kernels).sum();
            counts.events =
                usages.iter().map(|usage| usage.timed_events + usage.untimed_events).sum();
        }
        Ok(counts)
    });
    members.collect()
}
