//! The record of executable graphs, and of the cache of graph memory on each GPU.

use super::in_flight::InFlight;
use crate::lock;
use crate::memory::calls;
use crate::memory::gpu::Charge;
use crate::memory::map::{Map, scatter};
use gpufrac_driver::cuda::*;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

/// On one device. The driver reuses memory within a graph, so the truth is between the two.
#[derive(Clone, Copy)]
pub struct Demand {
    pub device: CUdevice,
    pub min_bytes: u64,
    pub max_bytes: u64,
}

/// The local memory that each thread of a kernel needs, where that is more than the default.
#[derive(Clone, Copy, PartialEq)]
pub struct Frame {
    pub context: u64,
    pub bytes: u64,
}

#[derive(Clone, Copy)]
pub struct NodeFrame {
    /// The handle by which the program can change it, if that is known.
    pub node: Option<u64>,
    pub frame: Frame,
}

#[derive(Default)]
pub struct Graphs {
    /// A bit for each executable graph that allocates. Most find theirs clear and go no further.
    filter: AtomicU64,
    pub state: Mutex<GraphRecords>,
}

#[derive(Default)]
pub struct GraphRecords {
    pub demands: Map<Arc<[Demand]>>,
    pub frames: Map<Vec<NodeFrame>>,
    /// One for each device, with the part of it that has been checked against the quota. Another
    /// thread's reading can charge for growth before the launch that caused it has.
    caches: Vec<(Charge, u64)>,
    /// The last graph launched, and its stream. Its memory is still mapped, unless a cache shrank.
    pub last_launch: Option<(u64, u64)>,
}

#[inline]
fn filter_bit(exec: u64) -> u64 {
    1 << (scatter(exec) >> 58)
}

impl Graphs {
    /// Whether `exec` may have allocation nodes. One load.
    #[inline]
    pub fn may_allocate(&self, exec: u64) -> bool {
        self.filter.load(Relaxed) & filter_bit(exec) != 0
    }

    /// Returns the demands that these replace.
    pub fn set_demands(&self, exec: u64, demands: Option<Arc<[Demand]>>) -> Option<Arc<[Demand]>> {
        let mut state = lock(&self.state);
        let old = state.demands.remove(&exec);
        state.demands.extend(demands.filter(|it| !it.is_empty()).map(|demands| (exec, demands)));
        state.last_launch = None;
        self.filter
            .store(state.demands.keys().fold(0, |bits, &exec| bits | filter_bit(exec)), Relaxed);
        old
    }

    pub fn frames_of(&self, exec: CUgraphExec) -> Vec<Frame> {
        let state = lock(&self.state);
        state.frames.get(&(exec as u64)).into_iter().flatten().map(|it| it.frame).collect()
    }

    /// Gives `exec` these frames, beside those of its old ones that `keep` accepts.
    pub fn set_frames(
        &self,
        exec: u64,
        nodes: impl IntoIterator<Item = NodeFrame>,
        keep: impl Fn(&NodeFrame) -> bool,
    ) {
        let frames = &mut lock(&self.state).frames;
        let kept = frames.remove(&exec).into_iter().flatten().filter(keep);
        let all: Vec<_> = kept.chain(nodes).collect();
        frames.extend((!all.is_empty()).then_some((exec, all)));
    }

    pub fn forget_context(&self, context: CUcontext) {
        for nodes in lock(&self.state).frames.values_mut() {
            nodes.retain(|it| it.frame.context != context as u64);
        }
    }

    /// Charges for `device`'s cache as it is now, in place of `claim`. Returns what had been
    /// admitted before, and the charge now.
    pub fn measure(
        &self,
        in_flight: &InFlight,
        device: CUdevice,
        claim: Option<Charge>,
    ) -> (u64, u64) {
        // Read under the lock, which orders the readings. The call never waits for the GPU.
        let state = &mut *lock(&self.state);
        let index =
            state.caches.iter().position(|(cache, _)| cache.gpu().device == device).or_else(|| {
                state.caches.push((claim.as_ref()?.empty_like(), 0));
                Some(state.caches.len() - 1)
            });
        let Some((cache, admitted_bytes)) = index.map(|index| &mut state.caches[index]) else {
            return (0, 0);
        };
        let (before_bytes, is_admitting) = (cache.bytes(), claim.is_some());
        claim.into_iter().for_each(|claim| cache.absorb(claim));
        let mut reserved_bytes = 0_u64;
        let (which, value) = (CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT, &raw mut reserved_bytes);
        // SAFETY: this attribute is one 64-bit integer.
        let query = || unsafe { retry!(cuDeviceGetGraphMemAttribute(device, which, value.cast())) };
        let read = calls::relaxed(query);
        // With no reading the cache counts as implicit memory.
        let max_bytes = if is_admitting { u64::MAX } else { in_flight.cap(cache) };
        cache.set(read.map_or(before_bytes, |()| reserved_bytes.min(max_bytes)));
        if read.is_err() {
            cache.gpu().implicit.mark_stale();
        }
        if cache.bytes() < before_bytes {
            state.last_launch = None;
        }
        let now_admitted =
            if is_admitting { cache.bytes() } else { cache.bytes().min(*admitted_bytes) };
        (std::mem::replace(admitted_bytes, now_admitted), cache.bytes())
    }
}
