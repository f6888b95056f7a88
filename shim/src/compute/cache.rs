//! Finding a stream's entry, without a lock.

use super::cuda::StreamKey;
use super::gpu::StreamEntry;
use gpufrac_scheduler::scatter;
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

const CACHE_BITS: u32 = 12;

/// It may forget a stream. Its GPU still has it.
pub struct StreamCache([[AtomicPtr<StreamEntry>; 2]; 1 << CACHE_BITS]);

impl Default for StreamCache {
    fn default() -> Self {
        Self([const { [const { AtomicPtr::new(null_mut()) }; 2] }; 1 << CACHE_BITS])
    }
}

impl StreamCache {
    #[inline]
    fn set_of(&self, key: StreamKey) -> &[AtomicPtr<StreamEntry>; 2] {
        &self.0[(scatter(key.handle ^ key.scope) >> (u64::BITS - CACHE_BITS)) as usize]
    }

    #[inline]
    pub fn get(&self, key: StreamKey) -> Option<&'static StreamEntry> {
        // SAFETY: each pointer is null or an entry, and those are never freed.
        let mut entries =
            self.set_of(key).iter().map_while(|it| unsafe { it.load(Acquire).as_ref() });
        entries.find(|entry| entry.key() == key)
    }

    pub fn insert(&self, entry: &'static StreamEntry) {
        let [newer, older] = self.set_of(entry.key());
        older.store(newer.load(Acquire), Release);
        newer.store(std::ptr::from_ref(entry).cast_mut(), Release);
    }
}
