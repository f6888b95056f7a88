//! A tenant's standing: its lead over the others, and its two buckets.

use super::board::{Board, Peer, Word};
use super::bucket::Bucket;
use super::{MILLISECOND, SECOND};
use crate::Priority;

/// How far behind a tenant can fall by idling. It then gets this much of its share as a burst.
const MOST_CREDIT_NS: i64 = 100 * MILLISECOND as i64;
/// How far ahead it can get through work that couldn't be stopped, and so its longest wait.
const MOST_LEAD_NS: i64 = 10 * SECOND as i64;
/// Borrowed time isn't owed, so the share's bucket remembers only the longest turn's overdraft.
const MOST_OVERDRAFT_NS: u64 = 64 * MILLISECOND;
/// Longer than a round of turns, so that no income is lost while waiting for one.
const SHARE_BURST_NS: u64 = 200 * MILLISECOND;
/// In GPU time. A tenant that goes first may spend it all at once, at the others' expense.
const MOST_SHARE_BURST_NS: u64 = 50 * MILLISECOND;
/// Keeps any one-second window within 5% of the limit.
const LIMIT_BURST_NS: u64 = 50 * MILLISECOND;
const MOST_LIMIT_DEBT_NS: u64 = 30 * SECOND;

fn lead(virtual_time: u64, clock: u64) -> i64 {
    match virtual_time.wrapping_sub(clock).cast_signed() {
        // No charge leads this far. The clock would never catch up, so the wait would have no end.
        garbage if garbage > 2 * MOST_LEAD_NS => 0,
        lead_ns => lead_ns.clamp(-MOST_CREDIT_NS, MOST_LEAD_NS),
    }
}

impl Peer {
    /// The time that its tenant has used beyond the others, over its share.
    pub(super) fn lead_ns(self, board: &impl Board) -> i64 {
        lead(board.load(Word::VirtualTime(self.seat)), board.load(Word::Clock))
    }

    fn overdraft_ns(self) -> u64 {
        self.terms.share.whole_of(MOST_OVERDRAFT_NS).min(MOST_LEAD_NS.cast_unsigned())
    }

    fn share_bucket(self) -> Bucket {
        let rate = self.terms.share;
        // Out of debt it goes first whatever its lead, so it has to remember a long kernel.
        let remembers = self.terms.priority == Priority::High;
        Bucket {
            rate,
            burst_ns: SHARE_BURST_NS.min(rate.whole_of(MOST_SHARE_BURST_NS)),
            most_debt_ns: if remembers {
                MOST_LEAD_NS.cast_unsigned()
            } else {
                self.overdraft_ns()
            },
        }
    }

    /// How long until its tenant is within its share again.
    pub(super) fn share_debt_ns(self, board: &impl Board, now: u64) -> u64 {
        self.share_bucket().debt_ns(board.load(Word::ShareBucket(self.seat)), now)
    }

    /// Counts `gpu_ns` against the share. It `was_taken` from others if they couldn't stop it.
    pub(super) fn charge_share(self, board: &impl Board, now: u64, gpu_ns: u64, was_taken: bool) {
        let (clock, step) = (board.load(Word::Clock), self.terms.share.whole_of(gpu_ns));
        board.update(Word::VirtualTime(self.seat), |time| {
            Some(clock.wrapping_add_signed(
                lead(time, clock).saturating_add_unsigned(step).min(MOST_LEAD_NS),
            ))
        });
        let bucket = self.share_bucket();
        let forgiven_from = if was_taken { u64::MAX } else { now + self.overdraft_ns() };
        board.update(Word::ShareBucket(self.seat), |word| {
            Some(bucket.spend(word, now, gpu_ns).min(word.max(forgiven_from)))
        });
    }

    fn limit_bucket(self) -> Option<Bucket> {
        self.terms.limit.map(|rate| Bucket {
            rate,
            burst_ns: LIMIT_BURST_NS,
            most_debt_ns: MOST_LIMIT_DEBT_NS,
        })
    }

    pub(super) fn limit_debt_ns(self, board: &impl Board, now: u64) -> u64 {
        let word = Word::LimitBucket(self.seat);
        self.limit_bucket().map_or(0, |bucket| bucket.debt_ns(board.load(word), now))
    }

    pub(super) fn update_limit(self, board: &impl Board, change: impl Fn(Bucket, u64) -> u64) {
        if let Some(bucket) = self.limit_bucket() {
            board.update(Word::LimitBucket(self.seat), |word| Some(change(bucket, word)));
        }
    }
}
