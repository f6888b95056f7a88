//! The bytes behind memory that has several addresses, in this process or in others.

use crate::prelude::*;
use std::fs::File;
use std::os::unix::fs::FileExt;

/// A sparse file in the machine's folder, created when first opened and removed when dropped.
pub struct Contents {
    pub id: u64,
}

impl Contents {
    pub fn new() -> Self {
        Self { id: client().unique_id() }
    }

    pub fn create(id: u64, bytes: u64) -> Result<File> {
        let path = client().machine().contents_path(id);
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        file.set_len(bytes)?;
        Ok(file)
    }

    /// Fails if the owner has freed the memory.
    pub fn open(id: u64) -> Result<File> {
        let path = client().machine().contents_path(id);
        File::options().read(true).write(true).open(path).map_err(|_| INVALID_HANDLE)
    }

    /// Starts with a copy of what has been written to `bytes`, which must start on a page.
    pub fn from_written(bytes: &[u8]) -> Result<(Self, File)> {
        let contents = Self::new();
        let file = Self::create(contents.id, bytes.len() as u64)?;
        let page_bytes = usize::try_from(host_page_bytes())?;
        let mut resident = vec![0_u8; bytes.len().div_ceil(page_bytes)];
        // SAFETY: the range is mapped, and the vector has an entry for each of its pages.
        let status = unsafe {
            libc::mincore(bytes.as_ptr().cast_mut().cast(), bytes.len(), resident.as_mut_ptr())
        };
        require(status == 0, OPERATING_SYSTEM)?;
        for (nth, page) in
            bytes.chunks(page_bytes).enumerate().filter(|(nth, _)| resident[*nth] & 1 != 0)
        {
            file.write_all_at(page, (nth * page_bytes) as u64)?;
        }
        Ok((contents, file))
    }
}

impl Drop for Contents {
    fn drop(&mut self) {
        std::fs::remove_file(client().machine().contents_path(self.id)).ok();
    }
}

pub fn host_page_bytes() -> u64 {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) }.unsigned_abs()
}
