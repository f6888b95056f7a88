//! Our `dlsym`. The real one finds its caller from the return address, so every lookup that isn't
//! ours must reach it by a jump, or `RTLD_NEXT` and `RTLD_DEFAULT` would break for other libraries.

use super::hook::Hook;
use super::in_one_object;
use super::objects::{self, Object};
use std::arch::naked_asm;
use std::ffi::{CStr, c_char, c_void};
use std::ptr::{NonNull, null_mut};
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
    let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) })?;
    let is_nvidia = name.to_bytes().starts_with(b"cu") || name.to_bytes().starts_with(b"nvml");
    is_nvidia.then(|| super::hooks().find(|hook| hook.target.real.name == name))?
}

/// Chooses the function that `dlsym` jumps to. For a name that we don't hook it takes no lock and
/// allocates nothing, because a replacement `malloc` may be the caller.
unsafe extern "C" fn choose(
    handle: *mut c_void,
    name: *const c_char,
    caller: *const c_void,
) -> Dlsym {
    // SAFETY: `dlsym`'s contract.
    match unsafe { hook_named(name) } {
        None => real_dlsym(),
        Some(hook) if handle == libc::RTLD_NEXT => choose_next(hook, caller),
        Some(_) => find_hooked,
    }
}

/// `RTLD_NEXT` gives the hook wherever it would have given the driver's function. Hooks go straight
/// to the driver, so a library that wraps what it gets can't make a loop.
#[cold]
fn choose_next(hook: &Hook, caller: *const c_void) -> Dlsym {
    let real = &hook.target.real;
    real.library.search();
    let later = objects::paths_after(caller);
    let (ours, mut next) = (hook.ours, None);
    let mut precedes_us = false;
    for (_, address) in later.iter().filter_map(|path| objects::definition(path, real.name)) {
        precedes_us |= address == ours;
        next = next.or(Some(address).filter(|&address| address != ours));
    }
    match real.address() {
        Ok(driver) if next.is_none_or(|next| next == driver) && !in_one_object(caller, driver) => {
            give_hook
        }
        Err(_) if precedes_us && next.is_none() => find_past_us,
        _ => real_dlsym(),
    }
}

unsafe extern "C" fn give_hook(_: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the name is that of a call to `dlsym`. One that succeeds leaves no error behind.
    unsafe {
        libc::dlerror();
        hook_named(name).map_or(null_mut(), |hook| hook.ours)
    }
}

/// Our export must not stand in for a function that the driver lacks.
unsafe extern "C" fn find_past_us(_: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the name is that of a call to `dlsym`.
    let answer = unsafe { real_dlsym()(libc::RTLD_NEXT, name) };
    // As a tail call, it would search from our caller instead of from us.
    std::hint::black_box(answer)
}

unsafe extern "C" fn find_hooked(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the arguments are those of a call to `dlsym`, and only an open handle gives an answer.
    unsafe {
        let Some(hook) = hook_named(name) else { return null_mut() };
        let (real, ours) = (&hook.target.real, hook.ours);
        let answer = real_dlsym()(handle, name);
        if answer.is_null() {
            return answer;
        }
        if !real.library.is_found() {
            match NonNull::new(handle).filter(|_| answer != ours) {
                Some(handle) => Object::holding(answer, handle)
                    .into_iter()
                    .for_each(|object| real.library.adopt(object)),
                None => real.library.search(),
            }
        }
        match real.address() {
            Ok(driver) if answer == driver => ours,
            Err(_) if answer == ours => find_past_us(handle, name),
            Ok(_) if answer != ours => {
                warn_of_second_driver(answer);
                answer
            }
            _ => answer,
        }
    }
}

/// Any other library that defines a driver function is a wrapper, which will come to our hooks.
#[cold]
fn warn_of_second_driver(answer: *mut c_void) {
    let Some(place) = objects::Place::of(answer) else { return };
    let path = place.path.to_string_lossy();
    let is_driver = path.rsplit('/').next().is_some_and(|file| file.starts_with("libcuda.so"));
    if is_driver && matches!(crate::session::Session::get(), Ok(Some(_))) {
        log_once!(Warn, "{path:?} is a second copy of the driver; limits hold only on the first");
    }
}

#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    naked_asm!(
        ".cfi_startproc",
        "endbr64",
        "mov rdx, [rsp]",
        "sub rsp, 24",
        ".cfi_adjust_cfa_offset 24",
        "mov [rsp], rdi",
        "mov [rsp + 8], rsi",
        "call {choose}",
        "mov rdi, [rsp]",
        "mov rsi, [rsp + 8]",
        "add rsp, 24",
        ".cfi_adjust_cfa_offset -24",
        "jmp rax",
        ".cfi_endproc",
        choose = sym choose,
    )
}

#[cfg(target_arch = "aarch64")]
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    naked_asm!(
        ".cfi_startproc",
        // `bti c`, in a form that every assembler takes.
        "hint #34",
        "stp x29, x30, [sp, #-32]!",
        ".cfi_def_cfa_offset 32",
        ".cfi_offset x29, -32",
        ".cfi_offset x30, -24",
        "mov x29, sp",
        "stp x0, x1, [sp, #16]",
        "mov x2, x30",
        "bl {choose}",
        // Only a jump through x16 or x17 may land on another function's `bti c`.
        "mov x16, x0",
        "ldp x0, x1, [sp, #16]",
        "ldp x29, x30, [sp], #32",
        ".cfi_def_cfa_offset 0",
        ".cfi_restore x29",
        ".cfi_restore x30",
        "br x16",
        ".cfi_endproc",
        choose = sym choose,
    )
}
