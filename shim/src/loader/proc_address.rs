//! `cuGetProcAddress`, through which the CUDA runtime finds every other function.

use crate::Status;
use gpufrac_driver::cuda::*;
use std::ffi::{c_char, c_int, c_void};

hooks! {
    cuda::[cuGetProcAddress](name: *const c_char, found: *mut *mut c_void, version: c_int, flags: u64)
        => |call| call.pass().and_then(|()| swap(found));
    cuda::[cuGetProcAddress_v2](
        name: *const c_char, found: *mut *mut c_void, version: c_int, flags: u64,
        outcome: *mut CUdriverProcAddressQueryResult,
    ) => |call| call.pass().and_then(|()| swap(found));
}

/// # Safety
/// `found` is null or holds the driver's answer.
unsafe fn swap(found: *mut *mut c_void) -> Status {
    // SAFETY: the caller's promise.
    if let Some(found) = unsafe { found.as_mut() }
        && let Some(hook) = super::hooks().find(|hook| hook.real.address() == Ok(*found))
    {
        *found = (hook.ours)();
    }
    Ok(())
}
