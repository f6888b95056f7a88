//! Green contexts: parts of a primary context, with its memory and its time slices.
//!
//! A kernel is a duration, so having fewer multiprocessors doesn't slow it.

use crate::device;
use crate::memory::{Charge, PAGE_BYTES};
use crate::prelude::*;

/// Multiprocessors are handed out in groups of this many.
const GROUP: u32 = 8;

pub struct Green {
    /// The handle that stands for it where a context is wanted.
    pub alias: ContextId,
    pub primary: ContextId,
    device: CUdevice,
    multiprocessors: u32,
    _memory: Charge,
}

pub struct Greens {
    pub contexts: Table<CUgreenCtx_st, Green>,
    /// The multiprocessors that each descriptor names.
    descriptors: Table<CUdevResourceDesc_st, u32>,
}

impl Greens {
    pub fn new() -> Self {
        let contexts = Table::watched(INVALID_CONTEXT, CONTEXT_IS_DESTROYED);
        Self { contexts, descriptors: Table::new(INVALID_VALUE) }
    }

    pub fn behind(&self, alias: ContextId) -> Option<(GreenId, &Green)> {
        self.contexts.iter().find(|(_, green)| green.alias == alias)
    }
}

fn resource(kind: CUdevResourceType, count: u32) -> Result<CUdevResource> {
    require(kind == CU_DEV_RESOURCE_TYPE_SM, Error(CUDA_ERROR_INVALID_RESOURCE_TYPE))?;
    let mut resource = CUdevResource { type_: kind, ..Default::default() };
    resource.__bindgen_anon_1.sm = CUdevSmResource {
        smCount: count,
        minSmPartitionSize: GROUP,
        smCoscheduledAlignment: GROUP,
        ..Default::default()
    };
    Ok(resource)
}

fn multiprocessors(resource: Ptr<CUdevResource>) -> Result<u32> {
    // Older versions of the struct are shorter, so only these two fields are read.
    let is_sm = resource.cast::<CUdevResourceType>().read()? == CU_DEV_RESOURCE_TYPE_SM;
    require(is_sm, Error(CUDA_ERROR_INVALID_RESOURCE_TYPE))?;
    Ok(resource
        .cast::<u8>()
        .at(std::mem::offset_of!(CUdevResource, __bindgen_anon_1))
        .cast()
        .read()?)
}

fn split(
    groups: Ptr<CUdevResource>,
    count: Ptr<u32>,
    total: u32,
    rest: Ptr<CUdevResource>,
    least: u32,
) -> Result {
    require(least <= total, INVALID_VALUE)?;
    let size = least.max(1).next_multiple_of(GROUP).min(total.max(1));
    if groups.is_null() {
        return Ok(count.write(total / size)?);
    }
    let made = count.read()?.min(total / size);
    groups
        .write_all(std::iter::repeat_n(resource(CU_DEV_RESOURCE_TYPE_SM, size)?, made as usize))?;
    rest.offer(resource(CU_DEV_RESOURCE_TYPE_SM, total - made * size)?);
    Ok(count.write(made)?)
}

fn describe(resources: Ptr<CUdevResource>, count: u32) -> Result<CUdevResourceDesc> {
    let counts = (0..count as usize).map(|nth| multiprocessors(resources.at(nth)).map(u64::from));
    let total = u32::try_from(counts.sum::<Result<u64>>()?)?;
    let mut driver = lock()?;
    require((1..=device::multiprocessors()).contains(&total), INVALID_VALUE)?;
    Ok(driver.greens.descriptors.insert(total).raw())
}

fn create(descriptor: Ptr<CUdevResourceDesc_st>, device: CUdevice) -> Result<GreenId> {
    let mut driver = lock()?;
    let multiprocessors = *driver.greens.descriptors.get(descriptor)?;
    let mut memory = Charge::listed(Some(driver.device(device)?.gpu));
    memory.resize(PAGE_BYTES)?;
    let (primary, alias) = (driver.retain_primary(device)?, driver.contexts.issue());
    Ok(driver.greens.contexts.insert(Green {
        alias,
        primary,
        device,
        multiprocessors,
        _memory: memory,
    }))
}

