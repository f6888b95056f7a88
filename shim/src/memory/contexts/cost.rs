//! What a new context costs, and which of NVML's processes it shows this one to be.

use crate::Status;
use crate::gpu::Gpu;
use crate::memory::hidden::{self, Reading};
use crate::memory::ledger::{Charge, Listing};
use crate::memory::records::{ContextId, Records};
use crate::memory::{admission, calls, lock};
use crate::nvml::{self, Listed};
use crate::session::Session;
use gpufrac_driver::cuda::*;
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
    processes: Vec<Listed>,
    reading: Reading,
}

impl Survey {
    fn new(gpu: &Gpu) -> Self {
        let device = hidden::nvml_device(gpu);
        let processes = device.and_then(nvml::Device::processes).unwrap_or_default();
        Self { processes, reading: Reading::new(gpu, device.and_then(nvml::Device::used_bytes)) }
    }

    fn listed_bytes(&self) -> u64 {
        self.processes.iter().filter_map(|process| process.bytes).fold(0, u64::saturating_add)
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
    let tenant_bytes = || {
        gpu.member.reclaim_dead();
        gpu.member.used_and_free().0.0
    };
    hidden::settle(session, gpu);
    let mut claim = Charge::empty(gpu, Listing::Unlisted);
    let expected_bytes = ledger.context_bytes.load(Relaxed).max(*CONTEXT_BYTES.start());
    if tenant_bytes() > 0
        && admission::is_enforced(gpu)
        && let Err(refused) = admission::admit(session, &mut claim, expected_bytes, expected_bytes)
    {
        // Another thread may have just made, and paid for, the very context that is wanted.
        let is_there = is_primary && lock(&session.memory.records).primary(gpu).is_some();
        return if is_there { pass().map(drop) } else { Err(refused) };
    }
    // One byte keeps a user's grant set aside until the context has been charged.
    let mut place = Charge::empty(gpu, Listing::Unlisted);
    if gpu.member.standing().tenant().user.is_some() {
        admission::admit(session, &mut place, 1, expected_bytes)?;
    }
    let before = Survey::new(gpu);
    ledger.hidden.earlier_pids.get_or_init(|| before.processes.iter().map(|it| it.pid).collect());
    let context = pass()?;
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
    drop(claim);
    ledger.hidden.pid.get_or_init(|| identify(gpu, &before, &after));
    let growth = hidden::growth_since(session, gpu, &before.reading, || {
        estimate(gpu, context, &before.reading, &after.reading)
    });
    let (overhead_bytes, first_stack_bytes) = match growth.estimate {
        None => (overhead(gpu, &before, &after), None),
        Some(_) => (0, calls::in_context(context, || calls::limit(CU_LIMIT_STACK_SIZE))),
    };
    let cost = growth.bytes + overhead_bytes;
    ledger.context_bytes.store(cost.min(*CONTEXT_BYTES.end()), Relaxed);
    if let Some(known) = lock(&session.memory.records).context(handle) {
        known.overhead = Some(Charge::forced(gpu, Listing::Unlisted, overhead_bytes));
        known.estimates.extend(growth.estimate.map(|estimate| (handle, estimate)));
        known.first_stack_bytes = first_stack_bytes;
    }
    drop(place);
    if tenant_bytes() <= cost.max(ledger.hidden.bytes() + overhead_bytes)
        && lock(&session.memory.records)
            .contexts
            .iter()
            .filter(|it| it.gpu.device == device)
            .count()
            == 1
    {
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

/// This process's PID as NVML gives it. Older drivers give the host's, so in a container we are
/// the one newcomer, provided that its figure is about what the card lost.
fn identify(gpu: &Gpu, before: &Survey, after: &Survey) -> Option<u32> {
    let earlier = gpu.ledger.hidden.earlier_pids.get()?;
    let newcomers: Vec<_> =
        after.processes.iter().filter(|it| !earlier.contains(&it.pid)).collect();
    let own_pid = std::process::id();
    let has_figure = |process: &Listed| process.pid == own_pid && process.bytes.is_some();
    let is_listed_once = after.processes.iter().filter(|it| it.pid == own_pid).count() == 1;
    match newcomers[..] {
        _ if is_listed_once && newcomers.iter().copied().any(has_figure) => Some(own_pid),
        [] if is_listed_once && after.processes.iter().any(has_figure) => Some(own_pid),
        [only] => {
            let (bytes, lost_bytes) = (only.bytes?, after.lost_since(before)?);
            (bytes.abs_diff(lost_bytes) <= *OVERHEAD_BYTES.end()).then_some(only.pid)
        }
        _ => None,
    }
}

fn overhead(gpu: &Gpu, before: &Survey, after: &Survey) -> u64 {
    let own = |survey: &Survey| gpu.ledger.hidden.figure_in(&survey.processes).unwrap_or(0);
    let grown = own(after).saturating_sub(own(before));
    let is_undisturbed = grown > 0 && after.listed_bytes() == before.listed_bytes() + grown;
    let measured = after.lost_since(before).and_then(|lost| lost.checked_sub(grown));
    measured
        .filter(|bytes| is_undisturbed && (*bytes == 0 || OVERHEAD_BYTES.contains(bytes)))
        .unwrap_or(*OVERHEAD_BYTES.start())
}

/// The first plausible one of: what the card lost meanwhile, what it has lost that nobody is
/// charged for, and the most that a context costs.
fn estimate(gpu: &Gpu, context: CUcontext, before: &Reading, after: &Reading) -> u64 {
    let now = Reading::new(gpu, calls::in_context(context, calls::card_used_bytes));
    [after.unexplained_since(before), now.unexplained()]
        .into_iter()
        .flatten()
        .find(|bytes| CONTEXT_BYTES.contains(bytes))
        .unwrap_or(*CONTEXT_BYTES.end())
}
