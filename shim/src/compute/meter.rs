//! One process's scheduler on one GPU, with the lock and the thread that it runs under.

use super::device::{Context, Stream};
use super::handles::{Handles, Questions};
use super::now;
use super::streams::{Entry, StreamKey};
use crate::gpu::Gpu;
use crate::session::Session;
use gpufrac_scheduler::{MICROSECOND, MILLISECOND, Ns, SECOND, Scheduler, StreamId};
use gpufrac_table::{CrossGpuActivity, SchedulerSlot};
use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

/// The helper isn't woken to save less than this.
const WAKE_SLACK_NS: Ns = 100 * MICROSECOND;
/// Just under the helper's own period, so that none of its rounds is skipped.
const UPKEEP_PERIOD_NS: Ns = SECOND * 9 / 10;

/// A list that only grows, so that it can be read without a lock.
#[derive(Default)]
pub struct Meters(OnceLock<&'static Meter>);

impl Meters {
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = &'static Meter> + use<> {
        std::iter::successors(self.0.get().copied(), |meter| meter.next.0.get().copied())
    }

    pub fn of(&self, session: &'static Session, gpu: &'static Gpu) -> &'static Meter {
        let meter = *self.0.get_or_init(|| Box::leak(Box::new(Meter::new(session, gpu))));
        if std::ptr::eq(meter.gpu, gpu) { meter } else { meter.next.of(session, gpu) }
    }
}

pub struct Meter {
    pub session: &'static Session,
    pub gpu: &'static Gpu,
    /// Copies of what the state says, to be read without its lock.
    pub is_metered: AtomicBool,
    pub is_enforcing: AtomicBool,
    /// Held across queries, which return at once, but never across a call that can block.
    state: Mutex<State>,
    next: Meters,
}

pub struct State {
    pub scheduler: Scheduler,
    pub slot: SchedulerSlot,
    pub handles: Handles,
    pub entries: BTreeMap<StreamKey, &'static Entry>,
    spare_entries: Vec<&'static Entry>,
    /// Threads whose launch is waiting for us. They do the reviews themselves.
    pub waiting_threads: u32,
    other_gpus: CrossGpuActivity,
    upkeep_at: Ns,
    helper_wakes_at: Ns,
}

impl State {
    /// The stream or its context has gone, and the scheduler has been told.
    pub fn forget_stream(&mut self, key: StreamKey) {
        if let Some(entry) = self.entries.remove(&key) {
            self.handles.close_stream(entry.id());
            entry.vacate();
            self.spare_entries.push(entry);
        }
    }
}

impl Meter {
    fn new(session: &'static Session, gpu: &'static Gpu) -> Self {
        let slot = gpu.member.scheduler_slot(None);
        if !slot.is_shared() {
            log_once!(
                Warn,
                "{} is scheduled by another version of gpufrac, so shares can't hold there",
                gpu.id
            );
        }
        let is_metered = slot.is_metered().into();
        let state = State {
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
        Self { session, gpu, is_metered, is_enforcing, state: Mutex::new(state), next }
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn open_stream(
        &'static self,
        key: StreamKey,
        context: Context,
        stream: Stream,
    ) -> &'static Entry {
        let state = &mut *self.lock();
        state.entries.entry(key).or_insert_with(|| {
            let new = || Entry::new(self, state.scheduler.prices());
            let entry = state.spare_entries.pop().unwrap_or_else(new);
            let id = state.scheduler.open_stream(context.id(), &entry.tally, now());
            state.handles.open_stream(id, stream, context);
            entry.assign(key, id, context);
            entry
        })
    }

    /// Follows a change of the grants, or of who is on the GPU.
    pub fn refresh_slot(&self, state: &mut State) {
        if !state.slot.is_current() {
            state.slot = self.gpu.member.scheduler_slot(Some(&state.slot));
            self.is_metered.store(state.slot.is_metered(), Relaxed);
        }
    }

    /// Calls the scheduler with a current slot, the driver and the time.
    pub fn step<T>(
        &self,
        state: &mut State,
        call: impl FnOnce(&mut Scheduler, &SchedulerSlot, &mut Questions, Ns) -> T,
    ) -> T {
        self.refresh_slot(state);
        let State { scheduler, slot, handles, other_gpus, .. } = state;
        let (now, before) = (now(), scheduler.state());
        slot.relatives.clear();
        if scheduler.is_enforcing() {
            slot.relatives.extend(other_gpus.statuses(now));
        }
        let mut questions = handles.questions(self.session.compute.captures.are_open());
        let result = call(scheduler, slot, &mut questions, now);
        drop(questions);
        self.is_enforcing.store(scheduler.is_enforcing() && slot.is_metered(), Relaxed);
        if scheduler.state() != before {
            let (pid, after) = (self.session.identity.pid, scheduler.state());
            log!(Debug, "{} ms: process {pid} is {after:?} on {}", now / MILLISECOND, self.gpu.id);
        }
        result
    }

    /// After the last step for now, unless its thread will sleep and then take another.
    pub fn set_alarm(&self, state: &mut State) {
        if let Some(review_at) = state.scheduler.next_review()
            && state.waiting_threads == 0
            && review_at + WAKE_SLACK_NS < state.helper_wakes_at
        {
            state.helper_wakes_at = review_at;
            self.session.helper.wake();
        }
    }

    /// Records the event that the scheduler has asked for.
    pub fn mark<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        id: StreamId,
    ) -> MutexGuard<'a, State> {
        let marker = state.handles.marker(id);
        drop(state);
        let recorded = marker.and_then(|marker| marker.record());
        let mut state = self.lock();
        state.scheduler.marked(id, recorded);
        state
    }

    /// The helper thread's turn. Returns when it next wants one.
    pub fn tick(&self) -> Option<Ns> {
        let mut state = self.lock();
        let due_at =
            |state: &State| state.scheduler.next_review().filter(|_| state.waiting_threads == 0);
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
