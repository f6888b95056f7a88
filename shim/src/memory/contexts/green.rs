//! Green contexts. Each holds a reference to the primary context, whose memory it uses.

use super::lifetime::{Teardown, close};
use super::primary::{self, ReleaseKind};
use crate::driver::unless_rejected;
use crate::memory::gpu::GpuRef;
use crate::memory::out_param::OutParam;
use crate::memory::records::Memory;
use crate::memory::{admission, implicit};
use crate::{Pass, Status, lock};
use gpufrac_driver::cuda::*;
use std::cell::Cell;
use std::ptr::null_mut;

/// Retaining the primary context first lets each be measured on its own.
pub fn create(memory: &Memory, teardown: Teardown, gpu: GpuRef, out: &OutParam) -> Status {
    let (context, device) = (Cell::new(null_mut()), gpu.device);
    primary::retain(memory, teardown, gpu, &|| {
        // SAFETY: it writes one handle.
        unsafe { real!(cuda::cuDevicePrimaryCtxRetain(context.as_ptr(), device)) }?;
        Ok(context.get() as u64)
    })?;
    let result = measure(memory, teardown, gpu, out, context.get());
    _ = primary::release_own(memory, teardown, device);
    result
}

fn measure(
    memory: &Memory,
    teardown: Teardown,
    gpu: GpuRef,
    out: &OutParam,
    primary: CUcontext,
) -> Status {
    let (green, growth) = implicit::measure_in(memory, gpu, primary, &|| out.create())?;
    let green = green as CUgreenCtx;
    let (status, context) = (admission::check_growth(memory, gpu, &growth), context_of(green));
    if let Some(primary) = lock(&memory.records).primary(gpu) {
        primary.greens.extend(context.map(|context| context as u64));
        primary.estimates.extend(growth.estimate.map(|estimate| (green as u64, estimate)));
    }
    status.inspect_err(|_| {
        // SAFETY: the context is ours, since the program is told that it got none.
        _ = destroy(memory, teardown, green, &|| unsafe { real!(cuda::cuGreenCtxDestroy(green)) });
    })
}

fn context_of(green: CUgreenCtx) -> Status<CUcontext> {
    let mut context = null_mut();
    // SAFETY: the driver gave the handle, or the program is passing it on; it writes another.
    unsafe { retry!(cuCtxFromGreenCtx(&raw mut context, green)) }.map(|()| context)
}

pub fn destroy(memory: &Memory, teardown: Teardown, green: CUgreenCtx, pass: Pass) -> Status {
    let Some(context) = unless_rejected(context_of(green))? else { return pass() };
    let owner = lock(&memory.records).context(context as u64).map(|primary| {
        // Out of the list first, so that it is closed once even if the primary context goes too.
        primary.greens.retain(|&handle| handle != context as u64);
        primary.gpu
    });
    let pass = || implicit::drop_estimates(memory, green as u64, pass);
    let release = || match owner {
        Some(gpu) => primary::release(memory, teardown, gpu.device, ReleaseKind::Reference, &pass),
        None => pass(),
    };
    let result = close(memory, teardown, &[context], None, &release, &|status| status.is_ok());
    let Some(gpu) = owner else { return result };
    if result.is_ok() {
        implicit::refresh_after_free(memory, gpu);
    } else if let Some(primary) = lock(&memory.records).primary(gpu) {
        primary.greens.push(context as u64);
    }
    result
}
