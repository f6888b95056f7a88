//! Our `dlsym`. The real one finds its caller from the return address, so every lookup that isn't
//! ours must reach it by a jump, or `RTLD_NEXT` and `RTLD_DEFAULT` would break for other libraries.

use super::hook::Hook;
use std::arch::naked_asm;
use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

/// The first version of `dlsym` on this architecture, which every later glibc keeps.
const VERSION: &CStr = if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };

pub fn real_dlsym() -> Dlsym {
    unsafe extern "C" fn find_nothing(_: *mut c_void, _: *const c_char) -> *mut c_void {
        null_mut()
    }
    static REAL: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
    let mut real = REAL.load(Relaxed);
    if real.is_null() {
        // SAFETY: both names are C strings.
        real = unsafe { libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), VERSION.as_ptr()) };
        REAL.store(real, Relaxed);
    }
    // SAFETY: this is null or glibc's `dlsym`, which has this signature.
    unsafe { std::mem::transmute::<*mut c_void, Option<Dlsym>>(real) }.unwrap_or(find_nothing)
}

/// # Safety
/// `name` is null or a C string.
unsafe fn hook_named(name: *const c_char) -> Option<&'static Hook> {
    // SAFETY: the caller's promise.
    let name = unsafe { CStr::from_ptr(name.as_ref()?) };
    let is_nvidia = name.to_bytes().starts_with(b"cu") || name.to_bytes().starts_with(b"nvml");
    is_nvidia.then(|| super::hooks().find(|hook| hook.real.name == name))?
}

/// Chooses the function that `dlsym` jumps to. Takes no lock and allocates nothing, because a
/// replacement `malloc` may be the caller.
unsafe extern "C" fn choose(handle: *mut c_void, name: *const c_char) -> Dlsym {
    // SAFETY: `dlsym`'s contract.
    let is_ours = handle != libc::RTLD_NEXT && unsafe { hook_named(name) }.is_some();
    if is_ours { find_hooked } else { real_dlsym() }
}

unsafe extern "C" fn find_hooked(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the arguments are those of a call to `dlsym`.
    unsafe {
        let Some(hook) = hook_named(name) else { return null_mut() };
        // Our own lookups come first, so that `dlerror` describes the program's.
        let real = hook.real.address();
        match real_dlsym()(handle, name) {
            answer if Ok(answer) == real => (hook.ours)(),
            // Our export must not stand in for a function that the driver lacks.
            answer if answer == (hook.ours)() && real.is_err() => {
                real_dlsym()(libc::RTLD_NEXT, name)
            }
            answer => answer,
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    naked_asm!(
        "endbr64",
        "push rdi",
        "push rsi",
        "sub rsp, 8",
        "call {choose}",
        "add rsp, 8",
        "pop rsi",
        "pop rdi",
        "jmp rax",
        choose = sym choose,
    )
}
