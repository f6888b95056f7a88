//! Contexts: charged when they arrive, and credited with all that they own when they go.

pub mod green;
mod lifetime;
pub mod limits;
pub mod primary;

pub use lifetime::Teardown;

use super::gpu::GpuRef;
use super::out_param::OutParam;
use super::records::Memory;
use crate::{Pass, Status, lock};
use gpufrac_driver::cuda::*;
use lifetime::{close, open};

pub fn create(memory: &Memory, teardown: Teardown, gpu: GpuRef, out: &OutParam) -> Status {
    // SAFETY: the context is ours, since the program is told that it got none.
    let undo = |it| destroy(memory, teardown, it, &|| unsafe { real!(cuda::cuCtxDestroy_v2(it)) });
    open(memory, gpu, false, &|| out.create(), undo)
}

pub fn destroy(memory: &Memory, teardown: Teardown, context: CUcontext, pass: Pass) -> Status {
    let known = lock(&memory.records).context(context as u64).map(|known| known.id);
    close(memory, teardown, &[context], known, pass, &|status| status.is_ok())
}

pub fn attach(memory: &Memory, out: &OutParam) -> Status {
    let context = out.create()?;
    if let Some(known) = lock(&memory.records).context(context) {
        known.attachments += 1;
    }
    Ok(())
}

/// Destroys the context unless it has been attached to. A primary context is never destroyed so.
pub fn detach(memory: &Memory, teardown: Teardown, pass: Pass, context: CUcontext) -> Status {
    let records = &memory.records;
    let survives =
        lock(records).context(context as u64).is_some_and(|it| it.is_primary || it.attachments > 0);
    if !survives {
        return destroy(memory, teardown, context, pass);
    }
    pass()?;
    if let Some(known) = lock(records).context(context as u64) {
        known.attachments = known.attachments.saturating_sub(1);
    }
    Ok(())
}
