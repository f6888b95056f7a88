//! What one call added to the hidden memory.

use super::{count, settle};
use crate::Status;
use crate::gpu::Gpu;
use crate::memory::ledger::{Charge, Listing};
use crate::memory::{PAGE_BYTES, admission, calls, lock};
use crate::session::Session;
use std::sync::atomic::Ordering::SeqCst;

/// Hidden memory that a call took. It is charged already.
#[derive(Default)]
pub struct Growth {
    pub bytes: u64,
    /// Where NVML had no figure. To be kept for as long as what the call made.
    pub estimate: Option<Charge>,
}

/// The card and the charges at one moment.
pub struct Reading {
    pub card_bytes: Option<u64>,
    own_bytes: u64,
    table_bytes: u64,
    hidden_bytes: u64,
}

impl Reading {
    pub fn new(gpu: &Gpu, card_bytes: Option<u64>) -> Self {
        let hidden_bytes = gpu.ledger.hidden.bytes();
        let own_bytes = gpu.member.held().0.saturating_sub(hidden_bytes);
        Self { card_bytes, own_bytes, table_bytes: gpu.member.held_by_all().0, hidden_bytes }
    }

    /// What the card has lost since `before`, beyond this process's new charges.
    fn surplus_since(&self, before: &Self) -> Option<i128> {
        let lost = i128::from(self.card_bytes?) - i128::from(before.card_bytes?);
        Some(lost - (i128::from(self.own_bytes) - i128::from(before.own_bytes)))
    }

    /// The same, but nothing that a neighbour has been charged for meanwhile.
    pub fn unexplained_since(&self, before: &Self) -> Option<u64> {
        let others = |at: &Self| i128::from(at.table_bytes) - i128::from(at.own_bytes);
        let surplus = self.surplus_since(before)? - (others(self) - others(before)).max(0);
        Some(surplus.try_into().unwrap_or(0))
    }

    /// What the card has lost that nobody is charged for, but by a claim of `claimed_bytes`.
    pub fn unexplained(&self, claimed_bytes: u64) -> Option<u64> {
        Some(self.card_bytes?.saturating_sub(self.table_bytes.saturating_sub(claimed_bytes)))
    }
}

/// Charges what has arrived since `before`: by NVML's figure, or else by `estimate`.
pub fn growth_since(
    session: &'static Session,
    gpu: &'static Gpu,
    before: &Reading,
    estimate: impl FnOnce() -> u64,
) -> Growth {
    if !count(session, gpu) {
        let bytes = estimate();
        gpu.ledger.hidden.has_estimates.store(true, SeqCst);
        gpu.ledger.hidden.mark_stale();
        return Growth { bytes, estimate: Some(Charge::forced(gpu, Listing::Listed, bytes)) };
    }
    let mut level = lock(&gpu.ledger.hidden.level);
    let bytes = level.bytes.saturating_sub(before.hidden_bytes);
    level.raise_floor(bytes);
    Growth { bytes, estimate: None }
}

/// Charges whatever `call` takes from `gpu`, which is the current context's, beyond its own charges.
pub fn watch(
    session: &'static Session,
    gpu: &'static Gpu,
    call: impl FnOnce() -> Status,
) -> Status<Growth> {
    settle(session, gpu);
    let before = Reading::new(gpu, calls::card_used_bytes());
    call()?;
    let after = Reading::new(gpu, calls::card_used_bytes());
    // Asking the card is a hundred times cheaper than asking NVML, and most calls take nothing.
    if after.surplus_since(&before) == Some(0) && allow_for_neighbours(gpu, &before) {
        return Ok(Growth::default());
    }
    Ok(growth_since(session, gpu, &before, || {
        allow_for_neighbours(gpu, &before);
        after.unexplained_since(&before).unwrap_or(0)
    }))
}

/// A neighbour's free may have hidden what a call took, which is most often one page. So one stays
/// charged until the next exact sample. False if the quota has no room for it.
fn allow_for_neighbours(gpu: &'static Gpu, before: &Reading) -> bool {
    let hidden = &gpu.ledger.hidden;
    let is_shared =
        before.table_bytes > before.own_bytes + before.hidden_bytes || gpu.ledger.has_outsiders();
    if !is_shared || hidden.is_blind_for_good() {
        return true;
    }
    let mut level = lock(&hidden.level);
    // A sample that is under way may have come too early to see it.
    level.changes += 1;
    let mut page = Charge::empty(gpu, Listing::Unlisted);
    if level.doubt.is_none() && page.try_add(PAGE_BYTES).is_ok() {
        level.doubt = Some(page);
    }
    level.doubt.is_some()
}

impl Growth {
    /// An error means that it passed the quota.
    pub fn ratify(&self, session: &'static Session, gpu: &'static Gpu) -> Status {
        if self.bytes == 0 { Ok(()) } else { admission::ratify(session, gpu, self.bytes) }
    }
}

/// Takes out every estimate on `gpu`.
pub(super) fn give_up_estimates(session: &Session, gpu: &Gpu) -> Vec<Charge> {
    let contexts = &mut lock(&session.memory.records).contexts;
    let ours = contexts.iter_mut().filter(|context| context.gpu.device == gpu.device);
    ours.flat_map(|context| context.estimates.drain(..)).map(|(_, estimate)| estimate).collect()
}
