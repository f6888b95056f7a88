//! The gate that every driver call of a swappable process passes.
//!
//! A call that reaches the driver of a checkpointed process blocks there, and nobody would ask for
//! the memory back. So before a swap-out the gate is closed, and the calls that are inside have to
//! leave. After that a call waits at the gate, where the swapper can see it, unless it only polls.
//!
//! A process that can't be swappable has no gate. Its calls pay one load to find that out.

mod callers;
mod kind;
mod thread_word;
mod wanted;

pub use callers::{DEPTH_OFFSET, is_drained, last_active_at, oldest_light_call};
pub use kind::Kind;

use crate::driver::nvml::detour;
use crate::gpu::Gpu;
use callers::Caller;
use gpufrac_driver::cuda::*;
use gpufrac_policy::swap::{Ms, Obstacle};
use gpufrac_table::now_ms;
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicU32, AtomicU64};

const UNDECIDED: u32 = 0;
const ABSENT: u32 = 1;
const OPEN: u32 = 2;
/// Work may still be running, so not even a poll can be answered.
const CLOSED: u32 = 3;
/// All work has finished, and the driver is locked.
const AWAY: u32 = 4;
/// The driver will never be unlocked.
const LOST: u32 = 5;

/// Also the futex on which calls wait.
static STATE: AtomicU32 = AtomicU32::new(UNDECIDED);
/// How many calls are waiting to be let through, and when the first of them came.
static RECALLS: AtomicU32 = AtomicU32::new(0);
static RECALLED_AT: AtomicU64 = AtomicU64::new(0);
/// The GPU whose swapper to wake.
static HOME: AtomicPtr<Gpu> = AtomicPtr::new(null_mut());
/// One more than the [`Obstacle`] that keeps this process resident for good, or 0.
static PINNED: AtomicU8 = AtomicU8::new(0);
static IS_EXITING: AtomicBool = AtomicBool::new(false);
static DO_LIGHT_CALLS_BLOCK: AtomicBool = AtomicBool::new(false);

/// True once it is known that this process has no gate.
#[inline(always)]
pub fn is_absent() -> bool {
    STATE.load(Relaxed) == ABSENT
}

/// The first call decides, for good: a pointer that the program has looked up can't be taken back.
#[inline]
pub fn is_present() -> bool {
    if STATE.load(Acquire) == UNDECIDED {
        decide(wanted::is_wanted());
    }
    !is_absent()
}

#[cold]
pub fn decide(is_wanted: bool) {
    extern "C" fn reopen_in_child() {
        callers::forget_all();
        HOME.store(null_mut(), Relaxed);
        RECALLS.store(0, Relaxed);
        PINNED.store(0, Relaxed);
        STATE.store(OPEN, Relaxed);
    }
    let state = if is_wanted { OPEN } else { ABSENT };
    if STATE.compare_exchange(UNDECIDED, state, SeqCst, SeqCst).is_ok() && is_wanted {
        // SAFETY: the handler only stores, and this library is never unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(reopen_in_child)) };
    }
}

/// A call that is past the gate. It has to be given its status with [`Self::leave`].
#[must_use]
pub struct Entry {
    caller: &'static Caller,
    kind: Kind,
    way: Way,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    /// To the driver, which can't be locked until the call has left.
    Inside,
    /// The process is swapped out, and the call is one that needn't bring it back.
    Around,
    /// The call is over already, with this status.
    Answered(CUresult),
}

/// Returns when a call of this `kind` can be made or answered.
pub fn enter(kind: Kind) -> Entry {
    let (caller, mut recall) = (Caller::current(), None);
    loop {
        let is_nested = caller.begin(kind.is_work());
        let state = STATE.load(Acquire);
        let way = match (state, kind) {
            _ if is_nested && detour::is_on() => Some(Way::Around),
            _ if is_nested || state <= OPEN => Some(Way::Inside),
            (CLOSED, _) => None,
            (_, Kind::Monitor) => Some(Way::Around),
            (LOST, _) => Some(Way::Answered(CUDA_ERROR_DEVICE_UNAVAILABLE)),
            (_, Kind::WorkQuery) => Some(Way::Answered(CUDA_SUCCESS)),
            (_, Kind::Release) if IS_EXITING.load(SeqCst) => Some(Way::Answered(CUDA_SUCCESS)),
            (_, Kind::MemoryQuery) => Some(Way::Around),
            (_, Kind::Light) if !DO_LIGHT_CALLS_BLOCK.load(Relaxed) => Some(Way::Around),
            _ => None,
        };
        if let Some(way) = way {
            if way == Way::Around && !is_nested {
                detour::set(true);
                caller.note_light_call((kind == Kind::Light).then(now_ms));
            }
            return Entry { caller, kind, way };
        }
        caller.end(kind.is_work());
        if recall.is_none() && (kind.is_work() || state == AWAY) {
            recall = Some(Recall::new());
        }
        futex(libc::FUTEX_WAIT, state);
    }
}

/// A launch that is past the gate, at the cost of a few plain loads and stores.
pub struct Launch(&'static Caller);

impl Launch {
    /// `None` unless the gate is open, and this thread has passed it before.
    #[inline(always)]
    pub fn begin() -> Option<Self> {
        let caller = Caller::known()?;
        if !caller.begin_launch() {
            return None;
        }
        let launch = Self(caller);
        if STATE.load(Acquire) == OPEN { Some(launch) } else { None }
    }
}

impl Drop for Launch {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.end_launch();
    }
}

