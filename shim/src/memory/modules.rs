//! Modules and libraries. Nothing tells their size beforehand, so each is loaded, measured, and
//! unloaded again if it passed the quota.

use super::{calls, contexts, hidden, limited, lock};
use crate::Status;
use crate::session::Session;
use gpufrac_driver::cuda::*;
use std::ffi::{c_char, c_uint, c_void};

hooks! {
    cuda::[cuModuleLoad](found: *mut CUmodule, path: *const c_char)
        => |call| limited(&call, |session| load_module(session, || call.pass().map(|()| *found)));
    cuda::[cuModuleLoadData, cuModuleLoadFatBinary](found: *mut CUmodule, image: *const c_void)
        => |call| limited(&call, |session| load_module(session, || call.pass().map(|()| *found)));
    cuda::[cuModuleLoadDataEx](
        found: *mut CUmodule, image: *const c_void, count: c_uint, options: *mut CUjit_option,
        values: *mut *mut c_void,
    ) => |call| limited(&call, |session| load_module(session, || call.pass().map(|()| *found)));
    cuda::[cuLibraryLoadData](
        found: *mut CUlibrary, image: *const c_void, jit_options: *mut CUjit_option,
        jit_values: *mut *mut c_void, jit_count: c_uint, options: *mut CUlibraryOption,
        values: *mut *mut c_void, count: c_uint,
    ) => |call| limited(&call, |session| load_library(session, || call.pass().map(|()| *found)));
    cuda::[cuLibraryLoadFromFile](
        found: *mut CUlibrary, path: *const c_char, jit_options: *mut CUjit_option,
        jit_values: *mut *mut c_void, jit_count: c_uint, options: *mut CUlibraryOption,
        values: *mut *mut c_void, count: c_uint,
    ) => |call| limited(&call, |session| load_library(session, || call.pass().map(|()| *found)));
    cuda::[cuModuleUnload](module: CUmodule)
        => |call| limited(&call, |session| unload(session, module as u64, || call.pass()));
    cuda::[cuLibraryUnload](library: CUlibrary)
        => |call| limited(&call, |session| unload(session, library as u64, || call.pass()));

    cuda::[cuModuleGetFunction](found: *mut CUfunction, module: CUmodule, name: *const c_char)
        => |call| limited(&call, |session| touch(session, module as u64, || call.pass()));
    cuda::[cuModuleGetGlobal_v2](
        found: *mut CUdeviceptr, bytes: *mut usize, module: CUmodule, name: *const c_char,
    ) => |call| limited(&call, |session| touch(session, module as u64, || call.pass()));
    cuda::[cuModuleGetGlobal](
        found: *mut CUdeviceptr_v1, bytes: *mut c_uint, module: CUmodule, name: *const c_char,
    ) => |call| limited(&call, |session| touch(session, module as u64, || call.pass()));
    cuda::[cuLibraryGetGlobal, cuLibraryGetManaged](
        found: *mut CUdeviceptr, bytes: *mut usize, library: CUlibrary, name: *const c_char,
    ) => |call| limited(&call, |session| touch(session, library as u64, || call.pass()));
    cuda::[cuLibraryGetModule](found: *mut CUmodule, library: CUlibrary)
        => |call| limited(&call, |session| touch(session, library as u64, || call.pass()));
    cuda::[cuKernelGetFunction](found: *mut CUfunction, kernel: CUkernel)
        => |call| limited(&call, |session| touch(session, kernel as u64, || call.pass()));
    cuda::[cuFuncLoad](function: CUfunction)
        => |call| limited(&call, |session| touch(session, function as u64, || call.pass()));
}

fn load_module(session: &'static Session, pass: impl FnOnce() -> Status<CUmodule>) -> Status {
    // SAFETY: the module is ours, since the program is told that it got none.
    let undo = |module| unsafe { real!(cuda::cuModuleUnload(module as CUmodule)) };
    load(session, || pass().map(|module| module as u64), undo)
}

fn load_library(session: &'static Session, pass: impl FnOnce() -> Status<CUlibrary>) -> Status {
    // SAFETY: the library is ours, since the program is told that it got none.
    let undo = |library| unsafe { real!(cuda::cuLibraryUnload(library as CUlibrary)) };
    load(session, || pass().map(|library| library as u64), undo)?;
    // Unless loading is lazy, it has gone into every other context too.
    let measured = calls::current_device();
    let others = session.gpus.iter().filter(|gpu| Some(gpu.device) != measured);
    others.for_each(|gpu| gpu.ledger.hidden.mark_stale());
    Ok(())
}

/// `pass` makes an object that holds hidden memory, and gives its handle. `undo` destroys it.
pub fn load(
    session: &'static Session,
    pass: impl FnOnce() -> Status<u64>,
    undo: impl FnOnce(u64) -> Status,
) -> Status {
    let Some(device) = calls::current_device() else { return pass().map(drop) };
    let (gpu, mut object) = (session.gpu(device)?, 0);
    let growth = hidden::watch(session, gpu, || pass().map(|made| object = made))?;
    let verdict = growth.ratify(session, gpu);
    contexts::keep_estimate(session, object, growth.estimate);
    verdict.inspect_err(|_| _ = unload(session, object, || calls::relaxed(|| undo(object))))
}

fn unload(session: &'static Session, object: u64, pass: impl FnOnce() -> Status) -> Status {
    let before = calls::card_used_bytes();
    contexts::drop_estimates(session, object, pass)?;
    // Its handles, and its kernels', may come back as others'.
    lock(&session.memory.records).contexts.iter_mut().for_each(|context| context.loaded.clear());
    let shrunk = calls::current_device().filter(|_| calls::card_used_bytes() != before);
    for gpu in session.gpus.iter() {
        if Some(gpu.device) == shrunk {
            hidden::give_back(session, gpu);
        } else {
            gpu.ledger.hidden.mark_shrunk();
        }
    }
    Ok(())
}

/// The first use of `object` in a context may be what really loads it. That can't be undone, but
/// the error stops a program from loading more.
fn touch(session: &'static Session, object: u64, pass: impl FnOnce() -> Status) -> Status {
    let Some(device) = calls::current_device() else { return pass() };
    let gpu = session.gpu(device)?;
    let (id, mut records) = contexts::current(session, gpu);
    let context = records.contexts.iter_mut().find(|context| context.id == id);
    let is_first = context.is_some_and(|context| context.loaded.insert(object));
    drop(records);
    if !is_first {
        return pass();
    }
    let growth = hidden::watch(session, gpu, pass)?;
    let verdict = growth.ratify(session, gpu);
    contexts::keep_estimate(session, object, growth.estimate);
    verdict
}
