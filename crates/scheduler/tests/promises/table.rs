//! The shared words, in ordinary memory.

use gpufrac_scheduler::{Peer, Relation, SharedState, Word};
use std::cell::{Cell, RefCell};

pub const MAX_SLOTS: usize = 64;
const WORDS_PER_SLOT: usize = 10;

/// One GPU's words. Slots are numbered across the machine.
pub struct Table {
    pub words: Vec<Cell<u64>>,
    pub woken: RefCell<Vec<usize>>,
}

impl Default for Table {
    fn default() -> Self {
        let words = vec![Cell::new(0); 2 + 2 * MAX_SLOTS * WORDS_PER_SLOT];
        Self { words, woken: RefCell::default() }
    }
}

/// Who one process sees.
#[derive(Clone)]
pub struct Roster {
    pub gpu: usize,
    pub me: Peer,
    pub peers: Vec<Peer>,
    /// Numbered from [`MAX_SLOTS`].
    pub subtenants: Vec<Peer>,
    /// The tenant of every slot.
    pub tenants: Vec<usize>,
    /// Its user's slots on the other GPU.
    pub ranks: Vec<(usize, Relation)>,
}

pub struct Member<'a> {
    tables: &'a [Table; 2],
    roster: &'a Roster,
    relatives: Vec<(u64, Relation)>,
}

impl<'a> Member<'a> {
    pub fn new(tables: &'a [Table; 2], roster: &'a Roster) -> Self {
        let member = Self { tables, roster, relatives: Vec::new() };
        let status = |slot| member.word(1 - roster.gpu, Word::Status(slot)).get();
        let relatives = roster.ranks.iter().map(|&(slot, it)| (status(slot), it)).collect();
        Self { relatives, ..member }
    }

    #[inline]
    fn word(&self, gpu: usize, word: Word) -> &Cell<u64> {
        let tenant = |slot: usize| self.roster.tenants.get(slot).copied().unwrap_or(slot);
        let (row, column) = match word {
            Word::Lease => return &self.tables[gpu].words[0],
            Word::MinVtime => return &self.tables[gpu].words[1],
            Word::Status(slot) => (slot, 0),
            Word::BusyUntil(slot) => (slot, 1),
            Word::ServedAt(slot) => (slot, 2),
            Word::Vtime(slot) => (tenant(slot), 3),
            Word::ShareBucket(slot) => (tenant(slot), 4),
            Word::LimitBucket(slot) => (tenant(slot), 5),
            Word::Rates(slot) => (tenant(slot), 6),
            Word::GpuTime(slot) => (tenant(slot), 7),
            Word::Throttled(slot) => (tenant(slot), 8),
            Word::BorrowsUntil(slot) => (slot, 9),
        };
        &self.tables[gpu].words[2 + row * WORDS_PER_SLOT + column]
    }
}

impl SharedState for Member<'_> {
    fn me(&self) -> Peer {
        self.roster.me
    }

    fn peers(&self) -> &[Peer] {
        &self.roster.peers
    }

    fn subtenants(&self) -> &[Peer] {
        &self.roster.subtenants
    }

    #[inline]
    fn load(&self, word: Word) -> u64 {
        self.word(self.roster.gpu, word).get()
    }

    #[inline]
    fn store(&self, word: Word, value: u64) {
        self.word(self.roster.gpu, word).set(value);
    }

    #[inline]
    fn update(&self, word: Word, change: impl Fn(u64) -> Option<u64>) -> bool {
        change(self.load(word)).map(|value| self.store(word, value)).is_some()
    }

    fn wake(&self, slot: usize) {
        self.tables[self.roster.gpu].woken.borrow_mut().push(slot);
    }

    fn relatives(&self) -> &[(u64, Relation)] {
        &self.relatives
    }
}
