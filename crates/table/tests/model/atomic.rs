//! The mapping's words, as loom's atomics.
//!
//! The layout needs words of the real size, so each of these only stands at its place in a blank
//! [`Layout`], and passes every access on to the loom atomic that is kept for that place.
//!
//! Loom takes a `SeqCst` access for an `AcqRel` one, and models only the `SeqCst` fence. So here a
//! `SeqCst` write is an exchange followed by that fence, and a `SeqCst` load acquires. That is how
//! x86 implements them. Every other ordering is loom's own. The models therefore notice a write
//! that is too weak, but not a `SeqCst` load that has been weakened to `Acquire`.

use crate::layout::{Account, Header, Layout, Schedule, SchedulerHeader, Slot, SlotWords};
use loom::sync::atomic as modelled;
pub use loom::sync::atomic::fence;
use std::cell::{Cell, RefCell};
use std::mem::offset_of;
use std::rc::Rc;
use std::sync::atomic::Ordering::{self, Relaxed, SeqCst};

/// The most that a model has. Only their words exist.
pub const PROCESSES: usize = 3;

const SCHEDULE: usize = offset_of!(Layout, schedule);
/// The offset and size of each part that has words.
const PARTS: [(usize, usize); 5] = [
    (offset_of!(Layout, header), offset_of!(Header, swap_trial)),
    (offset_of!(Layout, slots), PROCESSES * size_of::<Slot>()),
    (SCHEDULE + offset_of!(Schedule, header), offset_of!(SchedulerHeader, min_vtime) + 8),
    (SCHEDULE + offset_of!(Schedule, slots), PROCESSES * size_of::<SlotWords>()),
    (SCHEDULE + offset_of!(Schedule, accounts), PROCESSES * size_of::<Account>()),
];

// SAFETY: it is made of the integers below.
pub static LAYOUT: Layout = unsafe { std::mem::zeroed() };

#[derive(Default)]
struct Word {
    value: modelled::AtomicU64,
    /// Loom remembers only a word's last access, so it would miss the race between one thread's
    /// load and another's load and store. So a load also reads its own thread's one of these, and a
    /// write writes the others', which makes loom try both orders.
    readers: [modelled::AtomicBool; PROCESSES],
}

#[derive(Default)]
pub struct Memory {
    words: [Vec<Word>; PARTS.len()],
    threads: RefCell<Vec<loom::thread::ThreadId>>,
    pub is_shared: Cell<bool>,
    pub pauses: Cell<usize>,
    /// The kernel's, for each slot.
    pub locks: [modelled::AtomicBool; PROCESSES],
}

thread_local! {
    /// Loom runs all the threads of a model on one real thread.
    static MEMORY: RefCell<Option<Rc<Memory>>> = const { RefCell::new(None) };
}

/// Makes a new, empty file.
pub fn start_afresh() {
    let zeros = |(_, bytes)| (0..bytes / 8).map(|_| Word::default()).collect();
    MEMORY.set(Some(Rc::new(Memory { words: PARTS.map(zeros), ..Memory::default() })));
}

pub fn memory() -> Rc<Memory> {
    MEMORY.with_borrow(|memory| memory.clone().unwrap())
}

impl Memory {
    fn word<T>(&self, place: &T) -> &Word {
        let offset = (&raw const *place).addr() - (&raw const LAYOUT).addr();
        let part = PARTS.iter().rposition(|&(start, _)| start <= offset).unwrap();
        &self.words[part][(offset - PARTS[part].0) / 8]
    }

    /// The calling thread's number.
    fn thread(&self) -> usize {
        let (id, mut threads) = (loom::thread::current().id(), self.threads.borrow_mut());
        threads.iter().position(|&known| known == id).unwrap_or_else(|| {
            threads.push(id);
            threads.len() - 1
        })
    }
}

fn load<T>(place: &T, order: Ordering) -> u64 {
    let memory = memory();
    let word = memory.word(place);
    word.readers[memory.thread()].load(Relaxed);
    word.value.load(order)
}

fn write<T, R>(place: &T, order: Ordering, access: impl FnOnce(&modelled::AtomicU64) -> R) -> R {
    let memory = memory();
    let (word, own) = (memory.word(place), memory.thread());
    let known = memory.threads.borrow().len();
    for other in (0..known).filter(|&other| other != own) {
        word.readers[other].swap(false, Relaxed);
    }
    let result = access(&word.value);
    // A fence is slow, and orders nothing while a scenario is being set up.
    if order == SeqCst && memory.is_shared.get() {
        fence(SeqCst);
    }
    result
}

pub struct AtomicU64(u64);
pub struct AtomicU32(u32);

impl AtomicU64 {
    pub fn load(&self, order: Ordering) -> u64 {
        load(self, order)
    }

    pub fn store(&self, value: u64, order: Ordering) {
        match order {
            SeqCst => _ = self.swap(value, order),
            _ => write(self, order, |word| word.store(value, order)),
        }
    }

    pub fn swap(&self, value: u64, order: Ordering) -> u64 {
        write(self, order, |word| word.swap(value, order))
    }

    pub fn fetch_add(&self, value: u64, order: Ordering) -> u64 {
        write(self, order, |word| word.fetch_add(value, order))
    }

    pub fn fetch_max(&self, value: u64, order: Ordering) -> u64 {
        write(self, order, |word| word.fetch_max(value, order))
    }

    pub fn compare_exchange(
        &self,
        old: u64,
        new: u64,
        order: Ordering,
        failure: Ordering,
    ) -> Result<u64, u64> {
        write(self, order, |word| word.compare_exchange(old, new, order, failure))
    }

    pub fn fetch_update(
        &self,
        order: Ordering,
        failure: Ordering,
        mut change: impl FnMut(u64) -> Option<u64>,
    ) -> Result<u64, u64> {
        let mut found = self.load(failure);
        while let Some(new) = change(found) {
            match self.compare_exchange(found, new, order, failure) {
                Ok(old) => return Ok(old),
                Err(other) => found = other,
            }
        }
        Err(found)
    }
}

impl AtomicU32 {
    pub fn store(&self, value: u32, order: Ordering) {
        write(self, order, |word| word.swap(value.into(), order));
    }

    pub fn load(&self, order: Ordering) -> u32 {
        load(self, order).try_into().unwrap()
    }

    pub fn fetch_add(&self, value: u32, order: Ordering) {
        write(self, order, |word| word.fetch_add(value.into(), order));
    }
}
