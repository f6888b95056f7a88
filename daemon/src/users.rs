//! Unix users.

use std::ffi::CString;
use std::mem::MaybeUninit;

pub fn current_uid() -> u32 {
    // SAFETY: `geteuid` takes nothing and can't fail.
    unsafe { libc::geteuid() }
}

pub(crate) fn uid_of(name: &str) -> Option<u32> {
    let name = CString::new(name).ok()?;
    let (mut entry, mut found) = (MaybeUninit::uninit(), std::ptr::null_mut());
    let mut strings = vec![0; 64 * 1024];
    // SAFETY: every pointer is to a live buffer of the size given. Afterwards `found` is null or
    // points to `entry`, filled in.
    unsafe {
        let (buffer, length) = (strings.as_mut_ptr(), strings.len());
        libc::getpwnam_r(name.as_ptr(), entry.as_mut_ptr(), buffer, length, &raw mut found);
        Some(found.as_ref()?.pw_uid)
    }
}
