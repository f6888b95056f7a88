//! Memory that passes no allocation hook: contexts, code, local memory and the driver's own objects.
//!
//! It is NVML's figure for this process, less what the charges explain. Where NVML has no figure,
//! it is estimated from what the card loses during the calls that are known to take some.

mod growth;
mod identity;

pub use growth::{Reading, growth_since, watch};
pub use identity::{listed_bytes, nvml_device};

use super::ledger::Charge;
use super::{admission, contexts, lock, outsiders};
use crate::gpu::Gpu;
use crate::nvml::Listed;
use crate::session::Session;
use gpufrac_policy::Bytes;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

/// A sample takes up to 0.5 ms, so this is a fortieth of one percent of a core.
const SAMPLE_PERIOD: Duration = Duration::from_secs(2);
/// Samples that a thread takes in the hope of one during which no other thread allocates.
const ATTEMPTS: usize = 3;

const FRESH: u8 = 0;
const STALE: u8 = 1;
const SAMPLING: u8 = 2;

#[derive(Default)]
pub struct Hidden {
    freshness: AtomicU8,
    /// Something has been unloaded or destroyed since the last exact sample.
    may_fall: AtomicBool,
    nvml: identity::Access,
    /// This process in NVML's lists. `None` if it couldn't be told from the others.
    pub pid: OnceLock<Option<u32>>,
    /// Some of what is hidden has been charged by estimate since the last exact sample.
    has_estimates: AtomicBool,
    level: Mutex<Level>,
}

#[derive(Default)]
struct Level {
    bytes: u64,
    /// What contexts and modules were seen to take. Only an unload or a destroy lowers it, so a
    /// wrong reading can't give the quota back.
    floor_bytes: u64,
    /// A page that a call may have taken unseen.
    doubt: Option<Charge>,
    changes: u64,
    next_sample: Option<Instant>,
}

impl Level {
    fn set(&mut self, gpu: &Gpu, bytes: u64) {
        if bytes > self.bytes {
            gpu.member.charge(Bytes(bytes - self.bytes));
        } else {
            gpu.member.release(Bytes(self.bytes - bytes));
        }
        self.changes += u64::from(bytes != self.bytes);
        (self.bytes, self.floor_bytes) = (bytes, self.floor_bytes.min(bytes));
    }

    fn raise_floor(&mut self, bytes: u64) {
        self.floor_bytes = self.bytes.min(self.floor_bytes + bytes);
    }
}

impl Hidden {
    /// Has it counted before the next allocation is granted.
    #[inline]
    pub fn mark_stale(&self) {
        self.freshness.store(STALE, Relaxed);
    }

    /// Has it counted before the next refusal or query.
    pub fn mark_shrunk(&self) {
        self.may_fall.store(true, SeqCst);
    }

    pub fn bytes(&self) -> u64 {
        lock(&self.level).bytes
    }
}

/// Counts `claim` as hidden memory from here on, so that no sibling can take its room before a
/// sample has said how much has really arrived.
pub fn take_over(claim: Charge) {
    let mut level = lock(&claim.gpu().ledger.hidden.level);
    level.bytes += claim.into_listed_bytes();
    level.changes += 1;
}

/// For a shared page that the records say is empty. Arrays have no address, so the driver may have
/// kept it for one. It stays charged until a sample has said.
pub fn release_page(page: Charge) {
    let hidden = &page.gpu().ledger.hidden;
    if !hidden.is_blind() {
        take_over(page);
    }
    hidden.mark_stale();
}

/// Undoes [`take_over`].
pub fn withdraw(gpu: &Gpu, bytes: u64) {
    let mut level = lock(&gpu.ledger.hidden.level);
    let left_bytes = level.bytes.saturating_sub(bytes);
    level.set(gpu, left_bytes);
}

/// The process has no context left on `gpu`, so it has nothing hidden there.
pub fn clear(gpu: &Gpu) {
    let mut level = lock(&gpu.ledger.hidden.level);
    level.set(gpu, 0);
    level.doubt = None;
}

struct Sample {
    processes: Vec<Listed>,
    /// Whether it gave the hidden bytes exactly, or only their least. `None` if it had no figure.
    is_exact: Option<bool>,
}

