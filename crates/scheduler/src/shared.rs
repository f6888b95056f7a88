//! What the processes of one GPU tell each other. The table stores it.

use crate::{Ns, TUNING};
use gpufrac_policy::{Priority, Share};

/// What a tenant was promised.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entitlement {
    pub share: Share,
    pub limit: Option<Share>,
    pub priority: Priority,
    /// False in `observe` mode.
    pub is_enforced: bool,
}

/// A metered process on the GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    pub slot: usize,
    /// Equal for the processes of one tenant.
    pub tenant: usize,
    pub entitlement: Entitlement,
}

/// What a process of the same user on another GPU is to this one. It may be a rank of the same job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Relation {
    OtherTenant,
    /// Of this tenant, on a GPU that comes before this one in an order that everyone agrees on.
    EarlierRank,
    LaterRank,
}

/// A shared word. Any value may be found in any of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Word {
    /// Who holds the lease, and until when.
    Lease,
    /// The origin from which virtual times are measured.
    MinVtime,
    /// This slot's [`Status`].
    Status(usize),
    /// Until when this slot had work, or expects to.
    BusyUntil(usize),
    /// When this slot last held the lease.
    ServedAt(usize),
    /// Until when this slot is beyond the share of one of its subtenants. 0 if it has none.
    BorrowsUntil(usize),
    /// The time that this slot's tenant has used, over its share.
    Vtime(usize),
    ShareBucket(usize),
    LimitBucket(usize),
    /// The share and the limit at which those three were charged.
    Rates(usize),
    /// Running totals for this slot's tenant, for those who watch.
    GpuTime(usize),
    Throttled(usize),
}

/// One process's access to the shared words. Every access is sequentially consistent.
pub trait SharedState {
    fn me(&self) -> Peer;
    /// Everyone else on this GPU, with each tenant's processes together.
    fn peers(&self) -> &[Peer];
    /// The parts of its tenant that this process is in, and that have amounts of their own. Each
    /// one's `slot` only names its buckets. One of low priority borrows last beyond its share.
    fn subtenants(&self) -> &[Peer];
    fn load(&self, word: Word) -> u64;
    fn store(&self, word: Word, value: u64);
    /// Applies `change` atomically, unless it declines. Returns whether it was applied.
    fn update(&self, word: Word, change: impl Fn(u64) -> Option<u64>) -> bool;
    /// Wakes that slot's waiting threads.
    fn wake(&self, slot: usize);
    /// The [`Word::Status`] of this user's processes on other GPUs, in the GPUs' order.
    fn relatives(&self) -> &[(u64, Relation)];

    /// Everyone whose buckets this process draws on: its tenant, and its subtenants.
    fn payers(&self) -> impl Iterator<Item = Peer> {
        std::iter::once(self.me()).chain(self.subtenants().iter().copied())
    }

    fn add(&self, word: Word, amount: Ns) {
        if amount > 0 {
            self.update(word, |total| Some(total.wrapping_add_signed(amount)));
        }
    }
}

/// A small tag that lapses unless it is renewed, so that a stopped process is soon forgotten.
pub(crate) mod expiring {
    use crate::Ns;

    const TAG_BITS: u32 = 12;
    /// Ends are kept in units of 1024 ns, which leaves room for a century.
    const TIME_SHIFT: u32 = 10;

    pub fn pack(tag: usize, until: Ns) -> u64 {
        (until.cast_unsigned() >> TIME_SHIFT) << TAG_BITS | tag as u64
    }

    pub fn tag(word: u64) -> usize {
        (word % (1 << TAG_BITS)) as usize
    }

    pub fn until(word: u64) -> Ns {
        ((word >> TAG_BITS) << TIME_SHIFT).cast_signed()
    }

    /// When it lapses, if it hasn't. An end further off than twice `length_ns` is garbage.
    pub fn end(word: u64, now: Ns, length_ns: Ns) -> Option<Ns> {
        let until = until(word);
        (until > now && until - now <= 2 * length_ns).then_some(until)
    }
}

/// What a process says of itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status(usize);

impl Status {
    /// It has had work lately. Every status that hasn't lapsed says so.
    pub(crate) const ACTIVE: Self = Self(1);
    /// It wants the lease, or has it.
    pub(crate) const CONTENDING: Self = Self(1 << 1);
    /// It has run at less than its share of its own speed.
    pub(crate) const LAGGING: Self = Self(1 << 2);
    /// It will soon be lagging, or it will soon come back from a pause under its limit.
    pub(crate) const NEARLY_LAGGING: Self = Self(1 << 3);
    /// It would keep the GPU busy by itself.
    pub(crate) const SATURATING: Self = Self(1 << 4);
    /// What is more, its queue never runs dry.
    pub(crate) const BACKLOGGED: Self = Self(1 << 5);
    /// Its work is late enough to be waiting for somebody else's launch.
    pub(crate) const STUCK: Self = Self(1 << 6);
    /// It is using a lease that it had to contend for.
    pub(crate) const IN_QUANTUM: Self = Self(1 << 7);
    /// Its share holds its launches back.
    pub(crate) const HELD: Self = Self(1 << 8);
    /// Its tenant's leading rank, on another GPU, holds the lease there.
    pub(crate) const FAVOURED: Self = Self(1 << 9);
    /// That rank is held.
    pub(crate) const DEFERRED: Self = Self(1 << 10);
    /// It lags by more than waiting for the lease explains.
    pub(crate) const STARVED: Self = Self(1 << 11);

    /// Waiters wake once in each lease, so this outlasts two of those.
    const LENGTH_NS: Ns = TUNING.lease_ns * 5 / 2;

    pub(crate) fn read(word: u64, now: Ns) -> Self {
        Self(expiring::end(word, now, Self::LENGTH_NS).map_or(0, |_| expiring::tag(word)))
    }

    pub fn is_active(word: u64, now: Ns) -> bool {
        Self::read(word, now).has(Self::ACTIVE)
    }

    /// The word of a process that joins at `now`, and has had no work yet.
    pub fn of_newcomer(now: Ns) -> u64 {
        expiring::pack(0, now + Self::LENGTH_NS)
    }

    /// When its process last had work, waited to launch some, or joined.
    pub fn published_at(word: u64) -> Ns {
        expiring::until(word).saturating_sub(Self::LENGTH_NS)
    }

    pub(crate) fn publish(self, shared: &impl SharedState, now: Ns) {
        let word = expiring::pack(self.0, now + Self::LENGTH_NS);
        shared.store(Word::Status(shared.me().slot), word);
    }

    pub(crate) fn has(self, flag: Self) -> bool {
        self.0 & flag.0 != 0
    }

    pub(crate) fn with(self, flag: Self, is_set: bool) -> Self {
        if is_set { Self(self.0 | flag.0) } else { self }
    }
}
