//! What a new context costs.

use crate::Status;
use crate::gpu::Gpu;
use crate::memory::hidden::{self, Reading};
use crate::memory::ledger::{Charge, Listing};
use crate::memory::records::{ContextId, Records};
use crate::memory::{admission, calls, card, lock};
use crate::nvml::{self, Listed};
use crate::session::Session;
use gpufrac_driver::cuda::*;
use gpufrac_policy::Bytes;
use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::Relaxed;

/// What contexts are known to cost, from the smallest GPUs to the largest. An estimate outside
/// this has been spoiled by a neighbour.
const CONTEXT_BYTES: RangeInclusive<u64> = 64 << 20..=640 << 20;
/// What the card loses to a context beyond NVML's figure: 8.8 MiB on an H100. The first is charged
/// when a neighbour spoils the measurement.
const OVERHEAD_BYTES: RangeInclusive<u64> = 9 << 20..=64 << 20;

/// The card as NVML sees it.
struct Survey {
    processes: Option<Vec<Listed>>,
    reading: Reading,
    /// The card's use stood still while the list was read, so the two can be compared.
    is_steady: bool,
}

impl Survey {
    fn new(gpu: &Gpu) -> Self {
        let device = hidden::nvml_device(gpu);
        let used_bytes = || device.and_then(nvml::Device::used_bytes);
        let (earlier_bytes, processes) = (used_bytes(), device.and_then(nvml::Device::processes));
        let reading = Reading::new(gpu, used_bytes());
        Self { processes, is_steady: reading.card_bytes == earlier_bytes, reading }
    }

    fn listed_bytes(&self) -> u64 {
        self.processes
            .iter()
            .flatten()
            .filter_map(|process| process.bytes)
            .fold(0, u64::saturating_add)
    }

    fn lost_since(&self, before: &Self) -> Option<u64> {
        self.reading.card_bytes?.checked_sub(before.reading.card_bytes?)
    }
}

/// Makes a context with `pass` and charges for it. If it doesn't fit it is undone and refused,
/// unless it is all that the tenant has: a program can then at least learn that it has no memory.
pub fn open(
    session: &'static Session,
    device: CUdevice,
    is_primary: bool,
    pass: impl FnOnce() -> Status<CUcontext>,
    undo: impl FnOnce(CUcontext) -> Status,
) -> Status {
    // Before the helper thread starts, so that at exit it is stopped before NVML is torn down.
    nvml::load();
    let gpu = session.gpu(device)?;
    let ledger = &gpu.ledger;
    let is_first = |paid, wanted| gpu.member.is_first_past_quota(Bytes(paid), Bytes(wanted));
    hidden::settle(session, gpu);
    let usual_bytes = Some(gpu.member.usual_context().0).filter(|it| CONTEXT_BYTES.contains(it));
    let expected_bytes =
        usual_bytes.unwrap_or(ledger.context_bytes.load(Relaxed).max(*CONTEXT_BYTES.start()));
    let mut claim = Charge::empty(gpu, Listing::Unlisted);
    if admission::is_enforced(gpu)
        && claim.try_add(expected_bytes).is_err()
        && !is_first(0, expected_bytes)
        && let Err(refused) = admission::admit(session, &mut claim, expected_bytes, expected_bytes)
    {
        // Another thread may have just made, and paid for, the very context that is wanted.
        let is_there = is_primary && lock(&session.memory.records).primary(gpu).is_some();
        return if is_there { pass().map(drop) } else { Err(refused) };
    }
    // One byte keeps a user's grant set aside until the context has been charged.
    let mut place = Charge::empty(gpu, Listing::Unlisted);
    if claim.bytes() == 0 && gpu.member.roster_snapshot().tenant().user.is_some() {
        admission::admit(session, &mut place, 1, expected_bytes)?;
    }
    let before = Survey::new(gpu);
    ledger.hidden.note_earlier(before.processes.as_deref());
    let context =
        pass().inspect_err(|&error| card::report_unsized(session, gpu, claim.bytes(), error))?;
    let handle = context as u64;
    {
        let mut records = lock(&session.memory.records);
        match records.context(handle).filter(|_| is_primary) {
            // Another thread has made it, and will pay for it.
            Some(known) => {
                known.is_primary = true;
                return Ok(());
            }
            None => _ = records.add_context(gpu, handle, is_primary),
        }
    }

    let after = Survey::new(gpu);
    let about =
        |lost: u64| lost.saturating_sub(*OVERHEAD_BYTES.end())..=lost + OVERHEAD_BYTES.end();
    ledger.hidden.note_arrival(after.processes.as_deref(), after.lost_since(&before).map(about));
    // The claim becomes the charge without a gap, in which a sibling could take the room.
    let listed_claim = claim.split_off(*OVERHEAD_BYTES.start());
    let (listed_claim_bytes, mut unlisted) = (listed_claim.bytes(), claim);
    hidden::take_over(listed_claim);
    let growth = hidden::growth_since(session, gpu, &before.reading, || {
        let claimed_bytes = listed_claim_bytes + unlisted.bytes();
        let measured = estimate(gpu, context, &before.reading, &after.reading, claimed_bytes);
        measured.max(usual_bytes.unwrap_or(0)) - OVERHEAD_BYTES.start()
    });
    let is_exact = growth.estimate.is_none();
    let mut first_stack_bytes = None;
    if is_exact {
        unlisted.set(overhead(gpu, &before, &after));
    } else {
        unlisted.set(*OVERHEAD_BYTES.start());
        hidden::withdraw(gpu, listed_claim_bytes);
        first_stack_bytes = calls::in_context(context, || calls::limit(CU_LIMIT_STACK_SIZE));
    }
    let (overhead_bytes, cost) = (unlisted.bytes(), growth.bytes + unlisted.bytes());
    ledger.context_bytes.store(cost.min(*CONTEXT_BYTES.end()), Relaxed);
    let mut records = lock(&session.memory.records);
    if let Some(known) = records.context(handle) {
        known.overhead = Some(unlisted);
        known.estimates.extend(growth.estimate.map(|estimate| (handle, estimate)));
        known.first_stack_bytes = first_stack_bytes;
    }
    let is_only = records.contexts.iter().filter(|it| it.gpu.device == device).count() == 1;
    drop((records, place));
    // The least, so that a context is never refused for what a larger one cost.
    if is_exact
        && is_only
        && CONTEXT_BYTES.contains(&cost)
        && usual_bytes.is_none_or(|it| cost < it)
    {
        gpu.member.note_context(Bytes(cost));
    }
    if is_only && is_first(cost.max(ledger.hidden.bytes() + overhead_bytes), 0) {
        return Ok(());
    }
    admission::ratify(session, gpu, cost).inspect_err(|_| _ = undo(context))
}

