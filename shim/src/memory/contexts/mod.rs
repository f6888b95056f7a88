//! Contexts: charged when they arrive, and credited with all that they own when they go.

mod cost;
mod green;
mod limits;
mod primary;

pub use limits::estimate_stacks;

use super::ledger::Charge;
use super::making::{Making, making};
use super::records::{ContextId, Records};
use super::{Pass, arrays, graphs, hidden, limited, lock};
use crate::Status;
use crate::compute::Closing;
use crate::driver::current_context;
use crate::gpu::Gpu;
use crate::loader::hook::Call;
use crate::session::Session;
use gpufrac_driver::cuda::*;
use primary::Ends;
use std::ffi::{c_int, c_uint};
use std::sync::MutexGuard;

/// The handle of a context that the driver failed to name.
const UNNAMED: u64 = u64::MAX;

hooks! {
    cuda::[cuCtxCreate, cuCtxCreate_v2](found: *mut CUcontext, flags: c_uint, device: CUdevice)
        => |call| making(call, found, |session, it| create(session, it, device));
    cuda::[cuCtxCreate_v3](
        found: *mut CUcontext, affinities: *mut CUexecAffinityParam, count: c_int, flags: c_uint,
        device: CUdevice,
    ) => |call| making(call, found, |session, it| create(session, it, device));
    cuda::[cuCtxCreate_v4](
        found: *mut CUcontext, parameters: *mut CUctxCreateParams, flags: c_uint, device: CUdevice,
    ) => |call| making(call, found, |session, it| create(session, it, device));
    cuda::[cuCtxDestroy, cuCtxDestroy_v2](context: CUcontext)
        => |call| limited(call, |session| destroy(session, context, &|| call.pass()));
    cuda::[cuCtxAttach](found: *mut CUcontext, flags: c_uint) => |call| making(call, found, attach);
    cuda::[cuCtxDetach](context: CUcontext) => |call| limited(call, |session| detach(session, call, context));
    cuda::[cuDevicePrimaryCtxRetain](found: *mut CUcontext, device: CUdevice)
        => |call| making(call, found, |session, it| primary::retain(session, device, &|| it.pass()));
    cuda::[cuDevicePrimaryCtxRelease, cuDevicePrimaryCtxRelease_v2](device: CUdevice)
        => |call| limited(call, |session| primary::let_go(session, device, Ends::IfLast, &|| call.pass()));
    cuda::[cuDevicePrimaryCtxReset, cuDevicePrimaryCtxReset_v2](device: CUdevice)
        => |call| limited(call, |session| primary::let_go(session, device, Ends::Always, &|| call.pass()));
    cuda::[cuGreenCtxCreate](
        found: *mut CUgreenCtx, resources: CUdevResourceDesc, device: CUdevice, flags: c_uint,
    ) => |call| match resources.is_null() {
        true => call.pass(),
        false => making(call, found, |session, it| green::create(session, it, device)),
    };
    cuda::[cuGreenCtxDestroy](green: CUgreenCtx)
        => |call| limited(call, |session| green::destroy(session, green, &|| call.pass()));
    cuda::[cuCtxSetLimit](which: CUlimit, value: usize)
        => |call| limited(call, |session| limits::set(session, call, which, value));
}

/// The calling thread's context, which is on `gpu`, and the records, locked.
#[inline]
pub fn current(
    session: &'static Session,
    gpu: &'static Gpu,
) -> (ContextId, MutexGuard<'static, Records>) {
    let handle = Some(current_context() as u64).filter(|&handle| handle != 0).unwrap_or(UNNAMED);
    let mut records = lock(&session.memory.records);
    let known = records.context(handle).map(|context| context.id);
    (known.unwrap_or_else(|| identify(&mut records, gpu, handle)), records)
}

/// A context that the driver failed to name is one that is paid for already, if there is any.
#[cold]
fn identify(records: &mut Records, gpu: &'static Gpu, handle: u64) -> ContextId {
    let mut known = records.contexts.iter().filter(|known| known.gpu.device == gpu.device);
    match (handle, known.next().map(|first| first.id), known.count()) {
        (UNNAMED, Some(only), 0) => only,
        (UNNAMED, Some(_), _) => records.add_context(gpu, UNNAMED, false).id,
        _ => cost::adopt(records, gpu, handle),
    }
}

