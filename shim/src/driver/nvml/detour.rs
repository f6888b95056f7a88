//! Sending a thread's NVML calls elsewhere, while the process is swapped out and they would block.

use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

/// Stands for any of NVML's functions: they take at most eight arguments, none of them a float.
pub type Proxy = unsafe extern "C" fn(u64, u64, u64, u64, u64, u64, u64, u64) -> u32;

static PROXY: AtomicPtr<c_void> = AtomicPtr::new(null_mut());

thread_local! {
    static IS_ON: Cell<bool> = const { Cell::new(false) };
    static CALLEE: Cell<(&'static CStr, *mut c_void)> = const { Cell::new((c"", null_mut())) };
}

pub fn install(proxy: Proxy) {
    PROXY.store(proxy as *mut c_void, Release);
}

pub fn set(is_on: bool) {
    IS_ON.set(is_on);
}

pub fn is_on() -> bool {
    IS_ON.get()
}

/// What to call next, in place of NVML's function `name` at `address`.
pub fn route(name: &'static CStr, address: *mut c_void) -> *mut c_void {
    let proxy = PROXY.load(Acquire);
    if proxy.is_null() || !is_on() {
        return address;
    }
    CALLEE.set((name, address));
    proxy
}

/// For the proxy: the function that it has been called in place of.
pub fn callee() -> (&'static CStr, *mut c_void) {
    CALLEE.get()
}
