//! Streams, and the order that the legacy stream imposes on the blocking ones.

use crate::capture::Membership;
use crate::context::{GREATEST_PRIORITY, LEAST_PRIORITY};
use crate::event::Stamp;
use crate::host::Worker;
use crate::prelude::*;
use crate::thread;
use std::collections::VecDeque;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Legacy,
    Blocking,
    NonBlocking,
}

pub struct Stream {
    pub context: ContextId,
    pub green: Option<GreenId>,
    pub kind: Kind,
    pub capture: Option<Membership>,
    pub worker: Option<Worker>,
    /// Timed events whose times are still only in the queue, where they will be overwritten.
    pub stamps: VecDeque<Arc<Stamp>>,
    priority: i32,
    /// Opened on first use: programs create many streams that they never use.
    queue: Option<usize>,
    /// The last work of the legacy stream that this one has been made to wait for.
    after_legacy: Option<Fence>,
}

impl Stream {
    fn new(context: ContextId, kind: Kind, priority: i32) -> Self {
        let priority = priority.clamp(GREATEST_PRIORITY, LEAST_PRIORITY);
        let stamps = VecDeque::new();
        Self {
            context,
            green: None,
            kind,
            capture: None,
            worker: None,
            stamps,
            priority,
            queue: None,
            after_legacy: None,
        }
    }

    /// The end of its work, unless that is known to have finished.
    pub fn tail(&self) -> Option<Fence> {
        self.queue.map(|queue| client().tail(queue)).filter(|&tail| !client().was_reached(tail))
    }

    fn save_stamps(&mut self) {
        while self.stamps.front().is_some_and(|stamp| stamp.time_ns().is_some()) {
            self.stamps.pop_front();
        }
    }
}

impl Driver {
    pub fn open_legacy_stream(&mut self, context: ContextId) -> StreamId {
        self.streams.insert(Stream::new(context, Kind::Legacy, LEAST_PRIORITY))
    }

    /// `handle` may stand for a green context.
    pub fn open_stream(
        &mut self,
        handle: ContextId,
        flags: u32,
        priority: i32,
    ) -> Result<StreamId> {
        let kind = match flags {
            CU_STREAM_DEFAULT => Kind::Blocking,
            CU_STREAM_NON_BLOCKING => Kind::NonBlocking,
            _ => return Err(INVALID_VALUE),
        };
        let (context, green) =
            (self.context_id(handle)?, self.greens.behind(handle).map(|(id, _)| id));
        Ok(self.streams.insert(Stream { green, ..Stream::new(context, kind, priority) }))
    }

    /// The stream that a handle means to this thread, in the export now running.
    pub fn stream_id(&mut self, handle: StreamId) -> Result<StreamId> {
        let per_thread = match handle.raw() {
            CU_STREAM_LEGACY => false,
            CU_STREAM_PER_THREAD => true,
            _ if handle.is_null() => thread::call().is_per_thread,
            _ => {
                let green = self.streams.get(handle)?.green;
                let is_attached = green.is_none_or(|id| self.greens.contexts.find(id).is_some());
                return require(is_attached, Error(CUDA_ERROR_STREAM_DETACHED)).map(|()| handle);
            }
        };
        let id = self.context_id(Ptr::NULL)?;
        let context = self.contexts.get_mut(id)?;
        if !per_thread {
            return Ok(context.legacy_stream);
        }
        Ok(*context.thread_streams.entry(thread::id()).or_insert_with(|| {
            thread::clean_up_at_exit();
            self.streams.insert(Stream::new(id, Kind::Blocking, LEAST_PRIORITY))
        }))
    }

    /// Like [`Self::stream_id`], for a call that gives the stream work or waits for it.
    pub fn usable_stream(&mut self, handle: StreamId) -> Result<StreamId> {
        let id = self.stream_id(handle)?;
        let stream = self.streams.get(id)?;
        self.contexts.get(stream.context)?.check_health()?;
        self.forbid_implicit_dependency(id)?;
        Ok(id)
    }

    pub fn context_of(&mut self, stream: StreamId) -> Result<&mut crate::context::Context> {
        self.contexts.get_mut(self.streams.get(stream)?.context)
    }