/// Keeps an estimate until [`drop_estimates`] is called for `object`, or the current context goes.
pub fn keep_estimate(session: &'static Session, object: u64, estimate: Option<Charge>) {
    let Some(estimate) = estimate.filter(|estimate| estimate.bytes() > 0) else { return };
    let (id, mut records) = current(session, estimate.gpu());
    if let Some(context) = records.by_id(id) {
        context.estimates.push((object, estimate));
    }
}

/// Takes out the estimates for `object`, runs `destroy`, and puts them back if that fails.
pub fn drop_estimates(session: &'static Session, object: u64, destroy: Pass) -> Status {
    let mut taken = Vec::new();
    for context in &mut lock(&session.memory.records).contexts {
        let estimates = context.estimates.extract_if(.., |(key, _)| *key == object);
        taken.extend(estimates.map(|estimate| (context.id, estimate)));
    }
    destroy().inspect_err(|_| {
        let mut records = lock(&session.memory.records);
        for (id, estimate) in taken {
            if let Some(context) = records.by_id(id) {
                context.estimates.push(estimate);
            }
        }
    })
}

fn create(session: &'static Session, making: &Making, device: CUdevice) -> Status {
    open(session, device, false, &|| making.pass())
}

/// Makes a context with `pass`, which gives its handle.
fn open(session: &'static Session, device: CUdevice, is_primary: bool, pass: Pass<u64>) -> Status {
    if !session.gpus.is_known_to_driver(device)? {
        return pass().map(drop);
    }
    let undo = |context| match is_primary {
        true => primary::release(session, device),
        // SAFETY: the context is ours, since the program is told that it got none.
        false => destroy(session, context, &|| unsafe { real!(cuda::cuCtxDestroy_v2(context)) }),
    };
    cost::open(session, device, is_primary, || pass().map(|made| made as CUcontext), undo)
}

fn destroy(session: &'static Session, context: CUcontext, pass: Pass) -> Status {
    let known = lock(&session.memory.records).context(context as u64).map(|known| known.id);
    close(session, &[context], known, pass, &|status| status.is_ok())
}

fn attach(session: &'static Session, making: &Making) -> Status {
    let context = making.pass()?;
    if let Some(known) = lock(&session.memory.records).context(context) {
        known.attachments += 1;
    }
    Ok(())
}

/// Destroys the context unless it has been attached to. A primary context is never destroyed so.
fn detach(session: &'static Session, call: &Call, context: CUcontext) -> Status {
    let records = &session.memory.records;
    let survives =
        lock(records).context(context as u64).is_some_and(|it| it.is_primary || it.attachments > 0);
    if !survives {
        return destroy(session, context, &|| call.pass());
    }
    call.pass()?;
    if let Some(known) = lock(records).context(context as u64) {
        known.attachments = known.attachments.saturating_sub(1);
    }
    Ok(())
}

/// Runs `pass`. `has_ended` then says whether that destroyed the context that goes by `handles`.
fn close(
    session: &'static Session,
    handles: &[CUcontext],
    id: Option<ContextId>,
    pass: Pass,
    has_ended: &dyn Fn(Status) -> bool,
) -> Status {
    let closings: Vec<_> = handles.iter().map(|&handle| Closing::new(session, handle)).collect();
    let busy = session.memory.activity.begin();
    let status = pass();
    if !has_ended(status) {
        return status;
    }
    closings.into_iter().for_each(Closing::destroyed);
    handles.iter().for_each(|&handle| graphs::forget_context(session, handle));
    session.memory.checked.clear();
    let Some(id) = id else { return status };
    arrays::forget_context(session, id);
    let mut records = lock(&session.memory.records);
    let Some(gpu) = records.remove_context(id).map(|(context, _)| context.gpu) else {
        return status;
    };
    let was_last = records.contexts.iter().all(|other| other.gpu.device != gpu.device);
    drop((records, busy));
    if was_last {
        hidden::clear(gpu);
    }
    hidden::give_back(session, gpu);
    status
}