fn destroy(id: GreenId) -> Result {
    let mut driver = lock()?;
    let device = driver.greens.contexts.remove(id)?.device;
    for stream in driver.streams.ids_where(|stream| stream.green == Some(id)) {
        driver.forbid_capture_on(stream).ok();
    }
    driver.release_primary(device)
}

fn create_stream(id: GreenId, flags: u32, priority: i32) -> Result<StreamId> {
    let mut driver = lock()?;
    require(flags == CU_STREAM_NON_BLOCKING, INVALID_VALUE)?;
    let alias = driver.greens.contexts.get(id)?.alias;
    driver.open_stream(alias, flags, priority)
}

fn context_multiprocessors(context: ContextId) -> Result<u32> {
    let driver = lock()?;
    driver.context_id(context)?;
    Ok(driver
        .greens
        .behind(context)
        .map_or(device::multiprocessors(), |(_, green)| green.multiprocessors))
}

fn alias(id: GreenId) -> Result<ContextId> {
    Ok(lock()?.greens.contexts.get(id)?.alias)
}

fn or_current(id: GreenId) -> Result<GreenId> {
    let current = lock()?.greens.behind(crate::thread::context()).map(|(id, _)| id);
    Ok(current.filter(|_| id.is_null()).unwrap_or(id))
}

/// The context behind a handle, and the streams that the handle covers.
fn streams_of(driver: &mut Driver, handle: ContextId) -> Result<(ContextId, Vec<StreamId>)> {
    let (context, green) =
        (driver.context_id(handle)?, driver.greens.behind(handle).map(|(id, _)| id));
    driver.forbid_capture_in(context)?;
    let streams = driver.streams.ids_where(|stream| {
        stream.context == context && (green.is_none() || stream.green == green)
    });
    Ok((context, streams))
}

fn record_all(handle: ContextId, event: EventId) -> Result {
    let mut driver = lock()?;
    let (context, streams) = streams_of(&mut driver, handle)?;
    require(driver.events.get(event)?.context == context, INVALID_HANDLE)?;
    let tails: Vec<Fence> =
        streams.iter().filter_map(|&id| driver.streams.find(id)?.tail()).collect();
    let gatherer = driver.open_stream(context, CU_STREAM_NON_BLOCKING, 0)?;
    let waited = tails
        .into_iter()
        .try_for_each(|tail| driver.submit(gatherer, Command::Wait(tail)).map(drop));
    waited.and_then(|()| driver.submit_record(gatherer, event)).and(driver.close_stream(gatherer))
}

fn wait_in_all(handle: ContextId, event: EventId) -> Result {
    let mut driver = lock()?;
    let (_, streams) = streams_of(&mut driver, handle)?;
    streams.into_iter().try_for_each(|stream| driver.submit_wait(stream, event))
}

exports! {
    cuDeviceGetDevResource(device, out, kind) =>
        out.write(resource(kind, lock()?.device(device).map(|_| device::multiprocessors())?)?);
    cuCtxGetDevResource(context, out, kind) =>
        out.write(resource(kind, context_multiprocessors(context)?)?);
    cuGreenCtxGetDevResource(green, out, kind) =>
        out.write(resource(kind, context_multiprocessors(alias(green)?)?)?);
    cuDevSmResourceSplitByCount(groups, count, whole, rest, _flags, least) =>
        split(groups, count, multiprocessors(whole)?, rest, least);
    cuDevResourceGenerateDesc(out, resources, count) =>
        out.required()?.write(describe(resources, count)?);
    cuGreenCtxCreate(out, descriptor, device, flags) => {
        check_flags(flags, CU_GREEN_CTX_DEFAULT_STREAM)?;
        out.required()?.write(create(descriptor, device)?.raw())
    };
    cuGreenCtxDestroy(green) => destroy(green);
    cuCtxFromGreenCtx(out, green) => out.write(alias(green)?.raw());
    cuGreenCtxGetId(green, out) => out.write(alias(or_current(green)?)?.address());
    cuGreenCtxStreamCreate(out, green, flags, priority) =>
        out.required()?.write(create_stream(green, flags, priority)?.raw());
    cuCtxRecordEvent(context, event) => record_all(context, event);
    cuGreenCtxRecordEvent(green, event) => record_all(alias(green)?, event);
    cuCtxWaitEvent(context, event) => wait_in_all(context, event);
    cuGreenCtxWaitEvent(green, event) => wait_in_all(alias(green)?, event);
}
