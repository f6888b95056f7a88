//! Modules and libraries. Nothing tells their size beforehand, so each is loaded, measured, and
//! unloaded again if it passed the quota.

use super::ledger::{Charge, Listing};
use super::making::{Making, making};
use super::{PAGE_BYTES, Pass, calls, card, contexts, hidden, limited, lock};
use crate::Status;
use crate::driver::current_device;
use crate::loader::hook::Call;
use crate::session::Session;
use gpufrac_driver::cuda::*;
use std::ffi::{c_char, c_uint, c_void};

hooks! {
    cuda::[cuModuleLoad](found: *mut CUmodule, path: *const c_char) => |call| making(call, found, load_module);
    cuda::[cuModuleLoadData, cuModuleLoadFatBinary](found: *mut CUmodule, image: *const c_void)
        => |call| making(call, found, load_module);
    cuda::[cuModuleLoadDataEx](
        found: *mut CUmodule, image: *const c_void, count: c_uint, options: *mut CUjit_option,
        values: *mut *mut c_void,
    ) => |call| making(call, found, load_module);
    cuda::[cuLibraryLoadData](
        found: *mut CUlibrary, image: *const c_void, jit_options: *mut CUjit_option,
        jit_values: *mut *mut c_void, jit_count: c_uint, options: *mut CUlibraryOption,
        values: *mut *mut c_void, count: c_uint,
    ) => |call| making(call, found, load_library);
    cuda::[cuLibraryLoadFromFile](
        found: *mut CUlibrary, path: *const c_char, jit_options: *mut CUjit_option,
        jit_values: *mut *mut c_void, jit_count: c_uint, options: *mut CUlibraryOption,
        values: *mut *mut c_void, count: c_uint,
    ) => |call| making(call, found, load_library);
    cuda::[cuModuleUnload](module: CUmodule)
        => |call| limited(call, |session| unload(session, module as u64, &|| call.pass()));
    cuda::[cuLibraryUnload](library: CUlibrary)
        => |call| limited(call, |session| unload(session, library as u64, &|| call.pass()));

    cuda::[cuModuleGetFunction](found: *mut CUfunction, module: CUmodule, name: *const c_char)
        => |call| first_use(call, module as u64);
    cuda::[cuModuleGetGlobal_v2](
        found: *mut CUdeviceptr, bytes: *mut usize, module: CUmodule, name: *const c_char,
    ) => |call| first_use(call, module as u64);
    cuda::[cuModuleGetGlobal](
        found: *mut CUdeviceptr_v1, bytes: *mut c_uint, module: CUmodule, name: *const c_char,
    ) => |call| first_use(call, module as u64);
    cuda::[cuLibraryGetGlobal, cuLibraryGetManaged](
        found: *mut CUdeviceptr, bytes: *mut usize, library: CUlibrary, name: *const c_char,
    ) => |call| first_use(call, library as u64);
    cuda::[cuLibraryGetModule](found: *mut CUmodule, library: CUlibrary)
        => |call| first_use(call, library as u64);
    cuda::[cuKernelGetFunction](found: *mut CUfunction, kernel: CUkernel)
        => |call| first_use(call, kernel as u64);
    cuda::[cuFuncLoad](function: CUfunction)
        => |call| first_use(call, function as u64);
}

fn load_module(session: &'static Session, making: &Making) -> Status {
    // SAFETY: the module is ours, since the program is told that it got none.
    let undo = |module| unsafe { real!(cuda::cuModuleUnload(module as CUmodule)) };
    load(session, &|| making.pass().inspect_err(|&error| card::report_here(session, error)), &undo)
}

fn load_library(session: &'static Session, making: &Making) -> Status {
    // SAFETY: the library is ours, since the program is told that it got none.
    let undo = |library| unsafe { real!(cuda::cuLibraryUnload(library as CUlibrary)) };
    load(
        session,
        &|| making.pass().inspect_err(|&error| card::report_here(session, error)),
        &undo,
    )?;
    // Unless loading is lazy, it has gone into every other context too.
    let measured = current_device().ok();
    let others = session.gpus.iter().filter(|gpu| Some(gpu.device) != measured);
    others.for_each(|gpu| gpu.ledger.hidden.mark_stale());
    Ok(())
}

/// `pass` makes an object that holds hidden memory, and gives its handle. `undo` destroys it.
pub fn load(session: &'static Session, pass: Pass<u64>, undo: &dyn Fn(u64) -> Status) -> Status {
    let Some(gpu) = calls::current_gpu(session)? else { return pass().map(drop) };
    let mut object = 0;
    // Most take a page or nothing, and a sibling must not get that page before it is measured.
    let mut page = Charge::empty(gpu, Listing::Unlisted);
    _ = page.try_add(PAGE_BYTES);
    let growth = hidden::watch(session, gpu, || pass().map(|made| object = made))?;
    drop(page);
    let verdict = growth.ratify(session, gpu);
    contexts::keep_estimate(session, object, growth.estimate);
    verdict.inspect_err(|_| _ = unload(session, object, &|| calls::relaxed(|| undo(object))))
}

fn unload(session: &'static Session, object: u64, pass: Pass) -> Status {
    let before = calls::card_used_bytes();
    contexts::drop_estimates(session, object, pass)?;
    // Its handles, and its kernels', may come back as others'.
    lock(&session.memory.records).contexts.iter_mut().for_each(|context| context.loaded.clear());
    session.memory.checked.clear();
    let shrunk = current_device().ok().filter(|_| calls::card_used_bytes() != before);
    for gpu in session.gpus.iter() {
        if Some(gpu.device) == shrunk {
            hidden::give_back(session, gpu);
        } else {
            gpu.ledger.hidden.mark_shrunk();
        }
    }
    Ok(())
}

fn first_use(call: &Call, object: u64) -> Status {
    limited(call, |session| touch(session, object, || call.pass()))
}

/// The first use of `object` in a context may be what really loads it. That can't be undone, but
/// the error stops a program from loading more.
pub fn touch(session: &'static Session, object: u64, pass: impl FnOnce() -> Status) -> Status {
    let Some(gpu) = calls::current_gpu(session)? else { return pass() };
    let (id, mut records) = contexts::current(session, gpu);
    let is_first = records.by_id(id).is_some_and(|context| context.loaded.insert(object));
    drop(records);
    if !is_first {
        return pass();
    }
    // A look-up of a name that isn't there fails, and may have loaded the object or not.
    let mut status = Ok(());
    let growth = hidden::watch(session, gpu, || {
        status = pass().inspect_err(|&error| card::report_here(session, error));
        Ok(())
    })?;
    if let (Err(_), Some(context)) = (status, lock(&session.memory.records).by_id(id)) {
        context.loaded.remove(&object);
    }
    let verdict = status.and_then(|()| growth.ratify(session, gpu));
    contexts::keep_estimate(session, object, growth.estimate);
    verdict
}
