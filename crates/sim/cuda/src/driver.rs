//! The process's driver state, and how it starts.

use crate::capture::Capture;
use crate::code::Code;
use crate::context::Context;
use crate::device::{self, Device};
use crate::event::Event;
use crate::graph::Graphs;
use crate::green::Greens;
use crate::memory::Memory;
use crate::prelude::*;
use crate::stream::Stream;
use crate::{checkpoint, thread};
use gpufrac_sim::card::Card;
use gpufrac_sim::client::Client;
use gpufrac_sim::{Machine, Spec};
use std::io::Write;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard, OnceLock, PoisonError};

static MACHINE: OnceLock<Arc<Machine>> = OnceLock::new();
static CLIENT: OnceLock<Client> = OnceLock::new();
/// By ordinal, as they were at `cuInit`.
static VISIBLE: OnceLock<Vec<Card>> = OnceLock::new();
/// The outcome of the first `cuInit`, which later ones repeat.
static DRIVER: OnceLock<Result<Mutex<Driver>>> = OnceLock::new();
/// CUDA can't be used in a child that was forked after `cuInit`.
static FORKED: AtomicBool = AtomicBool::new(false);

pub struct Driver {
    /// The visible GPUs, by ordinal.
    pub devices: Vec<Device>,
    pub contexts: Table<CUctx_st, Context>,
    pub greens: Greens,
    /// For each thread, the contexts beneath its current one.
    pub pushed: BTreeMap<u64, Vec<ContextId>>,
    pub streams: Table<CUstream_st, Stream>,
    /// Destroyed streams whose work hasn't finished.
    pub draining: Vec<Stream>,
    pub events: Table<CUevent_st, Event>,
    /// The open captures, by their ids.
    pub captures: BTreeMap<u64, Capture>,
    pub graphs: Graphs,
    pub code: Code,
    pub memory: Memory,
    /// Calls that are inside [`Locked::unlocked`].
    pub waiting_calls: usize,
}

pub fn opened_machine() -> Option<&'static Machine> {
    MACHINE.get().map(Arc::as_ref)
}

fn machine() -> std::io::Result<&'static Arc<Machine>> {
    if let Some(machine) = MACHINE.get() {
        return Ok(machine);
    }
    let machine = Arc::new(Machine::from_env()?);
    Ok(MACHINE.get_or_init(|| machine))
}

/// Works before `cuInit`, and without a machine.
pub fn spec() -> &'static Spec {
    static DEFAULT: LazyLock<Spec> = LazyLock::new(Spec::default);
    machine().map_or_else(|_| &*DEFAULT, |machine| machine.spec())
}

/// Only for code that has had the [`lock`].
pub fn client() -> &'static Client {
    CLIENT.get().expect("the driver's state exists only after cuInit")
}

/// Only for code that has had the [`lock`].
pub fn visible() -> &'static [Card] {
    VISIBLE.get().expect("the driver's state exists only after cuInit")
}

pub fn complain(message: &str) {
    std::io::stderr().write_all(format!("gpufrac simulator: {message}\n").as_bytes()).ok();
}

pub fn init(flags: u32) -> Result {
    require(flags == 0, INVALID_VALUE)?;
    require(!FORKED.load(Ordering::Relaxed), NOT_INITIALIZED)?;
    if DRIVER.get().is_none() {
        // The machine may have been opened only by this very call.
        let injected = machine().ok().and_then(|machine| machine.injected_failure("cuInit"));
        injected.map_or(Ok(()), |code| Err(Error(code)))?;
    }
    DRIVER.get_or_init(start).as_ref().map(drop).map_err(|error| *error)
}

fn start() -> Result<Mutex<Driver>> {
    extern "C" fn note_fork() {
        FORKED.store(true, Ordering::Relaxed);
    }
    let client = machine().and_then(|machine| Client::join(machine.clone())).map_err(|error| {
        complain(&format!("can't use the simulated machine: {error}"));
        NO_DEVICE
    })?;
    let cards: Vec<_> = CLIENT.get_or_init(|| client).machine().cards().collect();
    // SAFETY: the handler only stores to an atomic, and the library is never unloaded.
    unsafe { libc::pthread_atfork(None, None, Some(note_fork)) };
    let setting = std::env::var("CUDA_VISIBLE_DEVICES").ok();
    let cards = device::visible_cards(spec(), &cards, setting.as_deref())?;
    let cards = VISIBLE.get_or_init(|| cards);
    let mut contexts = Table::watched(INVALID_CONTEXT, CONTEXT_IS_DESTROYED);
    Ok(Mutex::new(Driver {
        devices: cards.iter().map(|card| Device::new(card.device(), contexts.issue())).collect(),
        contexts,
        greens: Greens::new(),
        pushed: BTreeMap::new(),
        streams: Table::watched(INVALID_HANDLE, INVALID_HANDLE),
        draining: Vec::new(),
        events: Table::watched(INVALID_HANDLE, INVALID_HANDLE),
        captures: BTreeMap::new(),
        graphs: Graphs::new(),
        code: Code::new(),
        memory: Memory::new(),
        waiting_calls: 0,
    }))
}

pub fn initialised() -> Result<&'static Mutex<Driver>> {
    let driver = DRIVER.get().and_then(|driver| driver.as_ref().ok());
    driver.filter(|_| !FORKED.load(Ordering::Relaxed)).ok_or(NOT_INITIALIZED)
}

pub fn lock() -> Result<Locked> {
    let mutex = initialised()?;
    loop {
        let guard = mutex.lock().unwrap_or_else(PoisonError::into_inner);
        // The process may have been locked since the call entered.
        if !(checkpoint::is_blocking() && thread::call().blocks) {
            return Ok(Locked { mutex, guard: Some(guard) });
        }
        drop(guard);
        checkpoint::block();
    }
}

/// The driver's state, which a blocking call lets go of while it waits.
pub struct Locked {
    mutex: &'static Mutex<Driver>,
    guard: Option<MutexGuard<'static, Driver>>,
}

impl Locked {
    pub fn unlocked<T>(&mut self, wait: impl FnOnce() -> T) -> T {
        self.waiting_calls += 1;
        self.guard = None;
        let outcome = wait();
        self.guard = Some(self.mutex.lock().unwrap_or_else(PoisonError::into_inner));
        self.waiting_calls -= 1;
        outcome
    }

    pub fn wait_for(&mut self, fences: &[Fence]) {
        if !fences.iter().all(|&fence| client().was_reached(fence)) {
            self.unlocked(|| fences.iter().for_each(|&fence| client().wait(fence)));
        }
    }
}

impl Deref for Locked {
    type Target = Driver;
    fn deref(&self) -> &Driver {
        self.guard.as_ref().expect("held except inside `unlocked`")
    }
}

impl DerefMut for Locked {
    fn deref_mut(&mut self) -> &mut Driver {
        self.guard.as_mut().expect("held except inside `unlocked`")
    }
}
