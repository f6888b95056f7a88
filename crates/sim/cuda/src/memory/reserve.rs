//! What a pool holds: 32 MiB chunks, taken when an allocation needs them and kept after a free.
//!
//! Blocks lie side by side in one range of addresses. A chunk with no block on it is spare, and
//! can back any other part of the range, as the driver's remapping allows.

use super::gaps::Gaps;
use super::{BLOCK_ALIGNMENT, Charge, POOL_CHUNK_BYTES, Region};
use crate::prelude::*;
use std::ops::Range;

pub struct Reserve {
    charge: Charge,
    limit_bytes: u64,
    /// Mapped on first use.
    region: Option<Region>,
    gaps: Gaps,
    /// How many blocks lie on each chunk that has any.
    occupied: BTreeMap<u64, u32>,
    pub used_bytes: u64,
}

fn chunks(address: u64, bytes: u64) -> Range<u64> {
    address / POOL_CHUNK_BYTES..(address + bytes).div_ceil(POOL_CHUNK_BYTES)
}

impl Reserve {
    pub fn new(gpu: Option<usize>, limit_bytes: u64) -> Self {
        let (charge, gaps) = (Charge::listed(gpu), Gaps::new(u64::MAX));
        Self { charge, limit_bytes, region: None, gaps, occupied: BTreeMap::new(), used_bytes: 0 }
    }

    pub fn reserved_bytes(&self) -> u64 {
        self.charge.bytes()
    }

    pub fn occupied_bytes(&self) -> u64 {
        self.occupied.len() as u64 * POOL_CHUNK_BYTES
    }

    pub fn region(&mut self) -> Result<&mut Region> {
        let region = match self.region.take() {
            Some(region) => region,
            None => {
                // Twice the limit leaves room for gaps between blocks.
                let span = self.limit_bytes.saturating_mul(2).next_multiple_of(POOL_CHUNK_BYTES);
                let region = Region::aligned(span, POOL_CHUNK_BYTES)?;
                self.gaps.give(region.address(), span);
                region
            }
        };
        Ok(self.region.insert(region))
    }

    pub fn allocate(&mut self, bytes: u64) -> Result<u64> {
        require(bytes <= self.limit_bytes, OUT_OF_MEMORY)?;
        self.region()?;
        let address =
            self.gaps.take(bytes.next_multiple_of(BLOCK_ALIGNMENT)).ok_or(OUT_OF_MEMORY)?;
        chunks(address, bytes).for_each(|chunk| *self.occupied.entry(chunk).or_default() += 1);
        self.used_bytes += bytes;
        let needed_bytes = self.occupied_bytes().max(self.reserved_bytes());
        let allowed = needed_bytes <= self.limit_bytes.next_multiple_of(POOL_CHUNK_BYTES);
        let grown = require(allowed, OUT_OF_MEMORY).and_then(|()| self.charge.resize(needed_bytes));
        grown.inspect_err(|_| self.free(address, bytes)).map(|()| address)
    }

    pub fn free(&mut self, address: u64, bytes: u64) {
        self.gaps.give(address, bytes.next_multiple_of(BLOCK_ALIGNMENT));
        self.used_bytes -= bytes;
        for chunk in chunks(address, bytes) {
            if *self.occupied.entry(chunk).and_modify(|blocks| *blocks -= 1).or_default() == 0 {
                self.occupied.remove(&chunk);
            }
        }
    }

    /// Gives back spare chunks, as long as at least `keep_bytes` stay.
    pub fn trim(&mut self, keep_bytes: u64) {
        let keep_bytes = keep_bytes.min(self.reserved_bytes()).next_multiple_of(POOL_CHUNK_BYTES);
        self.charge.resize(keep_bytes.max(self.occupied_bytes())).ok();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    #[test]
    fn grows_as_the_h100_does() {
        for (bytes, reserved_mib) in [(1, 32), (33 * MIB, 64), (100 * MIB, 128)] {
            let mut reserve = Reserve::new(None, 1024 * MIB);
            reserve.allocate(bytes).unwrap();
            assert_eq!(reserve.reserved_bytes(), reserved_mib * MIB);
        }
    }

    #[test]
    fn keeps_spare_chunks_until_trimmed() {
        let mut reserve = Reserve::new(None, 1024 * MIB);
        let large = reserve.allocate(96 * MIB).unwrap();
        reserve.allocate(1).unwrap();
        reserve.free(large, 96 * MIB);
        assert_eq!(reserve.reserved_bytes(), 128 * MIB);
        reserve.trim(33 * MIB);
        assert_eq!(reserve.reserved_bytes(), 64 * MIB);
        reserve.trim(0);
        assert_eq!(reserve.reserved_bytes(), 32 * MIB);
    }

    #[test]
    fn a_refusal_changes_nothing() {
        let mut reserve = Reserve::new(None, 64 * MIB);
        reserve.allocate(40 * MIB).unwrap();
        assert_eq!(reserve.allocate(40 * MIB), Err(OUT_OF_MEMORY));
        assert_eq!((reserve.used_bytes, reserve.reserved_bytes()), (40 * MIB, 64 * MIB));
        assert!(reserve.allocate(24 * MIB).is_ok());
    }
}
