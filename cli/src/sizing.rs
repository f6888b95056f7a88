//! The room that advice leaves for a run that differs a little.

use gpufrac_policy::Bytes;

/// In percent of what was measured.
const MEMORY_MARGIN: u64 = 110;
pub const COMPUTE_MARGIN: f64 = 120.0;

pub fn memory_for(peak: Bytes) -> Bytes {
    Bytes(peak.0.saturating_mul(MEMORY_MARGIN) / 100)
}
