//! `cuGetProcAddress`, through which the CUDA runtime finds every other function.

use super::hook::{Hook, HookList};
use super::unhooked::behind_gate;
use crate::Status;
use crate::driver::objects::AddressInfo;
use gpufrac_driver::cuda::*;
use std::ffi::{CStr, c_char, c_int, c_void};

/// Every version of each function that has a hooked version.
const FAMILIES: &[EntryPoint] = &include!(concat!(env!("OUT_DIR"), "/families.rs"));

/// # Safety
/// `name` is null or a C string, and `found` is null or holds the driver's answer.
pub unsafe fn swap<Hooks: HookList>(
    name: *const c_char,
    found: *mut *mut c_void,
    version: c_int,
    flags: u64,
) -> Status {
    // SAFETY: the caller's promise.
    unsafe {
        if !name.is_null()
            && let Some(found) = found.as_mut().filter(|found| !found.is_null())
            && let Ok(text) = CStr::from_ptr(name).to_str()
        {
            let hook = hook_for::<Hooks>(text, *found, version, flags);
            *found = hook.map_or_else(|| behind_gate(CStr::from_ptr(name), *found), |it| it.ours);
        }
    }
    Ok(())
}

fn export(hook: &Hook) -> &'static [u8] {
    hook.target.real.name.to_bytes()
}

fn hook_for<Hooks: HookList>(
    name: &str,
    answer: *mut c_void,
    version: c_int,
    flags: u64,
) -> Option<&'static Hook> {
    let is_version_of_name =
        |hook: &&Hook| matches!(export(hook).strip_prefix(name.as_bytes()), Some([] | [b'_', ..]));
    let family = || Hooks::all().filter(is_version_of_name);
    family().next()?;
    let per_thread = flags & u64::from(CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) != 0;
    let is_answer = |hook: &&Hook| hook.target.real.address() == Ok(answer) || hook.ours == answer;
    let listed = |version| Some(resolve_among(FAMILIES, name, version, per_thread).ok()?.export);
    let hook_of = |listed: &str| family().find(|hook| export(hook) == listed.as_bytes());
    // The listed export is tried first, since a linker may fold twins into one address.
    if let Some(hook) =
        listed(version).and_then(hook_of).into_iter().chain(family()).find(is_answer)
    {
        return Some(hook);
    }

    let is_known = match AddressInfo::of(answer).and_then(|place| place.export) {
        // A version that needs no hook, or one that is newer than we are.
        Some(symbol) if is_unhooked_version::<Hooks>(name, &symbol) => {
            FAMILIES.iter().any(|entry| entry.export.as_bytes() == symbol.to_bytes())
        }
        _ => match version_in_force(version).and_then(listed) {
            Some(listed) => return hook_of(listed).inspect(|hook| hook.target.set_wrapper(answer)),
            None => false,
        },
    };
    if !is_known && Hooks::has_limits() {
        log_once!(
            Warn,
            "the driver's {name} for CUDA version {version} is unknown to this gpufrac, \
             so calls to it escape the limits; upgrade gpufrac"
        );
    }
    None
}

/// Whether `symbol` is named as the driver names versions of `name`, and is none of our hooks.
fn is_unhooked_version<Hooks: HookList>(name: &str, symbol: &CStr) -> bool {
    let suffix = symbol.to_bytes().strip_prefix(name.as_bytes());
    matches!(suffix, Some([] | [b'_', b'v', b'0'..=b'9', ..] | [b'_', b'p', b't', ..]))
        && Hooks::all().all(|hook| hook.target.real.name != symbol)
}

/// The version that decides the signature, unless it is newer than the headers we were built from.
fn version_in_force(asked: c_int) -> Option<c_int> {
    let mut driver = asked;
    // SAFETY: it writes one integer, and works before `cuInit`.
    let _ = unsafe { real!(cuda::cuDriverGetVersion(&raw mut driver)) };
    Some(asked.min(driver)).filter(|&version| i64::from(version) <= CUDA_VERSION.into())
}
