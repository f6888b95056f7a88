//! What the processes of one GPU tell each other. The table stores it.

use super::MILLISECOND;
use crate::{Priority, Share};

/// What a tenant was promised.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    pub share: Share,
    pub limit: Option<Share>,
    pub priority: Priority,
    /// False in `observe` mode.
    pub is_enforced: bool,
}

/// A metered process on the GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    pub seat: usize,
    /// Equal for the processes of one tenant.
    pub tenant: usize,
    pub terms: Terms,
}

/// A shared word. Any value may be found in any of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Word {
    /// Who has the turn, and until when.
    Turn,
    /// The virtual time from which leads are measured.
    Clock,
    /// A running total of the GPU time that light processes have used.
    LightTime,
    /// When a process last cut in on the holder.
    AskedAt,
    /// Whether and how this seat wants the turn, and until when.
    Want(usize),
    ActiveAt(usize),
    ServedAt(usize),
    /// The time that this seat's tenant has used, over its share.
    VirtualTime(usize),
    ShareBucket(usize),
    LimitBucket(usize),
    /// Running totals for this seat's tenant, for those who watch.
    GpuTime(usize),
    Throttled(usize),
}

/// One process's access to the shared words. Every access is sequentially consistent.
pub trait Board {
    fn me(&self) -> Peer;
    /// Everyone else.
    fn peers(&self) -> &[Peer];
    fn load(&self, word: Word) -> u64;
    fn store(&self, word: Word, value: u64);
    /// Applies `change` atomically, unless it declines. Returns whether it was applied.
    fn update(&self, word: Word, change: impl Fn(u64) -> Option<u64>) -> bool;
    /// Wakes that seat's waiting threads.
    fn ring(&self, seat: usize);

    fn add(&self, word: Word, amount: u64) {
        self.update(word, |total| Some(total.wrapping_add(amount)));
    }
}

/// A small tag that lapses unless it is renewed, so that a stopped process is soon forgotten.
pub(super) mod lease {
    use super::MILLISECOND;

    /// The holder renews at least ten times as often, and a stopped one costs no more than this.
    pub const TURN_NS: u64 = 50 * MILLISECOND;
    /// For a turn that was handed over and is not claimed yet.
    pub const OFFER_NS: u64 = 20 * MILLISECOND;
    /// Waiters wake once per turn lease, so this outlasts two of those.
    pub const WANT_NS: u64 = 120 * MILLISECOND;

    const TAG_BITS: u32 = 12;
    /// Ends are kept in units of 1024 ns, which leaves room for a century.
    const TIME_SHIFT: u32 = 10;

    pub fn pack(tag: usize, until: u64) -> u64 {
        (until >> TIME_SHIFT) << TAG_BITS | tag as u64
    }

    pub fn tag(word: u64) -> usize {
        (word % (1 << TAG_BITS)) as usize
    }

    /// When it lapses, if it hasn't. An end further off than twice `length_ns` is nobody's doing.
    pub fn end(word: u64, now: u64, length_ns: u64) -> Option<u64> {
        let until = (word >> TAG_BITS) << TIME_SHIFT;
        (until > now && until - now <= 2 * length_ns).then_some(until)
    }
}

/// Why a process would like the turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Want {
    /// It has nothing on the GPU, and its launches wait.
    Waiting = 1,
    /// Its launches wait, but earlier work is still running.
    Finishing,
    /// It was light until now, and its launches pass.
    Asking,
    /// Its work runs whether it has the turn or not.
    Loose,
    /// As `Waiting`, but siblings that take no turns keep its tenant in the lead.
    Starved,
}

impl Want {
    pub fn of(board: &impl Board, seat: usize, now: u64) -> Option<Self> {
        let word = board.load(Word::Want(seat));
        lease::end(word, now, lease::WANT_NS)?;
        [Self::Waiting, Self::Finishing, Self::Asking, Self::Loose, Self::Starved]
            .into_iter()
            .find(|&want| want as usize == lease::tag(word))
    }

    pub fn has_work(self) -> bool {
        !matches!(self, Self::Waiting | Self::Starved)
    }

    pub fn publish(want: Option<Self>, board: &impl Board, now: u64) {
        let word = want.map_or(0, |want| lease::pack(want as usize, now + lease::WANT_NS));
        board.store(Word::Want(board.me().seat), word);
    }
}

/// The turn word as it was read.
#[derive(Clone, Copy)]
pub(super) struct Turn(u64);

impl Turn {
    pub fn read(board: &impl Board) -> Self {
        Self(board.load(Word::Turn))
    }

    /// Whose it is, even if the lease has lapsed.
    pub fn holder(self) -> Option<usize> {
        lease::tag(self.0).checked_sub(1)
    }

    pub fn end(self, now: u64) -> Option<u64> {
        self.holder().and(lease::end(self.0, now, lease::TURN_NS))
    }

    /// Gives the turn to `seat`, or leaves it vacant. Fails if it has changed since it was read.
    pub fn pass(self, board: &impl Board, seat: Option<usize>, now: u64) -> bool {
        let other = seat.filter(|&seat| seat != board.me().seat);
        let length_ns = if other.is_some() { lease::OFFER_NS } else { lease::TURN_NS };
        let word = seat.map_or(0, |seat| lease::pack(seat + 1, now + length_ns));
        let passed = board.update(Word::Turn, |found| (found == self.0).then_some(word));
        if passed && let Some(seat) = other {
            board.ring(seat);
        }
        passed
    }
}
