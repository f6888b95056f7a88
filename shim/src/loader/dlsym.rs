//! `dlsym`. The real one finds its caller from the return address, so every lookup that isn't
//! ours must reach it by a jump, or `RTLD_NEXT` and `RTLD_DEFAULT` would break for other libraries.

use super::hook::{Hook, HookList};
use super::unhooked;
use crate::driver::objects::{self, AddressInfo, Dlsym, Object, in_one_object, real_dlsym};
use crate::gate;
use std::ffi::{CStr, c_char, c_void};
use std::ptr::{NonNull, null_mut};

/// # Safety
/// `name` is null or a C string.
unsafe fn drivers_name<'a>(name: *const c_char) -> Option<&'a CStr> {
    // SAFETY: the caller's promise.
    let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) })?;
    matches!(name.to_bytes(), [b'c', b'u', b'A'..=b'Z', ..] | [b'n', b'v', b'm', b'l', ..])
        .then_some(name)
}

/// # Safety
/// `name` is null or a C string.
unsafe fn hook_named<Hooks: HookList>(name: *const c_char) -> Option<&'static Hook> {
    // SAFETY: the caller's promise.
    let name = unsafe { drivers_name(name) }?;
    Hooks::all().find(|hook| hook.target.real.name == name)
}

/// Chooses the function that `dlsym` jumps to. For a name that isn't the driver's it takes no lock and
/// allocates nothing, because a replacement `malloc` may be the caller.
pub unsafe extern "C" fn choose<Hooks: HookList>(
    handle: *mut c_void,
    name: *const c_char,
    caller: *const c_void,
) -> Dlsym {
    // SAFETY: `dlsym`'s contract.
    let Some(text) = (unsafe { drivers_name(name) }) else { return real_dlsym() };
    // SAFETY: as above.
    match unsafe { hook_named::<Hooks>(name) } {
        None if handle == libc::RTLD_NEXT => choose_next_unhooked(text, caller),
        None if handle == libc::RTLD_DEFAULT && !unhooked::is_exported(text) => real_dlsym(),
        None => find_unhooked,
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

/// The real `dlsym` finds our export, or else its caller is a wrapper that calls reach through the
/// gate. Only an export that leads nowhere has to be passed over.
#[cold]
fn choose_next_unhooked(name: &CStr, caller: *const c_void) -> Dlsym {
    let finds_ours = || {
        let later = objects::paths_after(caller);
        let first = later.iter().find_map(|path| objects::definition(path, name));
        first.is_some_and(|(_, address)| objects::is_ours(address))
    };
    let is_dead_end = unhooked::is_exported(name) && unhooked::next_definition(name).is_err();
    if is_dead_end && finds_ours() { find_past_us } else { real_dlsym() }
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

unsafe extern "C" fn find_unhooked(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the arguments are those of a call to `dlsym`.
    unsafe {
        let (text, mut answer) = (CStr::from_ptr(name), real_dlsym()(handle, name));
        if answer.is_null() {
            return answer;
        }
        let is_exported = unhooked::is_exported(text);
        // Finding an address's object is slow, and the first test mostly spares it.
        if is_exported
            && answer == real_dlsym()(libc::RTLD_DEFAULT, name)
            && objects::is_ours(answer)
        {
            let Ok(next) = unhooked::next_definition(text) else {
                return find_past_us(handle, name);
            };
            answer = next;
        }
        let is_drivers = || is_exported || unhooked::library_of(text).symbol(text) == Ok(answer);
        let answer = if !gate::is_absent() && is_drivers() {
            unhooked::behind_gate(text, answer)
        } else {
            answer
        };
        libc::dlerror();
        answer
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
