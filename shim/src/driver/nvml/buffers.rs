//! NVML's conventions for lists and for versioned structures.

use crate::Status;
use gpufrac_driver::nvml::*;
use std::ffi::c_uint;

/// Calls a list query with a count, and room for that many entries.
pub type Query<'a, Entry> = &'a dyn Fn(*mut c_uint, *mut Entry) -> Status;

/// Runs `query`, with more room each time that the list has outgrown it.
pub fn fetch<Entry: Default + Clone>(query: Query<Entry>) -> Status<Vec<Entry>> {
    const MAX_ENTRIES: c_uint = 1 << 16;
    let mut room: c_uint = 128;
    loop {
        let (mut count, mut entries) = (room, vec![Entry::default(); room as usize]);
        match query(&raw mut count, entries.as_mut_ptr()) {
            Err(NVML_ERROR_INSUFFICIENT_SIZE) if room < MAX_ENTRIES => {
                room = count.max(room).saturating_mul(2).min(MAX_ENTRIES);
            }
            result => {
                entries.truncate(count as usize);
                return result.map(|()| entries);
            }
        }
    }
}

/// Answers a list query as NVML does: with the count, and the entries if there is room for all.
///
/// # Safety
/// `entries` is null or has room for `count`.
pub unsafe fn deliver<Entry: Copy>(
    found: &[Entry],
    count: &mut c_uint,
    entries: *mut Entry,
) -> Status {
    let room = std::mem::replace(count, found.len().try_into().unwrap_or(c_uint::MAX));
    match found.len() {
        0 => Ok(()),
        needed if needed > room as usize || entries.is_null() => Err(NVML_ERROR_INSUFFICIENT_SIZE),
        needed => {
            // SAFETY: the caller's promise.
            unsafe { entries.copy_from_nonoverlapping(found.as_ptr(), needed) };
            Ok(())
        }
    }
}

/// The first word of a versioned structure: its size, with the version in the top byte.
#[allow(clippy::cast_possible_truncation, reason = "the structures are small")]
pub const fn version_word<Structure>(version: c_uint) -> c_uint {
    size_of::<Structure>() as c_uint | version << 24
}

/// The program's structure, if it is of version 1. In another, it and its entries may be of any size.
///
/// # Safety
/// `structure` is null, or as large as its first word says.
pub unsafe fn read_v1<Structure>(structure: *const Structure) -> Option<Structure> {
    // SAFETY: the caller's promise.
    unsafe {
        let version = *structure.cast::<c_uint>().as_ref()?;
        (version == version_word::<Structure>(1)).then(|| structure.read())
    }
}
