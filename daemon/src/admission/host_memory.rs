//! Whether the host can hold what swappable grants have beyond their cards.

use super::Request;
use anyhow::{Context, Result, ensure};
use gpufrac_host::Card;
use gpufrac_policy::placement::swappable_quota;
use gpufrac_policy::{Bytes, swap};
use std::path::Path;

/// By how much the swappable quotas exceed what the fixed ones leave them, over all `cards`.
pub(crate) fn overflow<'a>(
    cards: &[Card],
    reserve: Bytes,
    requests_on: impl Fn(&Card) -> Vec<Request<'a>>,
) -> Bytes {
    let on_card = |card: &Card| {
        let (usable, requests) = (card.memory?.saturating_sub(reserve), requests_on(card));
        let fixed = requests.iter().filter_map(|it| it.limits.fixed_quota(usable));
        let left = usable.saturating_sub(fixed.sum());
        let quotas = requests.iter().filter_map(|it| swappable_quota(&it.limits, usable, left));
        Some(quotas.sum::<Bytes>().saturating_sub(left.saturating_sub(swap::MARGIN)))
    };
    cards.iter().filter_map(on_card).sum()
}

/// Fails if the host, whose `/proc` is under `sysroot`, has less memory than `overflow`.
pub(crate) fn check_host(overflow: Bytes, sysroot: &Path) -> Result<()> {
    if overflow == Bytes(0) {
        return Ok(());
    }
    let path = sysroot.join("proc/meminfo");
    let total = read_total(&path)
        .with_context(|| format!("swapping needs the host's memory size, from {path:?}"))?;
    ensure!(
        overflow <= total,
        "the swappable grants would exceed their GPUs by {overflow}, and the host has only {total} \
         of memory to swap to"
    );
    Ok(())
}

fn read_total(meminfo: &Path) -> Result<Bytes> {
    let text = std::fs::read_to_string(meminfo)?;
    let kib = text.lines().find_map(|line| line.strip_prefix("MemTotal:")?.strip_suffix("kB"));
    let kib: u64 = kib.context("it has no MemTotal")?.trim().parse()?;
    Ok(Bytes(kib.saturating_mul(1024)))
}
