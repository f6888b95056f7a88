//! Graph memory: a cache on each device, which grows when a graph is uploaded or launched.
//!
//! A launch can't be taken back. So unless the quota has room for the most that a graph can need,
//! it is uploaded first, which maps its memory and runs nothing, and the cache is measured.

use crate::driver::unless_rejected;
use crate::memory::gpu::{Charge, Visibility};
use crate::memory::records::{Demand, Memory};
use crate::memory::sizes::round_up;
use crate::memory::{admission, calls, full_card, implicit};
use crate::{Pass, Status, lock};
use gpufrac_driver::cuda::*;

/// Allowed for on top of a graph's nodes, since the cache may grow in steps as large as a pool's.
const STEP_BYTES: u64 = 32 << 20;

/// Claims on every device of a graph.
pub struct CacheClaims {
    claims: Vec<Charge>,
    cover_max: bool,
}

impl CacheClaims {
    pub fn new(memory: &Memory, demands: &[Demand]) -> Status<Self> {
        let mut all = Self { claims: Vec::new(), cover_max: true };
        for demand in demands {
            let gpu = memory.gpu(demand.device)?;
            implicit::refresh_if_stale(memory, gpu);
            let mut claim = Charge::empty(gpu, Visibility::Reported);
            if claim.try_add(round_up(demand.max_bytes, STEP_BYTES)).is_err() {
                all.cover_max = false;
                let beyond_cache =
                    demand.min_bytes.saturating_sub(memory.measure_graph_cache(gpu.device, None).1);
                if beyond_cache > 0 {
                    let min_bytes = round_up(beyond_cache, STEP_BYTES);
                    admission::admit(memory, &mut claim, min_bytes, demand.min_bytes)?;
                }
            }
            all.claims.push(claim);
        }
        Ok(all)
    }

    /// Runs `map`, and charges what it added to the caches. If that passed the quota, `unmap` runs
    /// and the caches are trimmed.
    pub fn check_after(self, memory: &Memory, map: Pass, unmap: &dyn Fn()) -> Status {
        let busy = memory.in_flight.begin();
        let result = map().inspect_err(|&error| {
            self.claims.iter().for_each(|claim| full_card::report(claim, error))
        });
        let charge = |claim: Charge| {
            let (gpu, claimed_bytes) = (claim.gpu(), claim.bytes());
            let (before_bytes, after_bytes) = memory.measure_graph_cache(gpu.device, Some(claim));
            let grown_bytes = after_bytes.saturating_sub(before_bytes);
            (gpu, (grown_bytes > claimed_bytes).then_some(grown_bytes))
        };
        let growths: Vec<_> = self.claims.into_iter().map(charge).collect();
        drop(busy);
        result?;
        let status = (growths.iter()).try_for_each(|&(gpu, grown)| {
            grown.map_or(Ok(()), |bytes| admission::check_after(memory, gpu, bytes))
        });
        status.inspect_err(|_| {
            unmap();
            for (gpu, _) in growths {
                // SAFETY: it takes an integer.
                _ = calls::relaxed(|| unsafe { retry!(cuDeviceGraphMemTrim(gpu.device)) });
                memory.measure_graph_cache(gpu.device, None);
            }
        })
    }
}

/// Launches or uploads a graph, unless its allocations would pass the quota.
#[inline]
pub fn run(memory: &Memory, pass: Pass, graph: CUgraphExec, stream: CUstream) -> Status {
    if !memory.graphs.may_allocate(graph as u64) {
        return pass();
    }
    run_allocating(memory, pass, graph, stream)
}

#[cold]
fn run_allocating(memory: &Memory, pass: Pass, exec: CUgraphExec, stream: CUstream) -> Status {
    let state = &memory.graphs.state;
    let demands = lock(state).demands.get(&(exec as u64)).cloned();
    let Some(demands) = demands else { return pass() };
    // SAFETY: the program has just passed the stream to the driver.
    if !unsafe { calls::will_run(stream) }? {
        return pass();
    }
    let this_launch = Some((exec as u64, stream as u64));
    let mut claims = Vec::new();
    if lock(state).last_launch != this_launch {
        let all = CacheClaims::new(memory, &demands)?;
        if all.cover_max {
            claims = all.claims;
        } else {
            // If the driver objects, it will to the launch too, which then reports why.
            let upload = || {
                // SAFETY: the program has just passed both handles to the driver.
                unless_rejected(calls::relaxed(|| unsafe { retry!(cuGraphUpload(exec, stream)) }))
                    .map(drop)
            };
            // SAFETY: likewise, and the stream is not capturing.
            all.check_after(memory, &upload, &|| unsafe { calls::let_drain(stream) })?;
        }
    }
    let _busy = memory.in_flight.begin();
    let result = pass()
        .inspect_err(|&error| claims.iter().for_each(|claim| full_card::report(claim, error)));
    let mut claims = claims.into_iter();
    for &Demand { device, .. } in demands.iter() {
        let empty = || Some(Charge::empty(memory.gpu(device).ok()?, Visibility::Reported));
        memory.measure_graph_cache(device, claims.next().or_else(empty));
    }
    lock(state).last_launch = this_launch.filter(|_| result.is_ok());
    result
}
