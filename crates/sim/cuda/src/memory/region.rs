//! Host address space that stands in for device memory.
//!
//! A device address is a real address of this process, so contents survive a round trip. The host
//! pays only for the pages that are written.

use super::PAGE_BYTES;
use super::contents::Contents;
use crate::prelude::*;
use std::fs::File;
use std::os::fd::AsRawFd;

/// More than any process can map, and small enough for sums of sizes not to overflow.
pub const MAX_BYTES: u64 = 1 << 47;
const ANONYMOUS: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;

pub struct Region {
    /// The mapping, which has slack before `address` for alignment.
    mapped: Ptr<c_void>,
    mapped_bytes: usize,
    address: u64,
    bytes: u64,
    /// Present once other processes can map it.
    shared: Option<Contents>,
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
        Ok(Self {
            mapped,
            mapped_bytes,
            address: mapped.address().next_multiple_of(alignment),
            bytes,
            shared: None,
        })
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn is_shared(&self) -> bool {
        self.shared.is_some()
    }

    /// Puts part of a file, or with none fresh memory, behind part of the region.
    pub fn map(&self, address: u64, bytes: u64, source: Option<(&File, u64)>) -> Result {
        let inside =
            address >= self.address && address.saturating_add(bytes) <= self.address + self.bytes;
        require(inside, INVALID_VALUE)?;
        let (flags, descriptor, offset) = match source {
            Some((file, offset)) => (libc::MAP_SHARED, file.as_raw_fd(), offset.try_into()?),
            None => (ANONYMOUS, -1, 0),
        };
        let (start, bytes, flags) =
            (address as *mut c_void, bytes.try_into()?, flags | libc::MAP_FIXED);
        // SAFETY: only pages of this region are replaced.
        let mapped = unsafe { libc::mmap(start, bytes, READ_WRITE, flags, descriptor, offset) };
        require(mapped != libc::MAP_FAILED, OUT_OF_MEMORY)
    }

    /// Lets other processes map the region, and returns the id of its contents.
    pub fn share(&mut self) -> Result<u64> {
        if let Some(contents) = &self.shared {
            return Ok(contents.id);
        }
        // SAFETY: the region is mapped and readable for as long as it exists.
        let bytes = unsafe {
            std::slice::from_raw_parts(self.address as *const u8, self.bytes.try_into()?)
        };
        let (contents, file) = Contents::from_written(bytes)?;
        self.back_with(contents, &file)
    }

    /// The same, cheaply, for a region that holds nothing yet.
    pub fn share_empty(&mut self) -> Result<u64> {
        let contents = Contents::new();
        let file = Contents::create(contents.id, self.bytes)?;
        self.back_with(contents, &file)
    }

    fn back_with(&mut self, contents: Contents, file: &File) -> Result<u64> {
        self.map(self.address, self.bytes, Some((file, 0)))?;
        Ok(self.shared.insert(contents).id)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the mapping is this region's own.
        unsafe { libc::munmap(self.mapped.raw(), self.mapped_bytes) };
    }
}
