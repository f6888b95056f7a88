//! The record of live contexts, and of the blocks and shared pages that go when each does.

use crate::memory::gpu::{Charge, GpuMemory, GpuRef, Visibility};
use crate::memory::map::{Map, Set, Units};
use crate::memory::sizes::{OVERHEAD_BYTES, PAGE_BYTES, SMALL_BYTES, round_up};
use std::collections::hash_map::Entry;
use std::sync::atomic::Ordering::Relaxed;

/// The handle of a context that the driver failed to name.
pub const UNNAMED: u64 = u64::MAX;

/// Names a context in our records. Unlike its handle, it isn't given to another context while
/// the old one's records are being cleared.
pub type RecordId = u16;

pub struct ContextRecord {
    pub id: RecordId,
    pub gpu: GpuRef,
    /// Zero once the driver has given the handle to a newer context.
    pub handle: u64,
    pub is_primary: bool,
    /// Calls of `cuCtxAttach` that no `cuCtxDetach` has matched.
    pub attachments: u32,
    /// Handles of green contexts, whose memory is this primary context's.
    pub greens: Vec<u64>,
    /// What the context costs beyond NVML's figure.
    pub overhead: Option<Charge>,
    /// Where NVML has no figure: the cost of the context, and of what it has loaded, by handle.
    pub estimates: Vec<(u64, Charge)>,
    /// Each thread's stack when the context was new, where NVML has no figure.
    pub first_stack_bytes: Option<usize>,
    /// Modules, libraries and kernels whose lazy loading has been measured.
    pub loaded: Set,
}

#[derive(Clone, Copy)]
pub struct Block {
    pub size: Units,
    pub context: RecordId,
    pub visibility: Visibility,
}

struct Page {
    context: RecordId,
    filled_bytes: u64,
}

#[derive(Default)]
pub struct ContextRecords {
    pub contexts: Vec<ContextRecord>,
    last_id: RecordId,
    blocks: Map<Block>,
    /// Pages of small blocks, by address divided by the page size.
    pages: Map<Page>,
}

impl ContextRecords {
    #[inline]
    pub fn context(&mut self, handle: u64) -> Option<&mut ContextRecord> {
        let is_it =
            |known: &&mut ContextRecord| known.handle == handle || known.greens.contains(&handle);
        self.contexts.iter_mut().find(is_it)
    }

    pub fn by_id(&mut self, id: RecordId) -> Option<&mut ContextRecord> {
        self.contexts.iter_mut().find(|known| known.id == id)
    }

    pub fn primary(&mut self, gpu: &GpuMemory) -> Option<&mut ContextRecord> {
        self.contexts.iter_mut().find(|known| known.is_primary && known.gpu.device == gpu.device)
    }

    pub fn add_context(
        &mut self,
        gpu: GpuRef,
        handle: u64,
        is_primary: bool,
    ) -> &mut ContextRecord {
        if let Some(older) = self.contexts.iter_mut().find(|older| older.handle == handle) {
            older.handle = 0;
        }
        self.last_id = self.last_id.wrapping_add(1);
        while self.contexts.iter().any(|known| known.id == self.last_id) {
            self.last_id = self.last_id.wrapping_add(1);
        }
        let index = self.contexts.len();
        self.contexts.push(ContextRecord {
            id: self.last_id,
            gpu,
            handle,
            is_primary,
            attachments: 0,
            greens: Vec::new(),
            overhead: None,
            estimates: Vec::new(),
            first_stack_bytes: None,
            loaded: Set::default(),
        });
        &mut self.contexts[index]
    }

    /// A context that the driver failed to name is one that is paid for already, if there is any.
    #[cold]
    pub fn identify(&mut self, gpu: GpuRef, handle: u64) -> RecordId {
        let mut known = self.contexts.iter().filter(|known| known.gpu.device == gpu.device);
        match (handle, known.next().map(|first| first.id), known.count()) {
            (UNNAMED, Some(only), 0) => only,
            (UNNAMED, Some(_), _) => self.add_context(gpu, UNNAMED, false).id,
            _ => self.adopt(gpu, handle),
        }
    }

    /// Records a context that came by no hook. A primary one does, when it is used after a reset.
    #[cold]
    fn adopt(&mut self, gpu: GpuRef, handle: u64) -> RecordId {
        let is_primary = self.primary(gpu).is_none();
        let context = self.add_context(gpu, handle, is_primary);
        let bytes = if gpu.nvml.is_unavailable() {
            gpu.context_bytes.load(Relaxed)
        } else {
            *OVERHEAD_BYTES.start()
        };
        context.overhead = Some(Charge::forced(gpu, Visibility::Unreported, bytes));
        gpu.implicit.mark_stale();
        context.id
    }

    /// Forgets a context and its blocks. Dropping the result gives their bytes back.
    pub fn remove_context(&mut self, id: RecordId) -> Option<(ContextRecord, Vec<Charge>)> {
        let owned = self.blocks.iter().filter(|(_, block)| block.context == id);
        let addresses: Vec<_> = owned.map(|(&address, _)| address).collect();
        let charges = addresses.into_iter().filter_map(|address| Some(self.take(address)?.1));
        let charges = charges.filter(|charge| charge.bytes() > 0).collect();
        let index = self.contexts.iter().position(|known| known.id == id)?;
        Some((self.contexts.swap_remove(index), charges))
    }

    /// Records a block, and returns the bytes that the card lost to it.
    #[inline]
    pub fn insert(&mut self, address: u64, block: Block) -> u64 {
        // The driver gave the address out again, so its last block went with a context.
        if let Some(stale) = self.blocks.insert(address, block) {
            drop(self.vacate(address, stale));
        }
        let bytes = block.size.bytes();
        if bytes > SMALL_BYTES {
            return round_up(bytes, PAGE_BYTES);
        }
        let fresh = Page { context: block.context, filled_bytes: 0 };
        let page = self.pages.entry(address / PAGE_BYTES).or_insert(fresh);
        page.filled_bytes += bytes;
        if page.filled_bytes == bytes { PAGE_BYTES } else { 0 }
    }

    /// Forgets a block, and returns it with the bytes that freeing it gives back to the card.
    #[inline]
    pub fn take(&mut self, address: u64) -> Option<(Block, Charge)> {
        let block = self.blocks.remove(&address)?;
        Some((block, self.vacate(address, block)?))
    }

    #[inline]
    fn vacate(&mut self, address: u64, block: Block) -> Option<Charge> {
        let bytes = block.size.bytes();
        let freed_bytes = if bytes > SMALL_BYTES {
            round_up(bytes, PAGE_BYTES)
        } else if let Entry::Occupied(mut page) = self.pages.entry(address / PAGE_BYTES) {
            page.get_mut().filled_bytes -= bytes;
            if page.get().filled_bytes > 0 {
                0
            } else {
                page.remove();
                PAGE_BYTES
            }
        } else {
            0
        };
        let context = self.contexts.iter().find(|known| known.id == block.context)?;
        Some(Charge::resume(context.gpu, block.visibility, freed_bytes))
    }

    /// Whether a page that is paid for might take a block of `size`. Only the driver knows if its
    /// free bytes are in one piece.
    pub fn may_have_room(&self, context: RecordId, size: Units) -> bool {
        let has_room = |page: &Page| page.filled_bytes + size.bytes() <= PAGE_BYTES;
        self.pages.values().any(|page| page.context == context && has_room(page))
    }
}
