//! `dlsym`. The real one finds its caller from the return address, so every lookup that isn't
//! ours must reach it by a jump, or `RTLD_NEXT` and `RTLD_DEFAULT` would break for other libraries.

use super::hook::{Hook, HookList};
use crate::driver::objects::{self, AddressInfo, Dlsym, Object, in_one_object, real_dlsym};
use std::ffi::{CStr, c_char, c_void};
use std::ptr::{NonNull, null_mut};

/// # Safety
/// `name` is null or a C string.
unsafe fn hook_named<Hooks: HookList>(name: *const c_char) -> Option<&'static Hook> {
    // SAFETY: the caller's promise.
    let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) })?;
    let is_nvidia = name.to_bytes().starts_with(b"cu") || name.to_bytes().starts_with(b"nvml");
    is_nvidia.then(|| Hooks::all().find(|hook| hook.target.real.name == name))?
}

/// Chooses the function that `dlsym` jumps to. For a name that we don't hook it takes no lock and
/// allocates nothing, because a replacement `malloc` may be the caller.
pub unsafe extern "C" fn choose<Hooks: HookList>(
    handle: *mut c_void,
    name: *const c_char,
    caller: *const c_void,
) -> Dlsym {
    // SAFETY: `dlsym`'s contract.
    match unsafe { hook_named::<Hooks>(name) } {
        None => real_dlsym(),
        Some(hook) if handle == libc::RTLD_NEXT => choose_next::<Hooks>(hook, caller),
        Some(_) => find_hooked::<Hooks>,
    }
}

/// `RTLD_NEXT` gives the hook wherever it would have given the driver's function. Hooks go straight
/// to the driver, so a library that wraps what it gets can't make a loop.
#[cold]
fn choose_next<Hooks: HookList>(hook: &Hook, caller: *const c_void) -> Dlsym {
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
            give_hook::<Hooks>
        }
        Err(_) if precedes_us && next.is_none() => find_past_us,
        _ => real_dlsym(),
    }
}

unsafe extern "C" fn give_hook<Hooks: HookList>(
    _: *mut c_void,
    name: *const c_char,
) -> *mut c_void {
    // SAFETY: the name is that of a call to `dlsym`. One that succeeds leaves no error behind.
    unsafe {
        libc::dlerror();
        hook_named::<Hooks>(name).map_or(null_mut(), |hook| hook.ours)
    }
}

/// Our export must not stand in for a function that the driver lacks.
unsafe extern "C" fn find_past_us(_: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the name is that of a call to `dlsym`.
    let answer = unsafe { real_dlsym()(libc::RTLD_NEXT, name) };
    // As a tail call, it would search from our caller instead of from us.
    std::hint::black_box(answer)
}

unsafe extern "C" fn find_hooked<Hooks: HookList>(
    handle: *mut c_void,
    name: *const c_char,
) -> *mut c_void {
    // SAFETY: the arguments are those of a call to `dlsym`, and only an open handle gives an answer.
    unsafe {
        let Some(hook) = hook_named::<Hooks>(name) else { return null_mut() };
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
                warn_of_second_driver::<Hooks>(answer);
                answer
            }
            _ => answer,
        }
    }
}

/// Any other library that defines a driver function is a wrapper, which will come to our hooks.
#[cold]
fn warn_of_second_driver<Hooks: HookList>(answer: *mut c_void) {
    let Some(place) = AddressInfo::of(answer) else { return };
    let path = place.path.to_string_lossy();
    let is_driver = path.rsplit('/').next().is_some_and(|file| file.starts_with("libcuda.so"));
    if is_driver && Hooks::has_limits() {
        log_once!(Warn, "{path:?} is a second copy of the driver; limits hold only on the first");
    }
}
