//! Modules and libraries. Nothing tells their size beforehand, so each is loaded, measured, and
//! unloaded again if it passed the quota.

use super::gpu::{Charge, GpuMemory, GpuRef, Visibility};
use super::out_param::OutParam;
use super::records::Memory;
use super::sizes::PAGE_BYTES;
use super::{admission, calls, full_card, implicit};
use crate::driver::current_device;
use crate::{Pass, Status, lock};
use gpufrac_driver::cuda::*;

pub fn load_module(memory: &Memory, out: &OutParam) -> Status {
    let gpu = memory.current_gpu()?;
    // SAFETY: the module is ours, since the program is told that it got none.
    let undo = |module| unsafe { real!(cuda::cuModuleUnload(module as CUmodule)) };
    load(memory, gpu, &|| create(gpu, out), &undo)
}

pub fn load_library(memory: &Memory, out: &OutParam) -> Status {
    let gpu = memory.current_gpu()?;
    // SAFETY: the library is ours, since the program is told that it got none.
    let undo = |library| unsafe { real!(cuda::cuLibraryUnload(library as CUlibrary)) };
    load(memory, gpu, &|| create(gpu, out), &undo)?;
    // Unless loading is lazy, it has gone into every other context too.
    let others = memory.gpus.iter().filter(|it| gpu.is_none_or(|gpu| gpu.device != it.device));
    others.for_each(|gpu| gpu.implicit.mark_stale());
    Ok(())
}

fn create(gpu: Option<&GpuMemory>, out: &OutParam) -> Status<u64> {
    out.create().inspect_err(|&error| _ = gpu.inspect(|it| full_card::report_unsized(it, 0, error)))
}

/// `pass` makes an object that holds implicit memory, and gives its handle. `undo` destroys it.
/// `gpu` is the current context's. A library can be loaded with none.
pub fn load(
    memory: &Memory,
    gpu: Option<GpuRef>,
    pass: Pass<u64>,
    undo: &dyn Fn(u64) -> Status,
) -> Status {
    let Some(gpu) = gpu else { return pass().map(drop) };
    let mut object = 0;
    // Most take a page or nothing, and a sibling must not get that page before it is measured.
    let mut page = Charge::empty(gpu, Visibility::Unreported);
    _ = page.try_add(PAGE_BYTES);
    let growth = implicit::measure(memory, gpu, || pass().map(|made| object = made))?;
    drop(page);
    let status = admission::check_growth(memory, gpu, &growth);
    implicit::keep_estimate(memory, object, growth.estimate);
    status.inspect_err(|_| _ = unload(memory, object, &|| calls::relaxed(|| undo(object))))
}

pub fn unload(memory: &Memory, object: u64, pass: Pass) -> Status {
    let before = calls::card_used_bytes();
    implicit::drop_estimates(memory, object, pass)?;
    // Its handles, and its kernels', may come back as others'.
    lock(&memory.records).contexts.iter_mut().for_each(|context| context.loaded.clear());
    memory.checked.clear();
    let shrunk = current_device().ok().filter(|_| calls::card_used_bytes() != before);
    for gpu in memory.gpus.iter() {
        if Some(gpu.device) == shrunk {
            implicit::refresh_after_free(memory, gpu);
        } else {
            gpu.implicit.mark_shrunk();
        }
    }
    Ok(())
}

/// The first use of `object` in a context may be what really loads it. That can't be undone, but
/// the error stops a program from loading more.
pub fn first_use(memory: &Memory, object: u64, pass: impl FnOnce() -> Status) -> Status {
    let Some(gpu) = memory.current_gpu()? else { return pass() };
    let (id, mut records) = memory.context(gpu);
    let is_first = records.by_id(id).is_some_and(|context| context.loaded.insert(object));
    drop(records);
    if !is_first {
        return pass();
    }
    // A look-up of a name that isn't there fails, and may have loaded the object or not.
    let mut status = Ok(());
    let growth = implicit::measure(memory, gpu, || {
        status = pass().inspect_err(|&error| full_card::report_unsized(gpu, 0, error));
        Ok(())
    })?;
    if let (Err(_), Some(context)) = (status, lock(&memory.records).by_id(id)) {
        context.loaded.remove(&object);
    }
    let status = status.and_then(|()| admission::check_growth(memory, gpu, &growth));
    implicit::keep_estimate(memory, object, growth.estimate);
    status
}