/// Records a context that came by no hook. A primary one does, when it is used after a reset.
#[cold]
pub fn adopt(records: &mut Records, gpu: &'static Gpu, handle: u64) -> ContextId {
    let (ledger, is_primary) = (&gpu.ledger, records.primary(gpu).is_none());
    let context = records.add_context(gpu, handle, is_primary);
    let bytes = if ledger.hidden.is_blind() {
        ledger.context_bytes.load(Relaxed)
    } else {
        *OVERHEAD_BYTES.start()
    };
    context.overhead = Some(Charge::forced(gpu, Listing::Unlisted, bytes));
    ledger.hidden.mark_stale();
    context.id
}

fn overhead(gpu: &Gpu, before: &Survey, after: &Survey) -> u64 {
    let own = |survey: &Survey| gpu.ledger.hidden.figure_in(survey.processes.as_ref()?);
    let grown = own(after).unwrap_or(0).saturating_sub(own(before).unwrap_or(0));
    let is_undisturbed = before.is_steady
        && after.is_steady
        && grown > 0
        && after.listed_bytes() == before.listed_bytes() + grown;
    let measured = after.lost_since(before).and_then(|lost| lost.checked_sub(grown));
    measured
        .filter(|bytes| is_undisturbed && (*bytes == 0 || OVERHEAD_BYTES.contains(bytes)))
        .unwrap_or(*OVERHEAD_BYTES.start())
}

/// The first plausible one of: what the card lost meanwhile, what it has lost that nobody is
/// charged for, and the most that a context costs.
fn estimate(
    gpu: &Gpu,
    context: CUcontext,
    before: &Reading,
    after: &Reading,
    claimed_bytes: u64,
) -> u64 {
    let now = Reading::new(gpu, calls::in_context(context, calls::card_used_bytes));
    [after.unexplained_since(before), now.unexplained(claimed_bytes)]
        .into_iter()
        .flatten()
        .find(|bytes| CONTEXT_BYTES.contains(bytes))
        .unwrap_or(*CONTEXT_BYTES.end())
}