    /// The ends of all unfinished work of a context.
    pub fn tails_of(&self, context: ContextId) -> Vec<Fence> {
        let streams = self.streams.iter().map(|(_, stream)| stream).chain(&self.draining);
        streams.filter(|stream| stream.context == context).filter_map(Stream::tail).collect()
    }

    /// What has to finish before a stream counts as idle.
    pub fn pending_marks(&mut self, id: StreamId) -> Result<Vec<Fence>> {
        let stream = self.streams.get(id)?;
        let mut fences = Vec::from_iter(stream.tail());
        if stream.kind == Kind::Legacy {
            let implied = self.contexts.get(stream.context)?.before_legacy.iter();
            fences.extend(implied.filter(|&&fence| !client().was_reached(fence)));
        }
        Ok(fences)
    }

    pub fn close_stream(&mut self, id: StreamId) -> Result {
        self.leave_capture(id);
        let stream = self.streams.remove(id)?;
        self.draining.push(stream);
        for mut stream in self.draining.extract_if(.., |stream| stream.tail().is_none()) {
            stream.save_stamps();
            stream.queue.inspect(|&queue| client().close_queue(queue));
        }
        Ok(())
    }

    pub fn close_thread_streams(&mut self, thread: u64) {
        for id in self.contexts.ids_where(|_| true) {
            let context = self.contexts.find_mut(id);
            if let Some(stream) = context.and_then(|context| context.thread_streams.remove(&thread))
            {
                self.close_stream(stream).ok();
            }
        }
    }

    /// For a context whose queues the machine has already freed.
    pub fn forget_streams_of(&mut self, context: ContextId) {
        for id in self.streams.ids_where(|stream| stream.context == context) {
            self.leave_capture(id);
        }
        self.streams.retain(|stream| stream.context != context);
        self.draining.retain(|stream| stream.context != context);
    }

    /// Appends a command, after any waits that the legacy stream implies. The inner error means
    /// that the queue is full.
    fn try_submit(
        &mut self,
        id: StreamId,
        command: Command,
    ) -> Result<std::result::Result<Fence, Fence>> {
        let context = self.contexts.get_mut(self.streams.get(id)?.context)?;
        let legacy_tail = self.streams.get(context.legacy_stream)?.tail();
        let stream = self.streams.get_mut(id)?;
        let queue = match stream.queue {
            Some(queue) => queue,
            None => {
                *stream.queue.insert(client().open_queue(context.engine_id).ok_or(OUT_OF_MEMORY)?)
            }
        };
        let wait_for = |fence| match client().was_reached(fence) {
            true => Ok(()),
            false => client().submit(queue, Command::Wait(fence)).map(drop),
        };
        let mut append = || {
            stream.save_stamps();
            match stream.kind {
                Kind::Legacy => {
                    while let Some(&fence) = context.before_legacy.last() {
                        wait_for(fence)?;
                        context.before_legacy.pop();
                        stream.save_stamps();
                    }
                }
                Kind::Blocking if stream.after_legacy != legacy_tail => {
                    legacy_tail.map_or(Ok(()), wait_for)?;
                    stream.after_legacy = legacy_tail;
                }
                _ => {}
            }
            let fence = client().submit(queue, command)?;
            if stream.kind == Kind::Blocking {
                context
                    .before_legacy
                    .retain(|&old| old.queue != queue && !client().was_reached(old));
                context.before_legacy.push(fence);
            }
            Ok(fence)
        };
        Ok(append())
    }
}

impl Locked {
    /// Appends a command to a stream that isn't capturing. Blocks while its queue is full.
    pub fn submit(&mut self, id: StreamId, command: Command) -> Result<Fence> {
        loop {
            match self.try_submit(id, command)? {
                Ok(fence) => return Ok(fence),
                Err(room) => self.unlocked(|| client().wait_for_room(room)),
            }
        }
    }

    pub fn drain_stream(&mut self, id: StreamId) -> Result {
        let (context, fences) = (self.streams.get(id)?.context, self.pending_marks(id)?);
        self.wait_for(&fences);
        self.contexts.get(context)?.check_health()
    }
}

fn create(out: Ptr<CUstream>, flags: u32, priority: i32) -> Result {
    let mut driver = lock()?;
    driver.current()?;
    Ok(out.required()?.write(driver.open_stream(thread::context(), flags, priority)?.raw())?)
}

