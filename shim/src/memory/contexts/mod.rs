//! Contexts: charged when they arrive, and credited with all that they own when they go.

mod cost;
mod limits;

pub use limits::estimate_stacks;

use super::ledger::Charge;
use super::records::{ContextId, Records};
use super::{arrays, calls, hidden, limited, lock};
use crate::Status;
use crate::compute::Closing;
use crate::gpu::Gpu;
use crate::session::Session;
use gpufrac_driver::cuda::*;
use std::ffi::{c_int, c_uint};
use std::ptr::null_mut;
use std::sync::MutexGuard;

hooks! {
    cuda::[cuCtxCreate, cuCtxCreate_v2](found: *mut CUcontext, flags: c_uint, device: CUdevice)
        => |call| limited(&call, |session| create(session, device, || call.pass().map(|()| *found)));
    cuda::[cuCtxCreate_v3](
        found: *mut CUcontext, affinities: *mut CUexecAffinityParam, count: c_int, flags: c_uint,
        device: CUdevice,
    ) => |call| limited(&call, |session| create(session, device, || call.pass().map(|()| *found)));
    cuda::[cuCtxCreate_v4](
        found: *mut CUcontext, parameters: *mut CUctxCreateParams, flags: c_uint, device: CUdevice,
    ) => |call| limited(&call, |session| create(session, device, || call.pass().map(|()| *found)));
    cuda::[cuCtxDestroy, cuCtxDestroy_v2](context: CUcontext)
        => |call| limited(&call, |session| destroy(session, context, || call.pass()));
    cuda::[cuCtxAttach](found: *mut CUcontext, flags: c_uint)
        => |call| limited(&call, |session| call.pass().map(|()| attach(session, *found)));
    cuda::[cuCtxDetach](context: CUcontext)
        => |call| limited(&call, |session| detach(session, context, || call.pass()));
    cuda::[cuDevicePrimaryCtxRetain](found: *mut CUcontext, device: CUdevice)
        => |call| limited(&call, |session| retain(session, device, || call.pass().map(|()| *found)));
    cuda::[cuDevicePrimaryCtxRelease, cuDevicePrimaryCtxRelease_v2](device: CUdevice)
        => |call| limited(&call, |session| let_go(session, device, Ends::IfLast, || call.pass()));
    cuda::[cuDevicePrimaryCtxReset, cuDevicePrimaryCtxReset_v2](device: CUdevice)
        => |call| limited(&call, |session| let_go(session, device, Ends::Always, || call.pass()));
    cuda::[cuGreenCtxCreate](
        found: *mut CUgreenCtx, resources: CUdevResourceDesc, device: CUdevice, flags: c_uint,
    ) => |call| limited(&call, |session| {
        create_green(session, device, || call.pass().map(|()| *found))
    });
    cuda::[cuGreenCtxDestroy](green: CUgreenCtx)
        => |call| limited(&call, |session| destroy_green(session, green, || call.pass()));
    cuda::[cuCtxSetLimit](which: CUlimit, value: usize)
        => |call| limited(&call, |session| limits::set(session, which, value, || call.pass()));
}

/// The calling thread's context, which is on `gpu`, and the records, locked.
#[inline]
pub fn current(
    session: &'static Session,
    gpu: &'static Gpu,
) -> (ContextId, MutexGuard<'static, Records>) {
    let handle = calls::current_context().map_or(u64::MAX, |context| context as u64);
    let mut records = lock(&session.memory.records);
    let known = records.context(handle).map(|context| context.id);
    (known.unwrap_or_else(|| cost::adopt(&mut records, gpu, handle)), records)
}

/// Keeps an estimate until [`drop_estimates`] is called for `object`, or the current context goes.
pub fn keep_estimate(session: &'static Session, object: u64, estimate: Option<Charge>) {
    let Some(estimate) = estimate.filter(|estimate| estimate.bytes() > 0) else { return };
    let (id, mut records) = current(session, estimate.gpu());
    if let Some(context) = records.contexts.iter_mut().find(|context| context.id == id) {
        context.estimates.push((object, estimate));
    }
}

