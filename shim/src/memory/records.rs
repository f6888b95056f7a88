//! The record of live contexts, and of the blocks and shared pages that go when each does.

use super::ledger::{Charge, Listing};
use super::map::{Map, Set, Units};
use super::{PAGE_BYTES, SMALL_BYTES, round_up};
use crate::gpu::Gpu;
use std::collections::hash_map::Entry;

/// Names a context in our records. Unlike its handle, it isn't given to another context while
/// the old one's records are being cleared.
pub type ContextId = u16;

pub struct Context {
    pub id: ContextId,
    pub gpu: &'static Gpu,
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
    pub context: ContextId,
    pub listing: Listing,
}

struct Page {
    context: ContextId,
    filled_bytes: u64,
}

#[derive(Default)]
pub struct Records {
    pub contexts: Vec<Context>,
    last_id: ContextId,
    blocks: Map<Block>,
    /// Pages of small blocks, by address divided by the page size.
    pages: Map<Page>,
}

impl Records {
    #[inline]
    pub fn context(&mut self, handle: u64) -> Option<&mut Context> {
        let is_it = |known: &&mut Context| known.handle == handle || known.greens.contains(&handle);
        self.contexts.iter_mut().find(is_it)
    }

    pub fn by_id(&mut self, id: ContextId) -> Option<&mut Context> {
        self.contexts.iter_mut().find(|known| known.id == id)
    }

    pub fn primary(&mut self, gpu: &Gpu) -> Option<&mut Context> {
        self.contexts.iter_mut().find(|known| known.is_primary && known.gpu.device == gpu.device)
    }

    pub fn add_context(
        &mut self,
        gpu: &'static Gpu,
        handle: u64,
        is_primary: bool,
    ) -> &mut Context {
        if let Some(older) = self.contexts.iter_mut().find(|older| older.handle == handle) {
            older.handle = 0;
        }
        self.last_id = self.last_id.wrapping_add(1);
        while self.contexts.iter().any(|known| known.id == self.last_id) {
            self.last_id = self.last_id.wrapping_add(1);
        }
        let index = self.contexts.len();
        self.contexts.push(Context {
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

    /// Forgets a context and its blocks. Dropping the result gives their bytes back.
    pub fn remove_context(&mut self, id: ContextId) -> Option<(Context, Vec<Charge>)> {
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
        Some(Charge::resume(context.gpu, block.listing, freed_bytes))
    }

    /// Whether a page that is paid for might take a block of `size`. Only the driver knows if its
    /// free bytes are in one piece.
    pub fn may_have_room(&self, context: ContextId, size: Units) -> bool {
        let has_room = |page: &Page| page.filled_bytes + size.bytes() <= PAGE_BYTES;
        self.pages.values().any(|page| page.context == context && has_room(page))
    }
}
