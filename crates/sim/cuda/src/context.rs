//! Contexts: their lives, each thread's stack of them, and their limits.

use crate::memory::{Charge, Heaps, PAGE_BYTES};
use crate::prelude::*;
use crate::{device, thread};
use gpufrac_sim::card;

/// Local memory for this much stack is part of every context's own size.
const DEFAULT_STACK_BYTES: u64 = 1024;
const MAX_STACK_BYTES: u64 = 512 << 10;
pub const LEAST_PRIORITY: i32 = 0;
pub const GREATEST_PRIORITY: i32 = -5;

pub struct Context {
    pub device: CUdevice,
    pub gpu: usize,
    /// Its number in the machine's engine.
    pub engine_id: usize,
    pub heaps: Heaps,
    pub legacy_stream: StreamId,
    pub thread_streams: BTreeMap<u64, StreamId>,
    /// Work of blocking streams that the legacy stream has yet to wait for.
    pub before_legacy: Vec<Fence>,
    unique_id: u64,
    flags: u32,
    /// Calls of `cuCtxAttach` that no `cuCtxDetach` has matched.
    attachments: u32,
    limits: BTreeMap<CUlimit, usize>,
    cache_config: CUfunc_cache,
    peers: Vec<ContextId>,
    stack_bytes: u64,
    local_memory: Charge,
    _own_memory: [Charge; 2],
}

impl Context {
    /// Gives every thread that the GPU can hold this much local memory.
    fn set_stack(&mut self, thread_bytes: u64) -> Result {
        require(thread_bytes <= MAX_STACK_BYTES, INVALID_VALUE)?;
        let thread_bytes = thread_bytes.next_multiple_of(16);
        let threads = u64::from(device::multiprocessors() * card::THREADS_PER_MULTIPROCESSOR);
        let extra_bytes = thread_bytes.saturating_sub(DEFAULT_STACK_BYTES) * threads;
        self.local_memory.resize(extra_bytes.next_multiple_of(PAGE_BYTES))?;
        self.stack_bytes = thread_bytes;
        Ok(())
    }

    pub fn grow_stack(&mut self, thread_bytes: u64) -> Result {
        if thread_bytes > self.stack_bytes { self.set_stack(thread_bytes) } else { Ok(()) }
    }

    pub fn check_health(&self) -> Result {
        require(!client().has_faulted(self.engine_id), ILLEGAL_ADDRESS)
    }
}

impl Driver {
    /// The context that a handle stands for. Null means the thread's current one.
    pub fn context_id(&self, handle: ContextId) -> Result<ContextId> {
        let id = if handle.is_null() { thread::context() } else { handle };
        let id = self.greens.behind(id).map_or(id, |(_, green)| green.primary);
        self.contexts.get(id).map(|_| id)
    }

    /// The thread's context, if it is fit for work.
    pub fn current(&self) -> Result<ContextId> {
        let id = self.context_id(Ptr::NULL)?;
        self.contexts.get(id)?.check_health()?;
        Ok(id)
    }

    /// For a call that needs no context, and so fails only if the thread's has faulted.
    pub fn check_no_fault(&self) -> Result {
        self.contexts.find(thread::context()).map_or(Ok(()), Context::check_health)
    }

    pub fn context(&mut self, handle: ContextId) -> Result<&mut Context> {
        self.contexts.get_mut(self.context_id(handle)?)
    }

    fn open_context(&mut self, id: ContextId, device: CUdevice, flags: u32) -> Result {
        check_context_flags(flags)?;
        let gpu = self.device(device)?.gpu;
        device::check_present(device)?;
        let unlisted_bytes = spec().context_unlisted_bytes.min(spec().context_bytes);
        let mut own_memory = [Charge::listed(Some(gpu)), Charge::unlisted(gpu)];
        own_memory[0].resize(spec().context_bytes - unlisted_bytes)?;
        own_memory[1].resize(unlisted_bytes)?;
        let context = Context {
            device,
            gpu,
            engine_id: client().open_context(gpu).ok_or(OUT_OF_MEMORY)?,
            heaps: Heaps::new(gpu),
            legacy_stream: self.open_legacy_stream(id),
            thread_streams: BTreeMap::new(),
            before_legacy: Vec::new(),
            unique_id: client().unique_id(),
            flags,
            attachments: 0,
            limits: BTreeMap::from([
                (CU_LIMIT_PRINTF_FIFO_SIZE, 1 << 20),
                (CU_LIMIT_MALLOC_HEAP_SIZE, 8 << 20),
                (CU_LIMIT_DEV_RUNTIME_PENDING_LAUNCH_COUNT, 2048),
                (CU_LIMIT_MAX_L2_FETCH_GRANULARITY, 64),
                (CU_LIMIT_PERSISTING_L2_CACHE_SIZE, 0),
            ]),
            cache_config: CU_FUNC_CACHE_PREFER_NONE,
            peers: Vec::new(),
            stack_bytes: DEFAULT_STACK_BYTES,
            local_memory: Charge::listed(Some(gpu)),
            _own_memory: own_memory,
        };
        self.contexts.put(id, context);
        self.load_eager_libraries(id).inspect_err(|_| self.close_context(id))
    }

