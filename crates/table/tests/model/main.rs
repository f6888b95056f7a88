//! The table's protocols, checked by loom. A thread stands for a process.
//!
//! This crate is built from the product's own source files. Only the four modules through which
//! they reach shared memory and the kernel are replaced, by those in `kernel.rs` and `atomic.rs`.

#![allow(dead_code, reason = "the models use only part of the product")]

#[path = "../../src/account.rs"]
mod account;
#[path = "../../src/tests/busy_process.rs"]
mod busy_process;
#[path = "../../src/counters.rs"]
mod counters;
#[path = "../../src/encoding.rs"]
mod encoding;
#[path = "../../src/error.rs"]
mod error;
#[path = "../../src/fit.rs"]
mod fit;
#[path = "../../src/folder.rs"]
mod folder;
#[path = "../../src/grants.rs"]
mod grants;
#[path = "../../src/idle.rs"]
mod idle;
#[path = "../../src/layout.rs"]
mod layout;
#[path = "../../src/live.rs"]
mod live;
#[path = "../../src/member.rs"]
mod member;
#[path = "../../src/refusal.rs"]
mod refusal;
#[path = "../../src/reservation.rs"]
mod reservation;
#[path = "../../src/roster_snapshot.rs"]
mod roster_snapshot;
#[path = "../../src/scheduler_slot.rs"]
mod scheduler_slot;
#[path = "../../src/siblings.rs"]
mod siblings;
#[path = "../../src/slot.rs"]
mod slot;
#[path = "../../src/staging.rs"]
mod staging;
#[path = "../../src/swap.rs"]
mod swap;
#[path = "../../src/swap_slot.rs"]
mod swap_slot;
#[path = "../../src/upkeep.rs"]
mod upkeep;

mod atomic;
mod claims;
mod kernel;
mod lease;
mod restores;
mod slots;

use folder::Folder;
use gpufrac_policy::*;
use grants::MAX_GRANTS;
use kernel::{clock, futex, mapping};
use layout::MAX_PROCESSES;
use loom::thread::{self, JoinHandle};
use member::Member;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

const GPU: GpuUuid = GpuUuid([7; 16]);
const CARD: Bytes = Bytes(1000);

/// Runs `scenario` in every order that interrupts its processes at most `preemptions` times.
fn check(preemptions: usize, scenario: fn()) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    // A run with more steps than this is an endless wait.
    model.max_branches = 10_000;
    model.check(move || {
        atomic::start_afresh();
        start(move || {
            atomic::LAYOUT.header.scheduler_version.store(layout::SCHEDULER_VERSION, SeqCst);
            scenario();
        })
        .join()
        .unwrap();
    });
}

/// Runs `process` beside the caller.
fn spawn<T: Send + 'static>(process: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    atomic::memory().is_shared.set(true);
    start(process)
}

fn start<T: Send + 'static>(process: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    thread::Builder::new().stack_size(1 << 14).spawn(process).unwrap()
}

/// A folder that has no grants.
fn folder() -> Folder {
    Folder::locate(Some("/nonexistent".as_ref()))
}

fn declaration(tenant: u64) -> Declaration {
    Declaration::new(TenantKey(tenant), TenantName::lossy("a"), 0, 0)
}

/// Its quota is the whole card.
fn join(tenant: u64) -> Arc<Member> {
    Member::join(&folder(), GPU, CARD, declaration(tenant)).unwrap().into()
}

fn die(member: &Member) {
    mapping::unlock(member.lock().snapshot.slot);
}
