//! One process's scheduler on one GPU, with the lock and the thread that it runs under.

use super::captures::Captures;
use super::clock::now;
use super::cuda::{Stream, StreamKey};
use super::handles::{Handles, PendingEvent, Queries};
use crate::driver::ContextTag;
use crate::gpu::Gpu;
use crate::lock;
use gpufrac_driver::cuda::CUcontext;
use gpufrac_scheduler::{
    ContextId, EstimateCache, Kernel, MICROSECOND, MILLISECOND, Ns, SECOND, Scheduler,
    StreamCounters, StreamId,
};
use gpufrac_table::{CrossGpuActivity, SchedulerSlot};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

/// The helper isn't woken to save less than this.
const WAKE_SLACK_NS: Ns = 100 * MICROSECOND;
/// Just under the helper's own period, so that none of its rounds is skipped.
const UPKEEP_PERIOD_NS: Ns = SECOND * 9 / 10;

pub struct GpuCompute {
    pub gpu: &'static Gpu,
    captures: &'static Captures,
    /// Copies of what the state says, to be read without its lock.
    pub is_metered: AtomicBool,
    pub is_enforcing: AtomicBool,
    /// Held across queries, which return at once, but never across a call that can block.
    state: Mutex<ComputeState>,
    /// The GPUs form a list that only grows, so that it can be read without a lock.
    pub(super) next: OnceLock<&'static Self>,
}

pub struct ComputeState {
    pub scheduler: Scheduler,
    pub slot: SchedulerSlot,
    pub handles: Handles,
    pub entries: BTreeMap<StreamKey, &'static StreamEntry>,
    spare_entries: Vec<&'static StreamEntry>,
    /// Threads whose launch is waiting for us. They do the reviews themselves.
    pub waiting_threads: u32,
    other_gpus: CrossGpuActivity,
    upkeep_at: Ns,
    helper_wakes_at: Ns,
}

impl ComputeState {
    /// The stream or its context has gone, and the scheduler has been told.
    pub fn forget_stream(&mut self, key: StreamKey) {
        if let Some(entry) = self.entries.remove(&key) {
            self.handles.close_stream(entry.id());
            entry.set_key(StreamKey::NONE);
            self.spare_entries.push(entry);
        }
    }

    pub fn forget_context(&mut self, context: ContextId) {
        self.scheduler.close_context(context, now());
        let entries = self.entries.iter();
        let gone = entries.filter(|(_, it)| self.handles.context_of(it.id()) == Some(context));
        for key in Vec::from_iter(gone.map(|(&key, _)| key)) {
            self.forget_stream(key);
        }
        self.handles.close_context(context);
    }
}

impl GpuCompute {
    pub(super) fn new(gpu: &'static Gpu, captures: &'static Captures) -> Self {
        let slot = gpu.member.scheduler_slot(None);
        if !slot.is_shared() {
            log_once!(
                Warn,
                "{} is scheduled by another version of gpufrac, so shares can't hold there",
                gpu.id
            );
        }
        let is_metered = slot.is_metered().into();
        let state = ComputeState {
            scheduler: Scheduler::new(now()),
            slot,
            handles: Handles::default(),
            entries: BTreeMap::new(),
            spare_entries: Vec::new(),
            waiting_threads: 0,
            other_gpus: gpu.member.cross_gpu_activity(),
            upkeep_at: 0,
            helper_wakes_at: Ns::MAX,
        };
        let (is_enforcing, next) = Default::default();
        Self { gpu, captures, is_metered, is_enforcing, state: Mutex::new(state), next }
    }

