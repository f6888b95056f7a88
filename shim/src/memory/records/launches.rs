//! The kernels and graphs that have run in a context, and so need no more memory there.

use crate::lock;
use crate::memory::map::{Set, scatter};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const CACHE_BITS: u32 = 11;
/// Bounds the memory of a program that makes new graphs for ever.
const MAX_KEYS: usize = 1 << 16;

pub struct Checked {
    /// Some of the keys, for launches to read without the lock. Written only under it.
    cache: [[AtomicU64; 2]; 1 << CACHE_BITS],
    state: Mutex<CheckedKeys>,
}

#[derive(Default)]
struct CheckedKeys {
    keys: Set,
    /// Counts the calls of [`Checked::clear`].
    epoch: u64,
}

impl Default for Checked {
    fn default() -> Self {
        let cache = [const { [const { AtomicU64::new(0) }; 2] }; 1 << CACHE_BITS];
        Self { cache, state: Mutex::default() }
    }
}

impl Checked {
    #[inline]
    fn set_of(&self, key: u64) -> &[AtomicU64; 2] {
        &self.cache[(scatter(key) >> (u64::BITS - CACHE_BITS)) as usize]
    }

    #[inline]
    pub fn has_cached(&self, key: u64) -> bool {
        self.set_of(key).iter().any(|entry| entry.load(Relaxed) == key)
    }

    fn cache(&self, key: u64) {
        let [newer, older] = self.set_of(key);
        older.store(newer.load(Relaxed), Relaxed);
        newer.store(key, Relaxed);
    }

    /// The epoch in which a check of `key` begins. `None` if it needs none.
    pub fn begin(&self, key: u64) -> Option<u64> {
        let state = lock(&self.state);
        if !state.keys.contains(&key) {
            return Some(state.epoch);
        }
        self.cache(key);
        None
    }

    /// A check that began before the last [`Self::clear`] counts for nothing.
    pub fn insert(&self, epoch: u64, key: u64) {
        let mut state = lock(&self.state);
        if state.epoch == epoch {
            if state.keys.len() == MAX_KEYS {
                state.keys.clear();
            }
            state.keys.insert(key);
            self.cache(key);
        }
    }

    /// For when a handle may come back as another's, or local memory may no longer be enough.
    pub fn clear(&self) {
        let mut state = lock(&self.state);
        state.epoch += 1;
        state.keys.clear();
        self.zero_cache();
    }

    /// Has each key's next launch call [`Self::begin`].
    pub fn empty_cache(&self) {
        let _state = lock(&self.state);
        self.zero_cache();
    }

    /// Pages that have never been written stay shared.
    fn zero_cache(&self) {
        let used = self.cache.as_flattened().iter().filter(|entry| entry.load(Relaxed) != 0);
        used.for_each(|entry| entry.store(0, Relaxed));
    }
}