fn sample(session: &'static Session, gpu: &'static Gpu) -> Option<Sample> {
    let (ledger, hidden) = (&gpu.ledger, &gpu.ledger.hidden);
    let device = nvml_device(gpu)?;
    admission::reread(session, gpu);
    let may_fall = hidden.may_fall.swap(false, SeqCst);
    let explained = || {
        let level = lock(&hidden.level);
        let unlisted_bytes = ledger.unlisted_bytes.load(SeqCst);
        (gpu.member.held().0.saturating_sub(level.bytes + unlisted_bytes), level.changes)
    };
    let ((before, processes, gained_bytes, after), is_quiet) =
        session.memory.activity.quiet_during(|| {
            let gained_before = ledger.gained_bytes.load(SeqCst);
            let (before, processes) = (explained(), device.processes());
            admission::reread(session, gpu);
            let gained_bytes = ledger.gained_bytes.load(SeqCst).wrapping_sub(gained_before);
            (before, processes, gained_bytes, explained())
        });
    let figure = processes.as_ref().and_then(|processes| hidden.figure_in(processes));
    let is_exact = figure.filter(|&figure| figure <= gpu.card.0).map(|figure| {
        let least = figure.saturating_sub(before.0.saturating_add(gained_bytes));
        let mut level = lock(&hidden.level);
        let is_exact = is_quiet && gained_bytes == 0 && before == after && level.changes == after.1;
        let floor = match (is_exact, may_fall) {
            (true, true) => 0,
            (true, false) => level.floor_bytes,
            (false, _) => level.bytes,
        };
        level.set(gpu, least.max(floor));
        level.doubt.take_if(|_| is_exact);
        is_exact
    });
    if may_fall && is_exact != Some(true) {
        hidden.mark_shrunk();
    }
    Some(Sample { processes: processes?, is_exact })
}

/// Samples now. Returns whether NVML had a figure.
fn count(session: &'static Session, gpu: &'static Gpu) -> bool {
    if gpu.ledger.hidden.is_blind() {
        return false;
    }
    for attempt in 0..ATTEMPTS {
        match sample(session, gpu).and_then(|sample| sample.is_exact) {
            Some(true) => break,
            Some(false) => {}
            None => return attempt > 0,
        }
    }
    true
}

/// Counts what is known to have arrived since the last sample. One load if nothing has.
#[inline]
pub fn settle(session: &'static Session, gpu: &'static Gpu) {
    if gpu.ledger.hidden.freshness.load(Relaxed) != FRESH {
        settle_now(session, gpu);
    }
}

#[cold]
fn settle_now(session: &'static Session, gpu: &'static Gpu) {
    // Not fresh until it's done, so that no other thread's allocation slips in first.
    let freshness = &gpu.ledger.hidden.freshness;
    freshness.store(SAMPLING, SeqCst);
    if !count(session, gpu) {
        contexts::estimate_stacks(session, gpu);
    }
    _ = freshness.compare_exchange(SAMPLING, FRESH, SeqCst, SeqCst);
}

/// Samples if something has been unloaded or destroyed, or a page is in doubt.
pub fn look_before_query(session: &'static Session, gpu: &'static Gpu) {
    let hidden = &gpu.ledger.hidden;
    if hidden.may_fall.load(SeqCst) || lock(&hidden.level).doubt.is_some() {
        count(session, gpu);
    }
}

/// Samples if the charge could be too high for any reason.
pub fn look_for_less(session: &'static Session, gpu: &'static Gpu) {
    if Some(lock(&gpu.ledger.hidden.level)).is_some_and(|at| at.bytes > at.floor_bytes) {
        count(session, gpu);
    } else {
        look_before_query(session, gpu);
    }
}

/// Samples if it's time, and returns when it next will be.
pub fn tick(session: &'static Session, gpu: &'static Gpu, now: Instant) -> Instant {
    let hidden = &gpu.ledger.hidden;
    let due = *lock(&hidden.level).next_sample.get_or_insert(now + SAMPLE_PERIOD / 2);
    if now < due {
        return due;
    }
    lock(&hidden.level).next_sample = Some(now + SAMPLE_PERIOD);
    identity::try_again(gpu);
    let sample = sample(session, gpu);
    if let Some(sample) = &sample {
        outsiders::look(session, gpu, &sample.processes);
        if sample.is_exact == Some(true) && hidden.has_estimates.swap(false, SeqCst) {
            replace_estimates(session, gpu);
        }
    }
    // A thread that is about to allocate can do better: it has a context, and isn't allocating yet.
    if hidden.is_blind() || sample.is_some_and(|sample| sample.is_exact == Some(false)) {
        hidden.mark_stale();
    }
    now + SAMPLE_PERIOD
}

/// NVML is answering again. A neighbour may have spoiled any estimate made while it wasn't.
fn replace_estimates(session: &'static Session, gpu: &'static Gpu) {
    let estimates = growth::give_up_estimates(session, gpu);
    let estimated_bytes: u64 = estimates.iter().map(Charge::bytes).sum();
    estimates.into_iter().for_each(take_over);
    // Otherwise the estimates still stand, and a floor under them would keep them for good.
    if sample(session, gpu).is_some_and(|sample| sample.is_exact == Some(true)) {
        lock(&gpu.ledger.hidden.level).raise_floor(estimated_bytes);
    }
}

/// Something has been unloaded or destroyed: gives its bytes back at once, for siblings to see.
pub fn give_back(session: &'static Session, gpu: &'static Gpu) {
    gpu.ledger.hidden.mark_shrunk();
    count(session, gpu);
}
