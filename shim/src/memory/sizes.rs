//! The sizes in which the driver takes memory.

use std::ops::RangeInclusive;

/// The unit in which the driver takes memory from the card.
pub const PAGE_BYTES: u64 = 2 << 20;
/// Blocks up to this size share pages. Larger ones have pages to themselves.
pub const SMALL_BYTES: u64 = 1 << 20;
/// What contexts are known to cost, from the smallest GPUs to the largest. An estimate outside
/// this has been spoiled by a neighbour.
pub const CONTEXT_BYTES: RangeInclusive<u64> = 64 << 20..=640 << 20;
/// What the card loses to a context beyond NVML's figure: 8.8 MiB on an H100. The first is charged
/// when a neighbour spoils the measurement.
pub const OVERHEAD_BYTES: RangeInclusive<u64> = 9 << 20..=64 << 20;

/// Saturates, so that an absurd request stays absurd.
#[inline]
pub fn round_up(bytes: u64, unit: u64) -> u64 {
    bytes.checked_next_multiple_of(unit).unwrap_or(u64::MAX)
}
