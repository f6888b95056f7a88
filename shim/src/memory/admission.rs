//! Saying yes or no to a request, and what is tried before saying no.

use super::ledger::Charge;
use super::{calls, graphs, hidden, pools, vmm};
use crate::Status;
use crate::gpu::Gpu;
use crate::session::Session;
use gpufrac_driver::cuda::CUDA_ERROR_OUT_OF_MEMORY;
use gpufrac_policy::{Bytes, Mode};
use gpufrac_table::OverQuota;
use std::sync::atomic::Ordering::Relaxed;

/// Refusals after the first that are logged, at `debug`.
const MOST_LOGGED: u64 = 20;

/// Adds `bytes` to `claim`, or refuses the program's request for `request_bytes`.
#[inline]
pub fn admit(
    session: &'static Session,
    claim: &mut Charge,
    bytes: u64,
    request_bytes: u64,
) -> Status {
    claim.try_add(bytes).or_else(|_| admit_at_last(session, claim, bytes, request_bytes))
}

#[cold]
pub fn admit_at_last(
    session: &'static Session,
    claim: &mut Charge,
    bytes: u64,
    request_bytes: u64,
) -> Status {
    let gpu = claim.gpu();
    if let Err(refusal) = with_room_made(session, gpu, bytes, || claim.try_add(bytes)) {
        refuse(gpu, request_bytes, refusal)?;
        // Only observed. No card holds more than its size, and sums must not overflow.
        claim.set(claim.bytes() + bytes.min(gpu.card.0));
    }
    Ok(())
}

/// For `grown_bytes` that could only be measured once taken, and are charged by now. An error
/// means that they passed the quota, and the caller should give them back.
#[cold]
pub fn ratify(session: &'static Session, gpu: &'static Gpu, grown_bytes: u64) -> Status {
    let check = || gpu.member.reserve(Bytes(0));
    check().or_else(|_| with_room_made(session, gpu, 0, check)).or_else(|refusal| {
        let used = refusal.used.saturating_sub(Bytes(grown_bytes));
        refuse(gpu, grown_bytes, OverQuota { used, ..refusal })
    })
}

/// Takes note of memory that has gone back to the card without a call of ours.
pub fn reread(session: &'static Session, gpu: &'static Gpu) {
    pools::reread(session, gpu);
    graphs::reread(session, gpu);
    vmm::reread(session);
}

/// Whether another process draws on the same budget.
pub fn has_rivals(gpu: &Gpu) -> bool {
    let snapshot = gpu.member.roster_snapshot();
    snapshot.tenant().members.len() > 1 || snapshot.roster().ungranted_memory.is_some()
}

pub fn is_enforced(gpu: &Gpu) -> bool {
    gpu.member.roster_snapshot().tenant().limits.mode() == Mode::Enforce
}

/// Runs `attempt` on fresh figures, and again if idle pool memory could make up the shortfall: the
/// driver too empties pools before it calls a card full.
fn with_room_made(
    session: &'static Session,
    gpu: &'static Gpu,
    bytes: u64,
    mut attempt: impl FnMut() -> Result<(), OverQuota>,
) -> Result<(), OverQuota> {
    reread(session, gpu);
    hidden::look_for_less(session, gpu);
    attempt().or_else(|refusal| {
        let short_bytes = refusal.used.0.saturating_add(bytes).saturating_sub(refusal.quota.0);
        let has_shed = is_enforced(gpu) && pools::shed(session, gpu, short_bytes);
        if has_shed { attempt() } else { Err(refusal) }
    })
}

/// Counts and reports a refusal. In `observe` mode that is all it does.
#[cold]
pub fn refuse(gpu: &Gpu, request_bytes: u64, refusal: OverQuota) -> Status {
    let is_enforced = is_enforced(gpu);
    if is_enforced {
        // After a fault, "out of memory" would have a framework free its cache and try again.
        calls::check_health()?;
    }
    gpu.member.count_refusal();
    let earlier = gpu.ledger.refusals.fetch_add(1, Relaxed);
    if earlier <= MOST_LOGGED {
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
    gpu: &Gpu,
    request: Bytes,
    OverQuota { used, quota, source, shortage }: OverQuota,
) -> String {
    let id = &gpu.id;
    if let Some(shortage) = shortage {
        return format!("a place on {id}: {shortage}; `gpufrac pick` names a GPU with room");
    }
    let source = source
        .map_or("which is all that the card and its grants leave".into(), |source| {
            format!("set by {source}")
        });
    format!("{request} on {id}: it uses {used} of its quota of {quota}, {source}")
}