    /// Ends a context with all that it owns. Its unfinished work is dropped.
    fn close_context(&mut self, id: ContextId) {
        let Some(context) = self.contexts.find(id) else { return };
        client().close_context(context.engine_id, context.gpu);
        self.forget_streams_of(id);
        self.events.retain(|event| event.context != id);
        self.code.forget_context(id);
        self.memory.forget_context(id);
        self.contexts.remove(id).ok();
    }

    pub fn retain_primary(&mut self, ordinal: CUdevice) -> Result<ContextId> {
        let device = self.device(ordinal)?;
        let (id, flags) = (device.primary, device.primary_flags);
        if self.contexts.find(id).is_none() {
            self.open_context(id, ordinal, flags)?;
        }
        self.device(ordinal)?.primary_retains += 1;
        Ok(id)
    }

    pub fn release_primary(&mut self, ordinal: CUdevice) -> Result {
        let device = self.device(ordinal)?;
        device.primary_retains = device.primary_retains.checked_sub(1).ok_or(INVALID_CONTEXT)?;
        if device.primary_retains == 0 { self.reset_primary(ordinal) } else { Ok(()) }
    }

    fn reset_primary(&mut self, ordinal: CUdevice) -> Result {
        let id = self.device(ordinal)?.primary;
        self.close_context(id);
        Ok(())
    }

    fn is_primary(&self, id: ContextId) -> bool {
        self.devices.iter().any(|device| device.primary == id)
    }

    /// A primary context may be made current while it is inactive.
    fn check_bindable(&self, id: ContextId) -> Result {
        require(!id.is_null(), INVALID_CONTEXT)?;
        if self.is_primary(id) { Ok(()) } else { self.context_id(id).map(drop) }
    }

    fn push(&mut self, id: ContextId) -> Result {
        self.check_bindable(id)?;
        let previous = thread::replace_context(id);
        if !previous.is_null() {
            self.pushed.entry(thread::id()).or_default().push(previous);
        }
        Ok(())
    }

    fn pop(&mut self) -> ContextId {
        let beneath = self.pushed.get_mut(&thread::id()).and_then(Vec::pop);
        thread::replace_context(beneath.unwrap_or(Ptr::NULL))
    }
}

impl Locked {
    /// Waits for all work of a context.
    pub fn drain_context(&mut self, id: ContextId) -> Result {
        let tails = self.tails_of(id);
        self.wait_for(&tails);
        self.contexts.get(id)?.check_health()
    }
}

/// A context waits in one way at most.
fn check_context_flags(flags: u32) -> Result {
    check_flags(flags, CU_CTX_FLAGS_MASK)?;
    require((flags & CU_CTX_SCHED_MASK).count_ones() <= 1, INVALID_VALUE)
}

fn create(out: Ptr<CUcontext>, flags: u32, device: CUdevice) -> Result {
    let mut driver = lock()?;
    out.required()?;
    let id = driver.contexts.issue();
    driver.open_context(id, device, flags)?;
    driver.push(id)?;
    Ok(out.write(id.raw())?)
}

fn destroy(id: ContextId) -> Result {
    let mut driver = lock()?;
    require(!id.is_null(), INVALID_VALUE)?;
    require(!driver.is_primary(driver.context_id(id)?), INVALID_CONTEXT)?;
    driver.close_context(id);
    if thread::context() == id {
        driver.pop();
    }
    Ok(())
}

fn attach(out: Ptr<CUcontext>, flags: u32) -> Result {
    check_flags(flags, 0)?;
    out.required()?;
    with_current(|context| context.attachments += 1)?;
    Ok(out.write(thread::context().raw())?)
}

fn detach(id: ContextId) -> Result {
    require(id == thread::context(), INVALID_CONTEXT)?;
    let detach_one = |context: &mut Context| {
        context.attachments.checked_sub(1).map(|left| context.attachments = left)
    };
    with_current(detach_one)?.map_or_else(|| destroy(id), Ok)
}

fn set_current(id: ContextId) -> Result {
    let mut driver = lock()?;
    if id.is_null() {
        driver.pop();
    } else {
        driver.check_bindable(id)?;
        thread::replace_context(id);
    }
    Ok(())
}

fn pop_current(out: Ptr<CUcontext>) -> Result {
    let popped = lock()?.pop();
    out.offer(popped.raw());
    require(!popped.is_null(), INVALID_CONTEXT)
}

fn synchronise(handle: ContextId) -> Result {
    let mut driver = lock()?;
    let id = driver.context_id(handle)?;
    driver.forbid_capture_in(id)?;
    driver.check_unsafe_call()?;
    driver.drain_context(id)?;
    driver.memory.pools.release_spare();
    Ok(())
}

fn set_primary_flags(ordinal: CUdevice, flags: u32) -> Result {
    let mut driver = lock()?;
    check_context_flags(flags)?;
    let device = driver.device(ordinal)?;
    device.primary_flags = flags;
    let id = device.primary;
    if let Some(context) = driver.contexts.find_mut(id) {
        context.flags = flags;
    }
    Ok(())
}

