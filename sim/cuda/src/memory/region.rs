//! Host address space that stands in for device memory.
//!
//! A device address is a real address of this process, so contents survive a round trip. The host
//! pays only for the pages that are written.

use super::PAGE_BYTES;
use crate::prelude::*;

/// More than any process can map, and small enough for sums of sizes not to overflow.
pub const MAX_BYTES: u64 = 1 << 47;
const ANONYMOUS: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;

pub struct Region {
    /// The mapping, which has slack before `address` for alignment.
    mapped: Ptr<c_void>,
    mapped_bytes: usize,
    address: u64,
}

impl Region {
    pub fn new(bytes: u64) -> Result<Self> {
        Self::aligned(bytes, PAGE_BYTES)
    }

    pub fn aligned(bytes: u64, alignment: u64) -> Result<Self> {
        require(bytes <= MAX_BYTES && alignment <= MAX_BYTES, OUT_OF_MEMORY)?;
        let mapped_bytes = usize::try_from(bytes + alignment)?;
        // SAFETY: the kernel chooses the address, so nothing that exists is touched.
        let start =
            unsafe { libc::mmap(std::ptr::null_mut(), mapped_bytes, READ_WRITE, ANONYMOUS, -1, 0) };
        require(start != libc::MAP_FAILED, OUT_OF_MEMORY)?;
        // SAFETY: this is the mapping just made. Huge pages would make small writes cost 2 MiB.
        let mapped = unsafe {
            libc::madvise(start, mapped_bytes, libc::MADV_NOHUGEPAGE);
            Ptr::new(start)
        };
        Ok(Self { mapped, mapped_bytes, address: mapped.address().next_multiple_of(alignment) })
    }

    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the mapping is this region's own.
        unsafe { libc::munmap(self.mapped.raw(), self.mapped_bytes) };
    }
}
