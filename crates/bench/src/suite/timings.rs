//! Measures the driver's own timing and memory figures, which the simulator takes as parameters.

use super::lab::Trial;
use super::tenant::Tenant;
use crate::interrupt;
use crate::load::{Load, Probe};
use crate::stats::median;
use anyhow::Result;
use serde::Serialize;
use std::fmt;

const MIB: usize = 1 << 20;
const MICROSECONDS: Unit = ("µs", 1e3);
const MEBIBYTES: Unit = ("MiB", MIB as f64);
/// Few enough to fit the driver's queue.
const BATCH: u32 = 400;
const TIMED: Probe = Probe::RecordCpuNs { batch: BATCH, timed: true };
const UNTIMED: Probe = Probe::RecordCpuNs { batch: BATCH, timed: false };
const ALLOCATION: Probe = Probe::AllocationCpuNs { batch: 50, bytes: 4 * MIB };

/// A name, and how many of a probe's own units make one.
type Unit = (&'static str, f64);

/// Name, probe, unit, and how many readings to take the median of.
type Measurement = (&'static str, Probe, Unit, usize);

const ALONE: [Measurement; 13] = [
    ("CPU cost of a launch", Probe::LaunchCpuNs { batch: BATCH }, MICROSECONDS, 9),
    ("CPU cost of a timed event", TIMED, MICROSECONDS, 9),
    ("CPU cost of an untimed event", UNTIMED, MICROSECONDS, 9),
    ("4 MiB allocated and freed", ALLOCATION, MICROSECONDS, 5),
    ("empty launch and synchronise", Probe::LaunchAndSynchroniseNs, MICROSECONDS, 5),
    ("GPU overhead of a kernel", Probe::KernelOverheadNs, MICROSECONDS, 3),
    ("GPU cost of a timed event", Probe::TimedEventGpuNs, MICROSECONDS, 3),
    ("queue depth", Probe::QueueDepth, ("launches", 1.0), 1),
    ("memory of a context", Probe::ContextBytes, MEBIBYTES, 1),
    ("memory of a 4 KiB block, among 64", Probe::BlockCostBytes { bytes: 4096 }, MEBIBYTES, 1),
    ("memory of a 1 MiB block, among 64", Probe::BlockCostBytes { bytes: MIB }, MEBIBYTES, 1),
    ("memory of a block of 1 MiB + 1 B", Probe::BlockCostBytes { bytes: MIB + 1 }, MEBIBYTES, 1),
    ("NVML sample period", Probe::NvmlSampleNs, ("ms", 1e6), 1),
];

const BESIDE_A_HOG: [Measurement; 2] = [
    ("time slice", Probe::TimeSliceNs, MICROSECONDS, 3),
    ("context switch", Probe::ContextSwitchNs, MICROSECONDS, 3),
];

#[derive(Serialize)]
pub struct Reading {
    name: &'static str,
    value: Option<f64>,
    unit: &'static str,
    error: Option<String>,
}

pub fn measure(trial: &Trial) -> Result<Vec<Reading>> {
    let prober = Tenant { idle: true, ..Tenant::hog(1.0) };
    let mut stage = trial.stage(&[prober, Tenant::hog(1.0)])?;
    let mut readings = Vec::from(ALONE.map(|figure| read(stage.load(0), figure)));
    stage.go()?;
    interrupt::sleep(trial.contender.warm_up())?;
    readings.extend(BESIDE_A_HOG.map(|figure| read(stage.load(0), figure)));
    Ok(readings)
}

fn read(load: &mut Load, (name, probe, (unit, size), count): Measurement) -> Reading {
    let values = (0..count).map(|_| load.probe(probe)).collect::<Result<Vec<_>>>();
    let value = values.map(median);
    let error = value.as_ref().err().map(|error| format!("{error:#}"));
    Reading { name, value: value.ok().map(|value| value / size), unit, error }
}

impl fmt::Display for Reading {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { name, unit, .. } = self;
        match self.value {
            Some(value) => write!(formatter, "{name:34} {value:9.2} {unit}"),
            None => write!(formatter, "{name:34} unknown: {}", self.error.as_deref().unwrap_or("")),
        }
    }
}