fn get_primary_state(ordinal: CUdevice, flags: Ptr<u32>, active: Ptr<i32>) -> Result {
    let mut driver = lock()?;
    flags.write(driver.device(ordinal)?.primary_flags)?;
    let id = driver.device(ordinal)?.primary;
    Ok(active.write(driver.contexts.find(id).is_some().into())?)
}

fn with_current<T>(action: impl FnOnce(&mut Context) -> T) -> Result<T> {
    Ok(action(lock()?.context(Ptr::NULL)?))
}

fn limit(limit: CUlimit) -> Result<usize> {
    with_current(|context| match limit {
        CU_LIMIT_STACK_SIZE => Ok(context.stack_bytes.try_into()?),
        _ => context.limits.get(&limit).copied().ok_or(UNSUPPORTED_LIMIT),
    })?
}

fn set_limit(limit: CUlimit, value: usize) -> Result {
    lock()?.current()?;
    with_current(|context| match limit {
        CU_LIMIT_STACK_SIZE => context.set_stack(value as u64),
        _ => context.limits.get_mut(&limit).map(|held| *held = value).ok_or(UNSUPPORTED_LIMIT),
    })?
}

fn get_priority_range(least: Ptr<i32>, greatest: Ptr<i32>) -> Result {
    with_current(|_| {
        least.offer(LEAST_PRIORITY);
        greatest.offer(GREATEST_PRIORITY);
    })
}

fn set_peer_access(peer: ContextId, enabled: bool) -> Result {
    let mut driver = lock()?;
    require(!peer.is_null() && peer != thread::context(), INVALID_CONTEXT)?;
    let peer_gpu = driver.context(peer)?.gpu;
    let context = driver.context(Ptr::NULL)?;
    require(context.gpu != peer_gpu, Error(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED))?;
    match (context.peers.contains(&peer), enabled) {
        (true, true) => return Err(Error(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)),
        (false, false) => return Err(Error(CUDA_ERROR_PEER_ACCESS_NOT_ENABLED)),
        (false, true) => context.peers.push(peer),
        (true, false) => context.peers.retain(|&other| other != peer),
    }
    Ok(())
}

exports! {
    cuCtxCreate | cuCtxCreate_v2(out, flags, device) => create(out, flags, device);
    cuCtxCreate_v3(out, _affinities, _count, flags, device) => create(out, flags, device);
    cuCtxCreate_v4(out, _parameters, flags, device) => create(out, flags, device);
    cuCtxDestroy | cuCtxDestroy_v2(context) => destroy(context);
    cuCtxAttach(out, flags) => attach(out, flags);
    cuCtxDetach(context) => detach(context);
    cuCtxGetCurrent(out) => out.write(thread::context().raw());
    cuCtxSetCurrent(context) => set_current(context);
    cuCtxPushCurrent | cuCtxPushCurrent_v2(context) => lock()?.push(context);
    cuCtxPopCurrent | cuCtxPopCurrent_v2(out) => pop_current(out);
    cuCtxSynchronize() => synchronise(Ptr::NULL);
    cuCtxSynchronize_v2(context) => synchronise(context);
    cuCtxGetDevice(out) => out.write(with_current(|context| context.device)?);
    cuCtxGetDevice_v2(out, context) => out.write(lock()?.context(context)?.device);
    cuCtxGetId(context, out) => out.write(lock()?.context(context)?.unique_id);
    cuCtxGetApiVersion(context, out) => out.write(lock()?.context_id(context).map(|_| 3020)?);
    cuCtxGetFlags(out) => out.write(with_current(|context| context.flags)?);
    cuCtxSetFlags(flags) =>
        check_context_flags(flags).and_then(|()| with_current(|context| context.flags = flags));
    cuCtxGetCacheConfig(out) => out.write(with_current(|context| context.cache_config)?);
    cuCtxSetCacheConfig(config) => with_current(|context| context.cache_config = config);
    cuCtxGetLimit(out, which) => out.write(limit(which)?);
    cuCtxSetLimit(which, value) => set_limit(which, value);
    cuCtxGetStreamPriorityRange(least, greatest) => get_priority_range(least, greatest);
    cuCtxEnablePeerAccess(peer, flags) =>
        check_flags(flags, 0).and_then(|()| set_peer_access(peer, true));
    cuCtxDisablePeerAccess(peer) => set_peer_access(peer, false);
    cuDevicePrimaryCtxRetain(out, device) =>
        out.required()?.write(lock()?.retain_primary(device)?.raw());
    cuDevicePrimaryCtxRelease | cuDevicePrimaryCtxRelease_v2(device) =>
        lock()?.release_primary(device);
    cuDevicePrimaryCtxReset | cuDevicePrimaryCtxReset_v2(device) => lock()?.reset_primary(device);
    cuDevicePrimaryCtxSetFlags | cuDevicePrimaryCtxSetFlags_v2(device, flags) =>
        set_primary_flags(device, flags);
    cuDevicePrimaryCtxGetState(device, flags, active) => get_primary_state(device, flags, active);
}