/// Takes out the estimates for `object`, runs `destroy`, and puts them back if that fails.
pub fn drop_estimates(
    session: &'static Session,
    object: u64,
    destroy: impl FnOnce() -> Status,
) -> Status {
    let mut taken = Vec::new();
    for context in &mut lock(&session.memory.records).contexts {
        let estimates = context.estimates.extract_if(.., |(key, _)| *key == object);
        taken.extend(estimates.map(|estimate| (context.id, estimate)));
    }
    destroy().inspect_err(|_| {
        let contexts = &mut lock(&session.memory.records).contexts;
        for (id, estimate) in taken {
            if let Some(context) = contexts.iter_mut().find(|context| context.id == id) {
                context.estimates.push(estimate);
            }
        }
    })
}

fn create(
    session: &'static Session,
    device: CUdevice,
    pass: impl FnOnce() -> Status<CUcontext>,
) -> Status {
    cost::open(session, device, false, pass, |context| {
        // SAFETY: the context is ours, since the program is told that it got none.
        destroy(session, context, || unsafe { real!(cuda::cuCtxDestroy_v2(context)) })
    })
}

fn destroy(session: &'static Session, context: CUcontext, pass: impl FnOnce() -> Status) -> Status {
    let known = lock(&session.memory.records).context(context as u64).map(|known| known.id);
    close(session, &[context], known, || pass().map(|()| true))
}

fn attach(session: &'static Session, context: CUcontext) {
    if let Some(known) = lock(&session.memory.records).context(context as u64) {
        known.attachments += 1;
    }
}

/// Destroys the context unless it has been attached to. A primary context is never destroyed so.
fn detach(session: &'static Session, context: CUcontext, pass: impl FnOnce() -> Status) -> Status {
    let records = &session.memory.records;
    let survives =
        lock(records).context(context as u64).is_some_and(|it| it.is_primary || it.attachments > 0);
    if !survives {
        return destroy(session, context, pass);
    }
    pass()?;
    if let Some(known) = lock(records).context(context as u64) {
        known.attachments = known.attachments.saturating_sub(1);
    }
    Ok(())
}

/// Runs `call`, which says whether it destroyed the context that goes by `handles`.
fn close(
    session: &'static Session,
    handles: &[CUcontext],
    id: Option<ContextId>,
    call: impl FnOnce() -> Status<bool>,
) -> Status {
    let closings: Vec<_> = handles.iter().map(|&handle| Closing::new(session, handle)).collect();
    let busy = session.memory.activity.begin();
    if !call()? {
        return Ok(());
    }
    closings.into_iter().for_each(Closing::destroyed);
    let Some(id) = id else { return Ok(()) };
    arrays::forget_context(session, id);
    let mut records = lock(&session.memory.records);
    let Some(gpu) = records.remove_context(id).map(|(context, _)| context.gpu) else {
        return Ok(());
    };
    let was_last = records.contexts.iter().all(|other| other.gpu.device != gpu.device);
    drop((records, busy));
    if was_last {
        hidden::clear(gpu);
    }
    hidden::give_back(session, gpu);
    Ok(())
}

fn retain(
    session: &'static Session,
    device: CUdevice,
    pass: impl FnOnce() -> Status<CUcontext>,
) -> Status {
    if primary_of(session, device).is_some() {
        return pass().map(drop);
    }
    cost::open(session, device, true, pass, |_| release(session, device))
}

/// The record of `device`'s primary context, and its handles: its own, then its green contexts'.
fn primary_of(session: &Session, device: CUdevice) -> Option<(ContextId, Vec<CUcontext>)> {
    let gpu = session.gpus.iter().find(|gpu| gpu.device == device)?;
    let mut records = lock(&session.memory.records);
    let primary = records.primary(gpu)?;
    let handles = [&primary.handle].into_iter().chain(&primary.greens);
    Some((primary.id, handles.map(|&handle| handle as CUcontext).collect()))
}

