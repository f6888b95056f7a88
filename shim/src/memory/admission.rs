//! Saying yes or no to a request, and what is tried before saying no.

use super::calls;
use super::gpu::{Charge, GpuMemory, GpuRef};
use super::implicit::{self, Growth};
use super::records::Memory;
use crate::Status;
use crate::swap::report;
use crate::swap::shortfall::{self, Need};
use gpufrac_driver::cuda::*;
use gpufrac_policy::{Bytes, Source};
use gpufrac_table::{OverQuota, Refusal};
use std::sync::atomic::Ordering::Relaxed;

/// Refusals after the first that are logged, at `debug`.
const MAX_LOGGED: u64 = 20;

/// Adds `bytes` to `claim`, or refuses the program's request for `request_bytes`.
#[inline]
pub fn admit(memory: &Memory, claim: &mut Charge, bytes: u64, request_bytes: u64) -> Status {
    claim.try_add(bytes).or_else(|_| admit_slow(memory, claim, bytes, request_bytes))
}

#[cold]
pub fn admit_slow(memory: &Memory, claim: &mut Charge, bytes: u64, request_bytes: u64) -> Status {
    let gpu = claim.gpu();
    if let Err(refusal) = with_reclaim(memory, gpu, bytes, || claim.try_add(bytes)) {
        let goal = refusal.used.saturating_add(Bytes(bytes));
        if refusal.is_card_full && shortfall::defer(gpu.gpu, Need::Exactly(goal)) {
            return Err(CUDA_ERROR_OUT_OF_MEMORY);
        }
        refuse(gpu, request_bytes, refusal)?;
        // Only observed. No card holds more than its size, and sums must not overflow.
        claim.set(claim.bytes() + bytes.min(gpu.card.0));
    }
    Ok(())
}

/// For `grown_bytes` that could only be measured once taken, and are charged by now. An error
/// means that they passed the quota, and the caller should give them back.
#[cold]
pub fn check_after(memory: &Memory, gpu: GpuRef, grown_bytes: u64) -> Status {
    // The card has found room for them, so only a quota can object.
    let check = || {
        gpu.member.reserve(Bytes(0)).or_else(|it| if it.is_card_full { Ok(()) } else { Err(it) })
    };
    check().or_else(|_| with_reclaim(memory, gpu, 0, check)).or_else(|refusal| {
        let used = refusal.used.saturating_sub(Bytes(grown_bytes));
        refuse(gpu, grown_bytes, OverQuota { used, ..refusal })
    })
}

/// Likewise for implicit memory, which a call may not have added to.
pub fn check_growth(memory: &Memory, gpu: GpuRef, growth: &Growth) -> Status {
    if growth.bytes == 0 { Ok(()) } else { check_after(memory, gpu, growth.bytes) }
}

/// Runs `attempt` on fresh figures, and again if idle pool memory could make up the shortfall: the
/// driver too empties pools before it calls a card full.
fn with_reclaim(
    memory: &Memory,
    gpu: GpuRef,
    bytes: u64,
    mut attempt: impl FnMut() -> Result<(), OverQuota>,
) -> Result<(), OverQuota> {
    memory.reread(gpu);
    implicit::refresh_before_refusal(memory, gpu);
    attempt().or_else(|refusal| {
        let short_bytes = refusal.used.0.saturating_add(bytes).saturating_sub(refusal.quota.0);
        let has_trimmed = gpu.is_enforced() && memory.pools.trim_idle(gpu, short_bytes);
        if has_trimmed { attempt() } else { Err(refusal) }
    })
}

/// Counts and reports a refusal. In `observe` mode that is all it does.
#[cold]
fn refuse(gpu: &GpuMemory, request_bytes: u64, refusal: OverQuota) -> Status {
    let is_enforced = gpu.is_enforced() || refusal.is_card_full;
    if is_enforced {
        // After a fault, "out of memory" would have a framework free its cache and try again.
        calls::check_health()?;
    }
    let OverQuota { cause, used, quota: limit, .. } = refusal;
    gpu.member.note_refusal(Refusal { cause, requested: Bytes(request_bytes), used, limit });
    let earlier = gpu.refusals.fetch_add(1, Relaxed);
    if earlier <= MAX_LOGGED && !gpu.is_left_alone() {
        let line = format!(
            "tenant {} {} {}",
            gpu.member.roster_snapshot().tenant().name,
            if is_enforced { "was refused" } else { "would have been refused" },
            explain(gpu, Bytes(request_bytes), refusal),
        );
        if earlier == 0 { log!(Warn, "{line}") } else { log!(Debug, "{line}") }
    }
    if is_enforced { Err(CUDA_ERROR_OUT_OF_MEMORY) } else { Ok(()) }
}

fn explain(
    gpu: &GpuMemory,
    request: Bytes,
    OverQuota { used, quota, cause, shortage, is_card_full }: OverQuota,
) -> String {
    let id = &gpu.id;
    if let Some(shortage) = shortage {
        return format!(
            "a place on {id}: {shortage}; `gpufrac pick` names a GPU with room, and \
             `gpufrac run --wait --memory SIZE` queues for one"
        );
    }
    if is_card_full {
        let (free, holders) = (quota.saturating_sub(used), report::holders(gpu, None));
        return format!(
            "{request} on {id}: its quota has room, but the card has only {free} for it; {holders}"
        );
    }
    let unset = "which is all that the card and its grants leave";
    let source = match (cause.source(), gpu.member.roster_snapshot().tenant().name.slurm_job()) {
        (Some(Source::Grant), Some(_)) => "set by the job's shards".into(),
        (source, _) => source.map_or(unset.into(), |source| format!("set by {source}")),
    };
    format!("{request} on {id}: it uses {used} of its quota of {quota}, {source}")
}