/// Runs `action`, which calls the driver on the shim's own account, unless the gate is shut.
pub fn if_open<T>(action: impl FnOnce() -> T) -> Option<T> {
    if !is_present() {
        return Some(action());
    }
    let caller = Caller::current();
    let is_nested = caller.begin(false);
    let _entry = Entry { caller, kind: Kind::Light, way: Way::Inside };
    ((is_nested && !detour::is_on()) || STATE.load(Acquire) == OPEN).then(action)
}

/// For a call that was let around the gate, and turns out to need the driver after all.
pub fn with_driver<T>(action: impl FnOnce() -> T) -> Result<T, CUresult> {
    Caller::current().outside(|| {
        detour::set(false);
        let entry = enter(Kind::Work);
        let outcome = entry.answer().map_or_else(|| Ok(action()), Err);
        drop(entry);
        detour::set(true);
        outcome
    })
}

/// Whether this thread's call has been let around the gate, so that the driver would block.
pub fn is_away() -> bool {
    !is_absent() && detour::is_on()
}

impl Entry {
    /// The call's status, if it isn't to be made at all.
    pub fn answer(&self) -> Option<CUresult> {
        if let Way::Answered(status) = self.way { Some(status) } else { None }
    }

    /// What to call in place of the driver's function `name`, which is at `address`.
    pub fn route(&self, name: &'static CStr, address: *mut c_void) -> *mut c_void {
        extern "C" fn succeed() -> CUresult {
            CUDA_SUCCESS
        }
        match (self.way, self.kind) {
            (Way::Around, Kind::MemoryQuery) => succeed as *mut c_void,
            (Way::Around, Kind::Monitor) => detour::route(name, address),
            _ => address,
        }
    }

    pub fn leave(self, status: CUresult) {
        if let (Kind::Pinning(obstacle), CUDA_SUCCESS) = (self.kind, status) {
            pin(obstacle);
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        if self.kind.is_work() && self.way == Way::Inside {
            self.caller.note_work(now_ms());
        }
        if self.caller.end(self.kind.is_work()) && self.way == Way::Around {
            self.caller.note_light_call(None);
            detour::set(false);
        }
    }
}

/// While it lives, the swapper knows that a call is waiting.
struct Recall;

impl Recall {
    fn new() -> Self {
        if RECALLS.load(SeqCst) == 0 {
            RECALLED_AT.store(now_ms(), SeqCst);
        }
        RECALLS.fetch_add(1, SeqCst);
        wake_swapper();
        Self
    }
}

impl Drop for Recall {
    fn drop(&mut self) {
        _ = RECALLS.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
    }
}

/// Since when a call has been waiting at the gate, if one is.
pub fn recalled_at() -> Option<Ms> {
    (RECALLS.load(SeqCst) > 0).then(|| RECALLED_AT.load(SeqCst))
}

pub fn wake_swapper() {
    // SAFETY: it is null or a GPU, and those are never freed.
    unsafe { HOME.load(Acquire).as_ref() }.inspect(|gpu| gpu.member.wake_swappers());
}

/// Makes `gpu` the one whose swapper works the gate. False if there is one already.
pub fn set_home(gpu: &'static Gpu) -> bool {
    HOME.compare_exchange(null_mut(), std::ptr::from_ref(gpu).cast_mut(), SeqCst, SeqCst).is_ok()
}

/// Keeps this process resident from now on. To be called from inside the gate.
pub fn pin(obstacle: Obstacle) {
    if PINNED.compare_exchange(0, obstacle as u8 + 1, SeqCst, SeqCst).is_ok() {
        wake_swapper();
    }
}

pub fn pinned() -> Option<Obstacle> {
    Obstacle::ALL.get(usize::from(PINNED.load(SeqCst).checked_sub(1)?)).copied()
}

/// From now on, freeing something is no reason to come back.
pub fn begin_exit() {
    IS_EXITING.store(true, SeqCst);
}

pub fn is_exiting() -> bool {
    IS_EXITING.load(SeqCst)
}

/// This driver blocks even light calls, so from now on they bring the process back.
pub fn recall_for_light_calls() {
    DO_LIGHT_CALLS_BLOCK.store(true, Relaxed);
}

/// No call enters after this. [`is_drained`] says when the earlier ones have left.
pub fn close() {
    STATE.store(CLOSED, SeqCst);
    callers::synchronise();
}

pub fn open() {
    announce(OPEN);
}

pub fn mark_away() {
    announce(AWAY);
}

pub fn mark_lost() {
    announce(LOST);
}

fn announce(state: u32) {
    STATE.store(state, Release);
    futex(libc::FUTEX_WAKE, i32::MAX.cast_unsigned());
}

fn futex(operation: i32, value: u32) {
    let (operation, no_timeout) = (operation | libc::FUTEX_PRIVATE_FLAG, null_mut::<c_void>());
    // SAFETY: the word is a static, and the call takes no other pointer.
    unsafe { libc::syscall(libc::SYS_futex, STATE.as_ptr(), operation, value, no_timeout) };
}
