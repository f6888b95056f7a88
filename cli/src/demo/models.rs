//! The demo's swappable tenants: two models that don't fit together, and answer in turn.

use anyhow::{Result, ensure};
use gpufrac_bench::load::Load;
use gpufrac_policy::Bytes;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

pub const NAMES: [&str; 2] = ["chat", "images"];
/// Small enough to be swapped in a second or so, at the driver's ordinary rates.
pub const QUOTA: Bytes = Bytes::mib(3 * 1024);
/// What the fixed tenants leave them.
pub const ROOM: Bytes = Bytes::mib(4 * 1024);
const PAGE_BYTES: usize = 2 << 20;

/// Has each fill its quota, and then each read its data back. Returns how long the answers took.
///
/// These calls wait for swaps. It leaves out the rest of them once it `is_cancelled`.
pub fn converse(loads: &mut [Load], is_cancelled: &AtomicBool) -> Result<String> {
    let is_wanted = |_: &(&mut Load, &str)| !is_cancelled.load(Relaxed);
    for (load, name) in loads.iter_mut().zip(NAMES).take_while(is_wanted) {
        let context = load.ready()?.memory;
        let context_bytes = context.total_bytes.saturating_sub(context.free_bytes);
        let bytes =
            usize::try_from(QUOTA.0)?.saturating_sub(context_bytes) / PAGE_BYTES * PAGE_BYTES;
        ensure!(!load.fill(bytes, 1)?.refused, "{name} got CUDA_ERROR_OUT_OF_MEMORY");
        load.write_pattern()?;
    }
    let mut answers = Vec::new();
    for (load, name) in loads.iter_mut().zip(NAMES).take_while(is_wanted) {
        let asked_at = Instant::now();
        ensure!(load.has_pattern()?, "{name} lost its data");
        answers.push(format!("{name} in {:.1} s", asked_at.elapsed().as_secs_f64()));
    }
    Ok(format!("answered with data intact: {}", answers.join(", then ")))
}
