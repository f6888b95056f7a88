//! The lease: who may fill the GPU now. There is no scheduler process, so each holder picks the next.

use crate::contention::Contender;
use crate::shared::expiring;
use crate::{Ns, SharedState, Status, TUNING, Word};

/// The lease word as it was read.
#[derive(Clone, Copy)]
pub(crate) struct Lease(u64);

impl Lease {
    pub fn read(shared: &impl SharedState) -> Self {
        Self(shared.load(Word::Lease))
    }

    /// Whose it is, even if it has lapsed.
    pub fn holder(self) -> Option<usize> {
        expiring::tag(self.0).checked_sub(1)
    }

    /// `None` if it is vacant or has lapsed.
    pub fn end(self, now: Ns) -> Option<Ns> {
        self.holder().and(expiring::end(self.0, now, TUNING.lease_ns))
    }

    /// Gives it to `slot`, or leaves it vacant. Fails if it has changed since it was read.
    fn pass(self, shared: &impl SharedState, slot: Option<usize>, now: Ns) -> bool {
        let word = slot.map_or(0, |slot| expiring::pack(slot + 1, now + TUNING.lease_ns));
        let is_passed = shared.update(Word::Lease, |found| (found == self.0).then_some(word));
        if is_passed && let Some(other) = slot.filter(|&slot| slot != shared.me().slot) {
            shared.wake(other);
        }
        is_passed
    }

    /// Returns whether it is still ours.
    pub fn renew(self, shared: &impl SharedState, now: Ns) -> bool {
        shared.store(Word::ServedAt(shared.me().slot), now.cast_unsigned());
        self.pass(shared, Some(shared.me().slot), now)
    }

    pub fn release(self, shared: &impl SharedState, rival: Option<Contender>, now: Ns) {
        if self.pass(shared, rival.map(|rival| rival.key.slot), now) && rival.is_none() {
            // Someone may have begun to wait since we looked, and seen the lease still taken.
            for peer in shared.peers() {
                if Status::read(shared.load(Word::Status(peer.slot)), now).has(Status::CONTENDING) {
                    shared.wake(peer.slot);
                }
            }
        }
    }

    /// Gives a vacant lease to whoever is next. Returns whether it came to us.
    pub fn fill(
        self,
        shared: &impl SharedState,
        me: Contender,
        rival: Option<Contender>,
        now: Ns,
    ) -> bool {
        // A holder that let it lapse is stopped or dead. If not, it will say so again.
        if let Some(lapsed) = shared.peers().iter().find(|peer| Some(peer.slot) == self.holder()) {
            shared.store(Word::Status(lapsed.slot), 0);
        }
        let rival = rival.map(|rival| rival.key).filter(|key| Some(key.slot) != self.holder());
        let next = rival.map_or(me.key, |key| key.min(me.key));
        self.pass(shared, Some(next.slot), now) && next == me.key
    }
}
