//! The ways in which NVML hands back a value, a list or a string.

use super::Result;
use gpufrac_driver::nvml::{NVML_DEVICE_UUID_V2_BUFFER_SIZE, NVML_ERROR_INSUFFICIENT_SIZE};
use gpufrac_policy::TenantName;
use std::ffi::{CStr, c_char, c_uint};
use std::ptr::null_mut;

/// What a query writes to its last argument.
pub fn fetch<T: Default>(query: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    let mut value = T::default();
    query(&raw mut value).map(|()| value)
}

/// A list of at most `most` entries.
pub fn fetch_up_to<T: Default + Clone>(
    most: c_uint,
    list: impl FnOnce(*mut T, *mut c_uint) -> Result<()>,
) -> Result<Vec<T>> {
    let (mut all, mut count) = (vec![T::default(); most as usize], most);
    list(all.as_mut_ptr(), &raw mut count)?;
    all.truncate(count as usize);
    Ok(all)
}

/// A list that never changes, from a query that gives its length when it has no buffer.
pub fn fetch_all<T: Default + Clone>(
    list: impl Fn(*mut T, *mut c_uint) -> Result<()>,
) -> Result<Vec<T>> {
    fetch_up_to(fetch(|count| list(null_mut(), count))?, list)
}

/// A list that may grow between calls, from a query that refuses a buffer that is too short.
pub fn fetch_growing<T: Default + Clone>(
    list: impl Fn(*mut T, *mut c_uint) -> Result<()>,
) -> Result<Vec<T>> {
    const MOST: c_uint = 1 << 20;
    // Usually enough for one call.
    let mut room = 4096;
    loop {
        match fetch_up_to(room, &list) {
            Err(error) if error.code == NVML_ERROR_INSUFFICIENT_SIZE && room < MOST => room *= 4,
            outcome => return outcome,
        }
    }
}

/// A name or a UUID, safe to print.
pub fn text(fill: impl FnOnce(*mut c_char, c_uint) -> Result<()>) -> Result<String> {
    const LENGTH: c_uint = NVML_DEVICE_UUID_V2_BUFFER_SIZE;
    let mut buffer = [0u8; LENGTH as usize];
    fill(buffer.as_mut_ptr().cast(), LENGTH)?;
    let text = CStr::from_bytes_until_nul(&buffer).unwrap_or_default();
    Ok(TenantName::lossy(&text.to_string_lossy()).to_string())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nvml::Error;
    use std::cell::Cell;

    /// A list of `first` entries that gains `growth` after each call.
    fn fetch_length(first: c_uint, growth: c_uint) -> Result<usize> {
        let length = Cell::new(first);
        let list = |_: *mut u8, count: *mut c_uint| {
            let needed = length.replace(length.get() + growth);
            // SAFETY: `count` points to the caller's local.
            let has_room = unsafe { count.replace(needed) } >= needed;
            let short = Error { code: NVML_ERROR_INSUFFICIENT_SIZE, text: String::new() };
            has_room.then_some(()).ok_or(short)
        };
        fetch_growing(list).map(|all| all.len())
    }

    #[test]
    fn a_list_that_outgrows_its_buffer_is_read_whole_and_an_endless_one_fails() {
        assert_eq!(fetch_length(3, 1), Ok(3));
        assert_eq!(fetch_length(5000, 20_000), Ok(45_000));
        assert!(fetch_length(1 << 30, 0).is_err());
    }
}