    pub fn lock(&self) -> MutexGuard<'_, ComputeState> {
        lock(&self.state)
    }

    pub fn open_stream(
        &'static self,
        key: StreamKey,
        context: ContextId,
        stream: Stream,
    ) -> &'static StreamEntry {
        let state = &mut *self.lock();
        state.entries.entry(key).or_insert_with(|| {
            let new = || StreamEntry::new(self, state.scheduler.estimate_cache());
            let entry = state.spare_entries.pop().unwrap_or_else(new);
            let id = state.scheduler.open_stream(context, &entry.counters, now());
            state.handles.open_stream(id, stream, context);
            entry.assign(key, id, context);
            entry
        })
    }

    /// Follows a change of the grants, or of who is on the GPU.
    pub fn refresh_slot(&self, state: &mut ComputeState) {
        if !state.slot.is_current() {
            state.slot = self.gpu.member.scheduler_slot(Some(&state.slot));
            self.is_metered.store(state.slot.is_metered(), Relaxed);
        }
    }

    /// Calls the scheduler with a current slot, the driver and the time.
    pub fn step<T>(
        &self,
        state: &mut ComputeState,
        call: impl FnOnce(&mut Scheduler, &SchedulerSlot, &mut Queries, Ns) -> T,
    ) -> T {
        self.refresh_slot(state);
        let ComputeState { scheduler, slot, handles, other_gpus, .. } = state;
        let (now, before) = (now(), scheduler.state());
        slot.relatives.clear();
        if scheduler.is_enforcing() {
            slot.relatives.extend(other_gpus.statuses(now));
        }
        let mut queries = handles.queries(self.captures.are_open());
        let result = call(scheduler, slot, &mut queries, now);
        drop(queries);
        self.is_enforcing.store(scheduler.is_enforcing() && slot.is_metered(), Relaxed);
        if scheduler.state() != before {
            let (pid, after) = (std::process::id(), scheduler.state());
            log!(Debug, "{} ms: process {pid} is {after:?} on {}", now / MILLISECOND, self.gpu.id);
        }
        result
    }

    /// After the last step for now, unless its thread will sleep and then take another.
    pub fn set_alarm(&self, state: &mut ComputeState) {
        if let Some(review_at) = state.scheduler.next_review()
            && state.waiting_threads == 0
            && review_at + WAKE_SLACK_NS < state.helper_wakes_at
        {
            state.helper_wakes_at = review_at;
            self.gpu.wake_helper();
        }
    }

    /// Records the event that the scheduler has asked for.
    pub fn record_event<'a>(
        &'a self,
        mut state: MutexGuard<'a, ComputeState>,
        id: StreamId,
    ) -> MutexGuard<'a, ComputeState> {
        let event = state.handles.event_for(id);
        drop(state);
        let recorded = event.and_then(PendingEvent::record);
        let mut state = self.lock();
        state.scheduler.recorded(id, recorded);
        state
    }

    pub fn has_work(&self) -> bool {
        let mut state = self.lock();
        if state.scheduler.next_review().is_none() {
            return false;
        }
        self.step(&mut state, |scheduler, slot, driver, now| scheduler.review(slot, driver, now));
        self.set_alarm(&mut state);
        state.scheduler.has_work()
    }

    /// For the helper thread. Returns when to call it next.
    pub fn tick(&self) -> Option<Ns> {
        let mut state = self.lock();
        let due_at = |state: &ComputeState| {
            state.scheduler.next_review().filter(|_| state.waiting_threads == 0)
        };
        let now = now();
        if due_at(&state).is_some_and(|at| at <= now) {
            self.step(&mut state, |scheduler, slot, driver, now| {
                scheduler.review(slot, driver, now)
            });
        }
        let next = due_at(&state);
        state.helper_wakes_at = next.unwrap_or(Ns::MAX);
        if now >= state.upkeep_at {
            state.upkeep_at = now + UPKEEP_PERIOD_NS;
            self.refresh_slot(&mut state);
            // Only a process that is competing needs to know, and an idle one should cost nothing.
            let is_competing =
                state.scheduler.is_enforcing() && state.scheduler.next_review().is_some();
            drop(state);
            let is_current = |changed_at| self.lock().other_gpus.is_current(changed_at);
            if is_competing && !is_current(self.gpu.member.folder_changed_at()) {
                let other_gpus = self.gpu.member.cross_gpu_activity();
                let _stale = std::mem::replace(&mut self.lock().other_gpus, other_gpus);
            }
        }
        next
    }
}

/// A stream that the scheduler knows of. Entries fill one cache line, and are reused and never freed.
#[repr(align(64))]
pub struct StreamEntry {
    handle: AtomicU64,
    scope: AtomicU64,
    pub counters: StreamCounters,
    estimate_cache: Arc<EstimateCache>,
    pub gpu: &'static GpuCompute,
    id: AtomicU32,
    context: AtomicU32,
}

const _: () = assert!(size_of::<StreamEntry>() == 64);

impl StreamEntry {
    fn new(gpu: &'static GpuCompute, estimate_cache: Arc<EstimateCache>) -> &'static Self {
        let (handle, scope, counters, id, context) = Default::default();
        Box::leak(Box::new(Self { handle, scope, counters, estimate_cache, gpu, id, context }))
    }

    #[inline]
    pub(super) fn key(&self) -> StreamKey {
        StreamKey { handle: self.handle.load(Relaxed), scope: self.scope.load(Relaxed) }
    }

    pub fn id(&self) -> StreamId {
        StreamId(self.id.load(Relaxed) as usize)
    }

    #[inline]
    pub fn context(&self) -> ContextTag {
        ContextTag(self.context.load(Relaxed))
    }

    fn assign(&self, key: StreamKey, id: StreamId, context: ContextId) {
        self.id.store(id.0.try_into().unwrap_or(u32::MAX), Relaxed);
        self.context.store(ContextTag::of(context.0 as CUcontext).0, Relaxed);
        self.set_key(key);
    }

    fn set_key(&self, key: StreamKey) {
        self.handle.store(key.handle, Relaxed);
        self.scope.store(key.scope, Relaxed);
    }

    /// Counts a launch, unless the scheduler has to see it.
    #[inline]
    pub fn try_count(&self, kernel: Kernel) -> bool {
        self.counters.try_launch(&self.estimate_cache, kernel)
    }
}
