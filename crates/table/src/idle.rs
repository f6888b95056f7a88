//! How long a process has gone without GPU work.
//!
//! A process renews its scheduler status for as long as it has work or waits to launch some. So the
//! status's age is its idle time, and keeping that costs a launch nothing.

use crate::clock::now_ns;
use crate::live::Live;
use gpufrac_policy::TenantKey;
use gpufrac_scheduler::Status;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

impl Live {
    fn generation(&self, slot: usize) -> u32 {
        let low_half = self.layout().slots[slot].state.load(SeqCst) & u64::from(u32::MAX);
        low_half.try_into().unwrap_or_default()
    }

    /// For the new owner of `slot`, whose idle time starts now.
    pub(crate) fn note_arrival(&self, slot: usize) {
        if self.has_our_scheduler() {
            let words = &self.layout().schedule.slots[slot];
            words.status.store(Status::of_newcomer(now_ns().cast_signed()), SeqCst);
            words.generation.store(self.generation(slot), SeqCst);
        }
    }

    /// Whether the status in `slot` is its present owner's.
    pub(crate) fn tells_idle_time(&self, slot: usize) -> bool {
        let written_by = self.layout().schedule.slots[slot].generation.load(SeqCst);
        self.has_our_scheduler() && written_by == self.generation(slot)
    }

    /// For each key that processes have declared. Those that have exited count too, so a program
    /// whose workers come and go isn't idle between two of them.
    pub(crate) fn idle_times(&self) -> BTreeMap<TenantKey, Duration> {
        let (mut times, now) = (BTreeMap::new(), now_ns().cast_signed());
        for (slot, words) in self.slots().iter().zip(&self.layout().schedule.slots) {
            let idle_ns = now.saturating_sub(Status::published_at(words.status.load(SeqCst)));
            let idle = Duration::from_nanos(idle_ns.try_into().unwrap_or(0));
            let least = times.entry(TenantKey(slot.key.load(SeqCst))).or_insert(idle);
            *least = idle.min(*least);
        }
        times
    }
}
