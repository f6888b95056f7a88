//! The ways in which NVML's C functions hand back a value or a list.

use super::Result;
use nvml_wrapper::error::NvmlError::InsufficientSize;
use nvml_wrapper_sys::bindings::*;
use std::ffi::c_uint;
use std::ptr::null_mut;

/// An integer, a handle or a structure of them. The -sys crate derives no `Default`.
///
/// # Safety
/// All zeros must be a valid value.
pub unsafe trait Output: Copy {
    // SAFETY: that is the trait's promise.
    const ZERO: Self = unsafe { std::mem::zeroed() };
}

macro_rules! outputs {
    // SAFETY: each holds only integers and raw pointers.
    ($($type:ty),+) => { $(unsafe impl Output for $type {})+ };
}
outputs! {
    u32, nvmlProcessInfo_t, nvmlGpuInstance_t, nvmlGpuInstanceInfo_t, nvmlGpuInstancePlacement_t,
    nvmlComputeInstance_t, nvmlComputeInstanceInfo_t, nvmlComputeInstancePlacement_t,
    nvmlComputeInstanceProfileInfo_t
}

/// What a query writes to its last argument.
pub fn fetch<T: Output>(query: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    let mut value = T::ZERO;
    query(&raw mut value).map(|()| value)
}

/// A list of at most `capacity` entries.
pub fn fetch_up_to<T: Output>(
    capacity: c_uint,
    list: impl FnOnce(*mut T, *mut c_uint) -> Result<()>,
) -> Result<Vec<T>> {
    let (mut all, mut count) = (vec![T::ZERO; capacity as usize], capacity);
    list(all.as_mut_ptr(), &raw mut count)?;
    all.truncate(count as usize);
    Ok(all)
}

/// A list that never changes, from a query that gives its length when it has no buffer.
pub fn fetch_all<T: Output>(list: impl Fn(*mut T, *mut c_uint) -> Result<()>) -> Result<Vec<T>> {
    fetch_up_to(fetch(|count| list(null_mut(), count))?, list)
}

/// A list that may grow between calls, from a query that refuses a buffer that is too short.
pub fn fetch_growing<T: Output>(
    list: impl Fn(*mut T, *mut c_uint) -> Result<()>,
) -> Result<Vec<T>> {
    const MAX_ENTRIES: c_uint = 1 << 20;
    // Usually enough for one call.
    let mut size = 4096;
    loop {
        match fetch_up_to(size, &list) {
            Err(error) if error.is(InsufficientSize(None)) && size < MAX_ENTRIES => size *= 4,
            outcome => return outcome,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::cell::Cell;

    /// A list of `first` entries that gains `growth` after each call.
    fn fetch_length(first: c_uint, growth: c_uint) -> Result<usize> {
        let length = Cell::new(first);
        let list = |_: *mut u32, count: *mut c_uint| {
            let needed = length.replace(length.get() + growth);
            // SAFETY: `count` points to the caller's local.
            let has_room = unsafe { count.replace(needed) } >= needed;
            has_room.then_some(()).ok_or(InsufficientSize(None).into())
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
