//! One GPU's live state: its header, and claiming and reclaiming its slots.

use crate::atomic::AtomicU64;
use crate::error::{Cause, Error};
use crate::folder::Folder;
use crate::layout::{
    Layout, MAGIC, MAX_PROCESSES, MEMORY_VERSION, OLDEST_SCHEDULER_VERSION, SCHEDULER_VERSION, Slot,
};
use crate::mapping::Mapping;
use crate::slot::{OwnProcess, restore};
use gpufrac_policy::{Bytes, Declaration, GpuUuid};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

pub(crate) struct Live {
    pub mapping: Mapping,
    /// A file's versions never change, so once ours has been seen any other is garbage.
    had_our_scheduler: AtomicBool,
}

/// A count or index from the mapping, as a length that is safe to slice by.
pub(crate) fn bounded(count: &AtomicU64) -> usize {
    usize::try_from(count.load(SeqCst)).map_or(MAX_PROCESSES, |count| count.min(MAX_PROCESSES))
}

impl Live {
    fn new(mapping: Mapping) -> Self {
        let live = Self { mapping, had_our_scheduler: AtomicBool::new(false) };
        live.has_our_scheduler();
        live
    }

    /// `None` if nobody has used this GPU here.
    pub(crate) fn open(folder: &Folder, gpu: GpuUuid, write: bool) -> Result<Option<Self>, Error> {
        Ok(Mapping::open(folder, gpu, write)?.map(Self::new))
    }

    pub(crate) fn open_or_create(folder: &Folder, gpu: GpuUuid) -> Result<Self, Error> {
        Mapping::open_or_create(folder, gpu).map(Self::new)
    }

    pub(crate) fn layout(&self) -> &Layout {
        self.mapping.layout()
    }

    fn names_our_scheduler(&self) -> bool {
        let version = self.layout().header.scheduler_version.load(SeqCst);
        (OLDEST_SCHEDULER_VERSION..=SCHEDULER_VERSION).contains(&version)
    }

    pub(crate) fn has_our_scheduler(&self) -> bool {
        if self.names_our_scheduler() {
            self.had_our_scheduler.store(true, Relaxed);
        }
        self.had_our_scheduler.load(Relaxed)
    }

    pub(crate) fn epoch(&self) -> u64 {
        self.layout().header.epoch.load(SeqCst)
    }

    pub(crate) fn announce_change(&self) {
        self.layout().header.epoch.fetch_add(1, SeqCst);
    }

    pub(crate) fn slots(&self) -> &[Slot] {
        let layout = self.layout();
        &layout.slots[..bounded(&layout.header.slots_used)]
    }

    pub(crate) fn declarations(&self) -> Vec<(usize, Declaration)> {
        let slots = self.slots().iter().enumerate();
        slots.filter_map(|(index, slot)| Some((index, slot.declaration()?))).collect()
    }

    /// Takes a slot for as long as this process lives, and returns its number.
    pub(crate) fn claim(&self, process: &OwnProcess, held: Bytes) -> Result<usize, Error> {
        self.reclaim(0..MAX_PROCESSES);
        let (layout, used) = (self.layout(), self.slots().len());
        let free =
            (0..MAX_PROCESSES).filter(|&index| index >= used || !layout.slots[index].is_in_use());
        let locked = self.mapping.lock_first(free).map_err(Cause::Io);
        let index = (locked.and_then(|index| index.ok_or(Cause::Full)))
            .map_err(|cause| cause.at(self.mapping.path()))?;
        self.repair_header(process, index);
        layout.slots[index].occupy(process, held);
        self.note_arrival(index);
        self.announce_change();
        Ok(index)
    }

    /// Makes the header say what the owner of `slot` knows. Returns whether rosters may be wrong.
    pub(crate) fn repair_header(&self, process: &OwnProcess, slot: usize) -> bool {
        let header = &self.layout().header;
        restore(&header.card_bytes, process.card.0);
        restore(&header.memory_version, MEMORY_VERSION);
        restore(&header.magic, MAGIC);
        let was_hidden = header.slots_used.fetch_max(slot as u64 + 1, SeqCst) <= slot as u64;
        let is_garbled = self.has_our_scheduler() && !self.names_our_scheduler();
        (is_garbled && restore(&header.scheduler_version, SCHEDULER_VERSION)) || was_hidden
    }

    /// Frees those of `slots` whose owners have died. Returns whether there were any.
    pub(crate) fn reclaim(&self, slots: impl IntoIterator<Item = usize>) -> bool {
        self.reclaim_until(&mut slots.into_iter(), &mut |_| false)
    }

    /// The same, but it stops at a living owner's slot if `is_last` says so.
    pub(crate) fn reclaim_until(
        &self,
        slots: &mut dyn Iterator<Item = usize>,
        is_last: &mut dyn FnMut(usize) -> bool,
    ) -> bool {
        let (all, mut liveness_test, mut found_dead) = (self.slots(), None, false);
        for (index, slot) in slots.filter_map(|index| Some((index, all.get(index)?))) {
            // Read before the lock is tested: a new owner moves it on, so the exchange fails.
            let state = slot.state.load(SeqCst);
            if state % 2 == 0 {
                continue;
            }
            let Some(is_alive) = liveness_test.get_or_insert_with(|| self.mapping.liveness_test())
            else {
                break;
            };
            if !is_alive(index) {
                let _ = slot.state.compare_exchange(state, state.wrapping_add(1), SeqCst, SeqCst);
                found_dead = true;
            } else if is_last(index) {
                break;
            }
        }
        if found_dead {
            self.announce_change();
        }
        found_dead
    }
}
