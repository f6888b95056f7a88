//! Green contexts. Each holds a reference to the primary context, whose memory it uses.

use super::primary::{self, Ends};
use super::{close, drop_estimates};
use crate::Status;
use crate::driver::answered;
use crate::gpu::Gpu;
use crate::memory::making::Making;
use crate::memory::{Pass, calls, hidden, lock};
use crate::session::Session;
use gpufrac_driver::cuda::*;
use std::cell::Cell;
use std::ptr::null_mut;

/// Retaining the primary context first lets each be measured on its own.
pub fn create(session: &'static Session, making: &Making, device: CUdevice) -> Status {
    if !session.gpus.is_known_to_driver(device)? {
        return making.call.pass();
    }
    let context = Cell::new(null_mut());
    primary::retain(session, device, &|| {
        // SAFETY: it writes one handle.
        unsafe { real!(cuda::cuDevicePrimaryCtxRetain(context.as_ptr(), device)) }?;
        Ok(context.get() as u64)
    })?;
    let result = session.gpu(device).and_then(|gpu| measure(session, making, gpu, context.get()));
    _ = primary::release(session, device);
    result
}

fn measure(
    session: &'static Session,
    making: &Making,
    gpu: &'static Gpu,
    primary: CUcontext,
) -> Status {
    let reading = || hidden::Reading::new(gpu, calls::in_context(primary, calls::card_used_bytes));
    let before = reading();
    let green = making.pass()? as CUgreenCtx;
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
        _ = destroy(session, green, &|| unsafe { real!(cuda::cuGreenCtxDestroy(green)) });
    })
}

fn context_of(green: CUgreenCtx) -> Status<CUcontext> {
    let mut context = null_mut();
    // SAFETY: the driver gave the handle, or the program is passing it on; it writes another.
    unsafe { ask!(cuCtxFromGreenCtx(&raw mut context, green)) }.map(|()| context)
}

pub fn destroy(session: &'static Session, green: CUgreenCtx, pass: Pass) -> Status {
    let Some(context) = answered(context_of(green))? else { return pass() };
    let owner = lock(&session.memory.records).context(context as u64).map(|primary| {
        // Out of the list first, so that it is closed once even if the primary context goes too.
        primary.greens.retain(|&handle| handle != context as u64);
        primary.gpu
    });
    let pass = || drop_estimates(session, green as u64, pass);
    let let_go = || match owner {
        Some(gpu) => primary::let_go(session, gpu.device, Ends::IfLast, &pass),
        None => pass(),
    };
    let result = close(session, &[context], None, &let_go, &|status| status.is_ok());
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
