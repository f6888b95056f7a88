//! Compute shares and limits, on the wall clock: these show that the hooks, events, table and
//! settings reach the scheduler.
//!
//! The margins here are for a busy two-core machine. Exact figures are in `gpufrac bench` and in the
//! virtual-clock tests of `crates/scheduler`.

mod demo;
mod hazards;
mod limits;
mod shares;
mod statistics;
mod wakeups;

use gpufrac_bench::load::{Load, Shape};
use gpufrac_sim::Spec;
use gpufrac_tests::{Rig, gpufrac};
use std::any::Any;
use std::sync::{LockResult, RwLock};
use std::time::Duration;

const US: u64 = 1_000;
const MS: u64 = 1_000_000;

/// Most tests use little CPU, and share the machine. One that runs alone holds this for writing.
static MACHINE: RwLock<()> = RwLock::new(());

struct Stage {
    rig: Rig,
    _guard: Box<dyn Any>,
}

impl Stage {
    fn new() -> Self {
        Self::with_gpus(1)
    }

    fn with_gpus(gpus: usize) -> Self {
        Self::holding(MACHINE.read(), gpus)
    }

    /// No other test runs beside it.
    fn alone(gpus: usize) -> Self {
        Self::holding(MACHINE.write(), gpus)
    }

    /// A poisoned lock's error holds the guard too, so one failure doesn't fail the other tests.
    fn holding(guard: LockResult<impl Any>, gpus: usize) -> Self {
        Self { rig: Rig::new(&Spec { gpus, ..Spec::default() }), _guard: Box::new(guard) }
    }

    /// Ready, but not launching yet.
    fn prepare(&self, settings: &str, shape: &Shape) -> Load {
        let mut load = Load::spawn(&mut self.rig.tenant(gpufrac(), settings), shape).unwrap();
        load.ready().unwrap();
        load
    }

    /// Running, and past their start.
    fn start<const N: usize>(&self, tenants: [(&str, Shape); N]) -> [Load; N] {
        let mut loads = tenants.map(|(settings, shape)| self.prepare(settings, &shape));
        loads.iter_mut().for_each(|load| load.go().unwrap());
        std::thread::sleep(Duration::from_millis(300));
        loads
    }

    /// Each (process, GPU)'s part of the next `millis`.
    fn measure_on(&self, millis: u64, places: &[(u32, usize)]) -> Vec<f64> {
        let before = self.rig.machine.record();
        std::thread::sleep(Duration::from_millis(millis));
        let after = self.rig.machine.record();
        let busy_ns =
            |&(pid, gpu)| after.process(pid, gpu).busy_ns - before.process(pid, gpu).busy_ns;
        places
            .iter()
            .map(|place| busy_ns(place) as f64 / (after.now_ns - before.now_ns) as f64)
            .collect()
    }

    fn measure(&self, millis: u64, loads: &[Load]) -> Vec<f64> {
        self.measure_on(millis, &loads.iter().map(|load| (load.pid(), 0)).collect::<Vec<_>>())
    }
}

#[track_caller]
fn assert_near(received: &[f64], promised: &[f64], points: f64) {
    let is_near =
        received.iter().zip(promised).all(|(got, due)| (got - due).abs() <= points / 100.0);
    assert!(is_near, "{received:?} is not within {points} points of {promised:?}");
}

/// Parts of the time that the GPU was busy.
fn split(parts: &[f64]) -> Vec<f64> {
    parts.iter().map(|part| part / parts.iter().sum::<f64>()).collect()
}
