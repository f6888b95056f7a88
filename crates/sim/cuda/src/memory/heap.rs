//! The allocator behind `cuMemAlloc`.
//!
//! Blocks of up to 1 MiB are packed into shared pages, and never straddle one. Larger blocks take
//! whole pages and share nothing. A page goes back to the card when its last block does.

use super::gaps::Gaps;
use super::region::MAX_BYTES;
use super::{BLOCK_ALIGNMENT, Charge, PAGE_BYTES, Region};
use crate::prelude::*;
use std::collections::BTreeSet;

const MAX_PACKED_BYTES: u64 = PAGE_BYTES / 2;
const MAX_SPARE_BYTES: u64 = 4 * PAGE_BYTES;

struct Pages {
    region: Region,
    charge: Charge,
    /// The pages of managed memory that the GPU has touched.
    resident: BTreeSet<u64>,
}

pub struct Heap {
    gpu: Option<usize>,
    /// Managed memory takes nothing until it is touched.
    on_demand: bool,
    pages: BTreeMap<u64, Pages>,
    gaps: Gaps,
    /// Freed regions, at most one of each size, if it keeps them.
    spares: Option<BTreeMap<u64, Region>>,
}

impl Heap {
    pub fn new(gpu: Option<usize>, on_demand: bool) -> Self {
        Self { gpu, on_demand, pages: BTreeMap::new(), gaps: Gaps::new(PAGE_BYTES), spares: None }
    }

    /// For a driver whose calls cost nothing. Mapping a region takes microseconds, and differs
    /// between two processes by more than a shim adds.
    pub fn keeping_spares(self, is_wanted: bool) -> Self {
        Self { spares: is_wanted.then(BTreeMap::new), ..self }
    }

    pub fn allocate(&mut self, bytes: u64) -> Result<u64> {
        require(bytes <= MAX_BYTES, OUT_OF_MEMORY)?;
        if bytes > MAX_PACKED_BYTES {
            return self.add_pages(bytes.next_multiple_of(PAGE_BYTES));
        }
        let bytes = bytes.next_multiple_of(BLOCK_ALIGNMENT);
        if let Some(address) = self.gaps.take(bytes) {
            return Ok(address);
        }
        let page = self.add_pages(PAGE_BYTES)?;
        self.gaps.give(page + bytes, PAGE_BYTES - bytes);
        Ok(page)
    }

    pub fn free(&mut self, address: u64, bytes: u64) {
        let page = address - address % PAGE_BYTES;
        if bytes > MAX_PACKED_BYTES
            || self.gaps.give(address, bytes.next_multiple_of(BLOCK_ALIGNMENT)) == PAGE_BYTES
        {
            self.gaps.remove(page);
            if let Some(Pages { region, .. }) = self.pages.remove(&page)
                && let Some(spares) = &mut self.spares
                && region.bytes() <= MAX_SPARE_BYTES
                && !region.is_shared()
            {
                spares.insert(region.bytes(), region);
            }
        }
    }

    /// How many separate runs of pages it holds.
    pub fn runs(&self) -> usize {
        self.pages.len()
    }

    /// The pages that a block lies on.
    pub fn region(&mut self, address: u64) -> Option<&mut Region> {
        self.pages.range_mut(..=address).next_back().map(|(_, pages)| &mut pages.region)
    }

    /// Brings part of a managed block onto the card. What doesn't fit stays on the host.
    pub fn touch(&mut self, address: u64, bytes: u64) {
        let Some((_, pages)) = self.pages.range_mut(..=address).next_back() else { return };
        for page in address / PAGE_BYTES..(address + bytes).div_ceil(PAGE_BYTES) {
            if !pages.resident.contains(&page) {
                if pages.charge.resize(pages.charge.bytes() + PAGE_BYTES).is_err() {
                    return;
                }
                pages.resident.insert(page);
            }
        }
    }

    /// Moves the pages that part of a managed block lies on back to the host.
    pub fn evict(&mut self, address: u64, bytes: u64) {
        let Some((_, pages)) = self.pages.range_mut(..=address).next_back() else { return };
        let evicted = address / PAGE_BYTES..(address + bytes).div_ceil(PAGE_BYTES);
        pages.resident.retain(|page| !evicted.contains(page));
        pages.charge.resize(pages.resident.len() as u64 * PAGE_BYTES).ok();
    }

    fn add_pages(&mut self, bytes: u64) -> Result<u64> {
        let mut charge =
            self.gpu.filter(|_| self.on_demand).map_or(Charge::listed(self.gpu), Charge::unlisted);
        if !self.on_demand {
            charge.resize(bytes)?;
        }
        let spare = self.spares.as_mut().and_then(|spares| spares.remove(&bytes));
        let region = spare.map_or_else(|| Region::new(bytes), Ok)?;
        let address = region.address();
        self.pages.insert(address, Pages { region, charge, resident: BTreeSet::new() });
        Ok(address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn held_mib(heap: &Heap) -> u64 {
        heap.pages.values().map(|pages| pages.charge.bytes()).sum::<u64>() >> 20
    }

    fn mib_for(count: usize, bytes: u64) -> u64 {
        let mut heap = Heap::new(None, false);
        (0..count).for_each(|_| assert!(heap.allocate(bytes).unwrap().is_multiple_of(512)));
        held_mib(&heap)
    }

    #[test]
    fn packs_as_the_h100_does() {
        assert_eq!(mib_for(64, 700_000), 64);
        assert_eq!(mib_for(64, 300_000), 22);
        assert_eq!(mib_for(4096, 1), 2);
        assert_eq!(mib_for(2, 1 << 20), 2);
        assert_eq!(mib_for(2, (1 << 20) + 1), 4);
    }

    #[test]
    fn a_page_goes_back_with_its_last_block() {
        let mut heap = Heap::new(None, false);
        let blocks = [(); 3].map(|()| heap.allocate(1000).unwrap());
        for (block, left_mib) in [(blocks[0], 2), (blocks[2], 2), (blocks[1], 0)] {
            heap.free(block, 1000);
            assert_eq!(held_mib(&heap), left_mib);
        }
        heap.allocate(1000).unwrap();
        assert_eq!(held_mib(&heap), 2);
    }

    #[test]
    fn managed_pages_count_only_while_resident() {
        let mut heap = Heap::new(None, true);
        let block = heap.allocate(10 << 20).unwrap();
        assert_eq!(held_mib(&heap), 0);
        heap.touch(block + PAGE_BYTES - 1, 2);
        heap.touch(block, 1);
        assert_eq!(held_mib(&heap), 4);
        heap.evict(block, 1);
        assert_eq!(held_mib(&heap), 2);
    }
}