/// The stream that a query or a synchronise names, if captures allow the call.
fn observable(driver: &mut Driver, handle: StreamId) -> Result<StreamId> {
    let id = driver.usable_stream(handle)?;
    driver.forbid_capture_on(id)?;
    driver.check_unsafe_call()?;
    Ok(id)
}

fn query(handle: StreamId) -> Result {
    let mut driver = lock()?;
    let id = observable(&mut driver, handle)?;
    let idle = driver.pending_marks(id)?.into_iter().all(|fence| client().is_reached(fence));
    driver.context_of(id)?.check_health()?;
    require(idle, NOT_READY)
}

fn synchronise(handle: StreamId) -> Result {
    let mut driver = lock()?;
    let id = observable(&mut driver, handle)?;
    driver.drain_stream(id)?;
    driver.memory.pools.release_spare();
    Ok(())
}

fn about<T>(handle: StreamId, pick: impl FnOnce(StreamId, &Stream) -> T) -> Result<T> {
    let mut driver = lock()?;
    let id = driver.stream_id(handle)?;
    Ok(pick(id, driver.streams.get(id)?))
}

/// A stream's context, and its green context. A default stream is in the thread's.
fn contexts(handle: StreamId) -> Result<(ContextId, Option<GreenId>)> {
    let (context, green) = about(handle, |_, stream| (stream.context, stream.green))?;
    let current = lock()?.greens.behind(thread::context()).map(|(id, _)| id);
    Ok((context, if is_default(handle) { current } else { green }))
}

pub fn is_default(handle: StreamId) -> bool {
    handle.raw() <= CU_STREAM_PER_THREAD
}

fn get_contexts(handle: StreamId, out: Ptr<CUcontext>, green_out: Ptr<CUgreenCtx>) -> Result {
    let (context, green) = contexts(handle)?;
    require(green.is_none() || handle.raw() != CU_STREAM_PER_THREAD, INVALID_HANDLE)?;
    out.offer(context.raw());
    green_out.offer(green.unwrap_or(Ptr::NULL).raw());
    Ok(())
}

/// The one handle that the first `cuStreamGetCtx` gives: a green context's own, if there is one.
fn context_handle(handle: StreamId) -> Result<ContextId> {
    match contexts(handle)? {
        (_, Some(green)) => Ok(lock()?.greens.contexts.get(green)?.alias),
        (context, None) => Ok(context),
    }
}

fn device(handle: StreamId) -> Result<CUdevice> {
    let mut driver = lock()?;
    let id = driver.stream_id(handle)?;
    Ok(driver.context_of(id)?.device)
}

exports! {
    cuStreamCreate(out, flags) => create(out, flags, LEAST_PRIORITY);
    cuStreamCreateWithPriority(out, flags, priority) => create(out, flags, priority);
    cuStreamDestroy | cuStreamDestroy_v2(stream) => lock()?.close_stream(stream);
    cuStreamQuery | cuStreamQuery_ptsz(stream) => query(stream);
    cuStreamSynchronize | cuStreamSynchronize_ptsz(stream) => synchronise(stream);
    cuStreamGetId | cuStreamGetId_ptsz(stream, out) =>
        out.write(about(stream, |id, _| id.address())?);
    cuStreamGetFlags | cuStreamGetFlags_ptsz(stream, out) =>
        out.write(about(stream, |_, stream| u32::from(stream.kind == Kind::NonBlocking))?);
    cuStreamGetPriority | cuStreamGetPriority_ptsz(stream, out) =>
        out.write(about(stream, |_, stream| stream.priority)?);
    cuStreamGetDevice | cuStreamGetDevice_ptsz(stream, out) => out.write(device(stream)?);
    cuStreamGetCtx | cuStreamGetCtx_ptsz(stream, out) =>
        out.write(context_handle(stream)?.raw());
    cuStreamGetGreenCtx(stream, out) => get_contexts(stream, Ptr::NULL, out.required()?);
    cuStreamGetCtx_v2 | cuStreamGetCtx_v2_ptsz(stream, context, green) =>
        get_contexts(stream, context, green);
}
