//! The memory quota.
//!
//! Every path has one shape: claim bytes from the tenant's quota, call the driver, and keep only
//! what the card really lost. A record is taken out *before* the driver frees its object and its
//! bytes are given back *after*, so an address that another thread gets meanwhile confuses nothing.
//! What passes no allocation hook is measured instead, by [`hidden`].

mod admission;
mod arrays;
mod blocks;
mod calls;
mod card;
mod contexts;
mod graphs;
mod hidden;
mod launches;
mod ledger;
mod local;
mod making;
mod map;
mod modules;
mod outsiders;
mod pools;
mod queries;
mod records;
mod vmm;

pub use graphs::with_graph_memory;
pub use launches::{Code, ContextTag, check_launch, is_checked};
pub use ledger::Ledger;
pub use queries::{Figures, figures};

use crate::Status;
use crate::loader::hook::{Call, Hook};
use crate::session::Session;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

pub static HOOKS: [&[Hook]; 8] = [
    arrays::HOOKS,
    blocks::HOOKS,
    contexts::HOOKS,
    graphs::HOOKS,
    modules::HOOKS,
    pools::HOOKS,
    queries::HOOKS,
    vmm::HOOKS,
];

/// The unit in which the driver takes memory from the card.
const PAGE_BYTES: u64 = 2 << 20;
/// Blocks up to this size share pages. Larger ones have pages to themselves.
const SMALL_BYTES: u64 = 1 << 20;
/// A pool shrinks with no call of ours. This is how long siblings may wait to hear of it.
const POOL_PERIOD: Duration = Duration::from_millis(100);

/// The program's call, or one of ours that stands in for it.
type Pass<'a, T = ()> = &'a dyn Fn() -> Status<T>;

#[derive(Default)]
pub struct Memory {
    activity: ledger::Activity,
    records: Mutex<records::Records>,
    arrays: Mutex<arrays::Arrays>,
    pools: pools::Pools,
    vmm: Mutex<vmm::Vmm>,
    graphs: graphs::Graphs,
    checked: launches::Checked,
    pending_frames: local::Pending,
    pub nvml: crate::nvml::State,
}

/// The helper thread's turn. Returns when it next wants one.
pub fn tick(session: &'static Session) -> Option<Instant> {
    let now = Instant::now();
    let next_of = |gpu| {
        let has_pools = pools::reread(session, gpu);
        let next_sample = hidden::tick(session, gpu, now);
        let is_awaited = has_pools && admission::has_rivals(gpu);
        if is_awaited { next_sample.min(now + POOL_PERIOD) } else { next_sample }
    };
    session.gpus.iter().map(next_of).min()
}

/// A synchronise has returned, which is when pools shrink. One load if the program uses none.
#[inline]
pub fn note_synchronised(session: &'static Session) {
    if session.memory.pools.are_used() {
        session.gpus.iter().for_each(|gpu| _ = pools::reread(session, gpu));
    }
}

/// Runs `hook`, or just the program's call if the shim is inert.
#[inline(always)]
fn limited(call: &Call, hook: impl FnOnce(&'static Session) -> Status) -> Status {
    match Session::get()? {
        Some(session) => hook(session),
        None => call.pass(),
    }
}

/// A panic in one hook must not fail every later one.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Saturates, so that an absurd request stays absurd.
#[inline]
fn round_up(bytes: u64, unit: u64) -> u64 {
    bytes.checked_next_multiple_of(unit).unwrap_or(u64::MAX)
}