/// Drops a reference to the primary context that the program doesn't know of.
fn release(session: &'static Session, device: CUdevice) -> Status {
    // SAFETY: both take an integer.
    let_go(session, device, Ends::IfLast, || unsafe {
        real!(cuda::cuDevicePrimaryCtxRelease_v2(device))
            .or_else(|_| real!(cuda::cuDevicePrimaryCtxRelease(device)))
    })
}

#[derive(PartialEq)]
enum Ends {
    Always,
    IfLast,
}

fn let_go(
    session: &'static Session,
    device: CUdevice,
    ends: Ends,
    pass: impl FnOnce() -> Status,
) -> Status {
    let Some((id, handles)) = primary_of(session, device) else { return pass() };
    // The driver counts references that we never see, so ask it. Its serial number shows a context
    // that another thread has already started afresh.
    let life = || {
        let (mut flags, mut is_active, mut serial) = (0, 1, 0);
        // SAFETY: they write integers, and the handle is used only while its context is active.
        unsafe {
            _ = real!(cuda::cuDevicePrimaryCtxGetState(device, &raw mut flags, &raw mut is_active));
            (is_active != 0).then(|| {
                _ = real!(cuda::cuCtxGetId(handles[0], &raw mut serial));
                serial
            })
        }
    };
    let before = life();
    close(session, &handles, Some(id), || {
        pass().map(|()| ends == Ends::Always || before.is_none() || life() != before)
    })
}

/// A green context retains the primary one. Doing that first lets each be measured on its own.
fn create_green(
    session: &'static Session,
    device: CUdevice,
    pass: impl FnOnce() -> Status<CUgreenCtx>,
) -> Status {
    let mut primary = null_mut();
    retain(session, device, || {
        // SAFETY: it writes one handle.
        unsafe { real!(cuda::cuDevicePrimaryCtxRetain(&raw mut primary, device)) }.map(|()| primary)
    })?;
    let result = session.gpu(device).and_then(|gpu| {
        let mut green = null_mut();
        let reading =
            || hidden::Reading::new(gpu, calls::in_context(primary, calls::card_used_bytes));
        let before = reading();
        pass().map(|made| green = made)?;
        let growth = hidden::growth_since(session, gpu, &before, || {
            reading().unexplained_since(&before).unwrap_or(0)
        });
        let (verdict, context) = (growth.ratify(session, gpu), context_of(green));
        if let Some(primary) = lock(&session.memory.records).primary(gpu) {
            primary.greens.extend(context.map(|context| context as u64));
            primary.estimates.extend(growth.estimate.map(|estimate| (green as u64, estimate)));
        }
        verdict.inspect_err(|_| {
            // SAFETY: the context is ours, since the program is told that it got none.
            _ = destroy_green(session, green, || unsafe { real!(cuda::cuGreenCtxDestroy(green)) });
        })
    });
    _ = release(session, device);
    result
}

fn context_of(green: CUgreenCtx) -> Option<CUcontext> {
    let mut context = null_mut();
    // SAFETY: the driver gave the handle, or the program is passing it on; it writes another.
    unsafe { real!(cuda::cuCtxFromGreenCtx(&raw mut context, green)) }.ok().map(|()| context)
}

fn destroy_green(
    session: &'static Session,
    green: CUgreenCtx,
    pass: impl FnOnce() -> Status,
) -> Status {
    let Some(context) = context_of(green) else { return pass() };
    let owner = lock(&session.memory.records).context(context as u64).map(|primary| {
        // Out of the list first, so that it is closed once even if the primary context goes too.
        primary.greens.retain(|&handle| handle != context as u64);
        primary.gpu
    });
    let pass = || drop_estimates(session, green as u64, pass);
    let result = close(session, &[context], None, || {
        match owner {
            Some(gpu) => let_go(session, gpu.device, Ends::IfLast, pass),
            None => pass(),
        }
        .map(|()| true)
    });
    match (result, owner) {
        (Ok(()), Some(gpu)) => hidden::give_back(session, gpu),
        (Err(_), Some(gpu)) => {
            if let Some(primary) = lock(&session.memory.records).primary(gpu) {
                primary.greens.push(context as u64);
            }
        }
        (_, None) => {}
    }
    result
}
