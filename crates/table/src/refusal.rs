//! Recording a refused request. The process remembers its last one. A job that is refused often
//! dies at once, so the accounts of its tenant and its subtenants keep a copy.
//!
//! | word of `last_refusal` | bits, from the lowest |
//! |---|---|
//! | first | the bytes asked for (56), the cause (8) |
//! | second | the MiB that were used (28), the limit in MiB (28), the cause again (8) |
//!
//! Version 1's scheduler keeps two rates in the same words, only to notice when one has grown. A
//! rate is below 2^30 and a cause is never 0, so that scheduler takes a refusal for a rate that has
//! not grown, and a rate is never taken for a refusal.

use crate::clock::now_ns;
use crate::encoding::nth;
use crate::layout::Account;
use crate::member::Member;
use gpufrac_policy::{Bytes, Source};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

const CAUSE_SHIFT: u32 = 56;
const MAX_BYTES: u64 = (1 << CAUSE_SHIFT) - 1;
const LIMIT_SHIFT: u32 = 28;
const MAX_MIB: u64 = (1 << LIMIT_SHIFT) - 1;

/// The limit that a request met.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RefusalCause {
    /// The tenant's quota, and where it was set.
    Quota(Source),
    /// The quota of a subtenant that the process is in.
    Subtenant,
    /// What the daemon's grants and reserve leave.
    Grants,
    /// The card is full, or too small.
    Card,
}

impl RefusalCause {
    /// A cause's code is 1 + its place here, so new ones go at the end.
    const ALL: &[Self] = &[
        Self::Quota(Source::Grant),
        Self::Quota(Source::File),
        Self::Quota(Source::Environment),
        Self::Subtenant,
        Self::Grants,
        Self::Card,
    ];

    /// Where the limit was set, if it is a quota.
    pub fn source(self) -> Option<Source> {
        match self {
            Self::Quota(source) => Some(source),
            Self::Subtenant => Some(Source::Environment),
            Self::Grants | Self::Card => None,
        }
    }
}

/// A request that was refused, or that would have been in `observe` mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub cause: RefusalCause,
    /// 0 if only the driver knew.
    pub requested: Bytes,
    /// What was held of `limit` at the time. An account keeps both in whole MiB.
    pub used: Bytes,
    pub limit: Bytes,
}

impl Account {
    /// Of two refusals at the same moment, a reader may get one word of each.
    fn note_refusal(&self, refusal: &Refusal) {
        let code = RefusalCause::ALL.iter().take_while(|&&it| it != refusal.cause).count() + 1;
        let mib = |bytes: Bytes| (bytes.0 >> 20).min(MAX_MIB);
        let sizes = mib(refusal.used) | mib(refusal.limit) << LIMIT_SHIFT;
        for (word, value) in self.last_refusal.iter().zip([refusal.requested.0, sizes]) {
            word.store(value.min(MAX_BYTES) | (code as u64) << CAUSE_SHIFT, SeqCst);
        }
        self.refusals.fetch_add(1, SeqCst);
    }

    /// Read it after the count, so that it is no older.
    pub(crate) fn last_refusal(&self) -> Option<Refusal> {
        let [first, second] = self.last_refusal.each_ref().map(|word| word.load(SeqCst));
        let code = Some(first >> CAUSE_SHIFT).filter(|&code| code == second >> CAUSE_SHIFT)?;
        Some(Refusal {
            cause: nth(RefusalCause::ALL, code.checked_sub(1)?)?,
            requested: Bytes(first & MAX_BYTES),
            used: Bytes::mib(second & MAX_MIB),
            limit: Bytes::mib(second >> LIMIT_SHIFT & MAX_MIB),
        })
    }
}

impl Member {
    #[cold]
    pub fn note_refusal(&self, refusal: Refusal) {
        self.lock().last_refusal = Some(refusal);
        let snapshot = self.roster_snapshot();
        snapshot.own_slot().refusals.fetch_add(1, Relaxed);
        let live = snapshot.live;
        if live.has_our_scheduler() {
            let subtenants = self.declaration().subtenants.iter().map(|it| it.key);
            for key in [snapshot.tenant().key].into_iter().chain(subtenants) {
                let account = live.open_account(key, snapshot.roster(), now_ns());
                live.layout().schedule.accounts[account].note_refusal(&refusal);
            }
        }
    }

    /// This process's own.
    pub fn last_refusal(&self) -> Option<Refusal> {
        self.lock().last_refusal
    }
}
