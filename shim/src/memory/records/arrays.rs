//! The record of arrays, and of the memory that holds them.

use super::contexts::RecordId;
use crate::memory::gpu::{Charge, GpuRef};
use crate::memory::map::Map;
use crate::memory::sizes::{PAGE_BYTES, SMALL_BYTES};

/// Memory that holds one large array, or several small ones. Arrays have no address, so the
/// packing of small ones is a model: each goes into the first page with room.
struct Extent {
    id: u64,
    context: RecordId,
    charge: Charge,
    filled_bytes: u64,
}

pub struct Array {
    pub gpu: GpuRef,
    pub context: RecordId,
    pub is_sparse: bool,
    /// Its extent, and its size there.
    pub place: Option<(u64, u64)>,
    /// The card lost more to it than `place` says.
    pub has_surplus: bool,
}

#[derive(Default)]
pub struct Arrays {
    pub arrays: Map<Array>,
    /// In order of `id`.
    extents: Vec<Extent>,
    last_id: u64,
}

impl Arrays {
    pub fn share_a_page(&mut self, context: RecordId, bytes: u64) -> Option<u64> {
        let has_room = |extent: &&mut Extent| {
            extent.context == context && extent.filled_bytes + bytes <= PAGE_BYTES
        };
        let page = self.extents.iter_mut().filter(|_| bytes <= SMALL_BYTES).find(has_room)?;
        page.filled_bytes += bytes;
        Some(page.id)
    }

    pub fn add_extent(&mut self, context: RecordId, charge: Charge, bytes: u64) -> u64 {
        self.last_id += 1;
        self.extents.push(Extent { id: self.last_id, context, charge, filled_bytes: bytes });
        self.last_id
    }

    /// Returns the extent's charge if that emptied it.
    pub fn vacate(&mut self, place: Option<(u64, u64)>) -> Option<Charge> {
        let (id, bytes) = place?;
        let index = self.extents.binary_search_by_key(&id, |extent| extent.id).ok()?;
        self.extents[index].filled_bytes -= bytes;
        (self.extents[index].filled_bytes == 0).then(|| self.extents.remove(index).charge)
    }

    /// Returns the handles of the arrays that went with it.
    pub fn forget_context(&mut self, context: RecordId) -> Vec<u64> {
        self.extents.retain(|extent| extent.context != context);
        self.arrays.extract_if(|_, array| array.context == context).map(|(key, _)| key).collect()
    }
}
