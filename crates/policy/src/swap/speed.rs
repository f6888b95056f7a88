//! How long swaps take on one GPU.

use super::Ms;
use crate::Bytes;

/// A fixed time, and bytes for each further millisecond. These are from shayonj/gpusched, which
/// measured an H100 PCIe with driver 580.
const NOMINAL_OUT: (Ms, u64) = (130, 3_000_000);
const NOMINAL_IN: (Ms, u64) = (150, 5_300_000);
const WHOLE: u32 = 1000;
/// A swap that took longer than this was stopped half-way, or its figure is garbage.
const MAX_SLOWNESS: u32 = 10 * WHOLE;

/// The last swap's time each way, in thousandths of the nominal time. 0 if none has been measured.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Speed {
    pub out_slowness: u32,
    pub in_slowness: u32,
}

fn nominal((fixed, rate): (Ms, u64), bytes: Bytes) -> Ms {
    fixed + bytes.0 / rate
}

/// It is twice the `last` at most, so that one process that is stopped half-way stretches no turn far.
fn slowness(way: (Ms, u64), bytes: Bytes, took: Ms, last: u32) -> u32 {
    let most = if last == 0 { u32::MAX } else { last.saturating_mul(2) };
    let slowness = took.saturating_mul(WHOLE.into()).div_ceil(nominal(way, bytes));
    slowness.try_into().unwrap_or(u32::MAX).clamp(1, most)
}

impl Speed {
    pub fn note_out(&mut self, bytes: Bytes, took: Ms) {
        self.out_slowness = slowness(NOMINAL_OUT, bytes, took, self.out_slowness);
    }

    pub fn note_in(&mut self, bytes: Bytes, took: Ms) {
        self.in_slowness = slowness(NOMINAL_IN, bytes, took, self.in_slowness);
    }

    /// The time to swap `bytes` out and in again.
    pub fn round_trip(self, bytes: Bytes) -> Ms {
        let time = |way, slowness: u32| {
            let slowness = if slowness == 0 { WHOLE } else { slowness.min(MAX_SLOWNESS) };
            nominal(way, bytes) * Ms::from(slowness) / Ms::from(WHOLE)
        };
        time(NOMINAL_OUT, self.out_slowness) + time(NOMINAL_IN, self.in_slowness)
    }
}
