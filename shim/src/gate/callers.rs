//! Which threads are inside the driver, and when they last gave it work.
//!
//! Each thread writes only its own [`Caller`], with plain stores. The swapper pays for the ordering
//! instead: having closed the gate, it has the kernel run a memory barrier in every thread.

use super::thread_word;
use gpufrac_policy::swap::Ms;
use std::ptr::{null, null_mut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, compiler_fence};
use std::time::Duration;

/// What a call that is work adds to a thread's depth. Any other adds 1.
const WORK: u32 = 1 << 16;

/// Callers form a list that only grows. A new thread takes over that of one that has ended.
#[derive(Default)]
#[repr(align(64))]
pub struct Caller {
    depth: AtomicU32,
    /// It has launched since `worked_at`. A launch has no time to read the clock.
    has_launched: AtomicBool,
    is_taken: AtomicBool,
    worked_at: AtomicU64,
    /// When it began the light call that it is making while the process is swapped out, or 0.
    light_call_at: AtomicU64,
    next: AtomicPtr<Caller>,
}

/// For assembly, which finds the thread's caller in its `thread_word`.
pub const DEPTH_OFFSET: usize = std::mem::offset_of!(Caller, depth);

static FIRST: AtomicPtr<Caller> = AtomicPtr::new(null_mut());

struct GiveBack;

impl Drop for GiveBack {
    fn drop(&mut self) {
        if let Some(caller) = Caller::known() {
            set_own(null());
            caller.depth.store(0, Release);
            caller.is_taken.store(false, Release);
        }
    }
}

thread_local! {
    static GIVE_BACK: GiveBack = const { GiveBack };
}

fn set_own(caller: *const Caller) {
    // SAFETY: the word is this thread's.
    unsafe { thread_word::place().write(caller.cast()) };
}

fn all() -> impl Iterator<Item = &'static Caller> {
    // SAFETY: each link is null or a caller, and those are never freed.
    let follow = |link: &AtomicPtr<Caller>| unsafe { link.load(Acquire).as_ref() };
    std::iter::successors(follow(&FIRST), move |caller| follow(&caller.next))
}

impl Caller {
    #[inline(always)]
    pub fn known() -> Option<&'static Self> {
        // SAFETY: the word is this thread's, and is null or a caller. Those are never freed.
        unsafe { thread_word::place().read().cast::<Self>().as_ref() }
    }

    pub fn current() -> &'static Self {
        Self::known().unwrap_or_else(|| {
            let vacant = all().find(|caller| !caller.is_taken.swap(true, Acquire));
            let caller = vacant.unwrap_or_else(Self::add);
            set_own(caller);
            // A thread that is ending already keeps it.
            _ = GIVE_BACK.try_with(|_| ());
            caller
        })
    }

    fn add() -> &'static Self {
        let caller = Box::leak(Box::new(Self { is_taken: true.into(), ..Self::default() }));
        let place = &raw mut *caller;
        _ = FIRST.fetch_update(SeqCst, SeqCst, |first| {
            caller.next.store(first, Relaxed);
            Some(place)
        });
        caller
    }

    /// Returns whether the thread was inside already.
    pub fn begin(&self, is_work: bool) -> bool {
        let depth = self.depth.load(Relaxed);
        self.depth.store(depth + if is_work { WORK } else { 1 }, Relaxed);
        compiler_fence(SeqCst);
        depth > 0
    }

    /// Returns whether the thread is outside now.
    pub fn end(&self, is_work: bool) -> bool {
        let depth = self.depth.load(Relaxed).saturating_sub(if is_work { WORK } else { 1 });
        self.depth.store(depth, Release);
        depth == 0
    }

    /// As [`Self::begin`], for a thread that is outside. Returns false, having done nothing, if it isn't.
    #[inline(always)]
    pub fn begin_launch(&self) -> bool {
        let is_outside = self.depth.load(Relaxed) == 0;
        if is_outside {
            self.depth.store(WORK, Relaxed);
            self.has_launched.store(true, Relaxed);
            compiler_fence(SeqCst);
        }
        is_outside
    }

    #[inline(always)]
    pub fn end_launch(&self) {
        self.depth.store(0, Release);
    }

    /// Runs `action` as if the thread had left every call that it is in.
    pub fn outside<T>(&self, action: impl FnOnce() -> T) -> T {
        let depth = self.depth.swap(0, SeqCst);
        let light_call_at = self.light_call_at.swap(0, Relaxed);
        let result = action();
        self.light_call_at.store(light_call_at, Relaxed);
        self.depth.store(depth, SeqCst);
        result
    }

    pub fn note_work(&self, now: Ms) {
        self.worked_at.store(now, Relaxed);
        self.has_launched.store(false, Release);
    }

    pub fn note_light_call(&self, at: Option<Ms>) {
        self.light_call_at.store(at.unwrap_or(0), Relaxed);
    }
}

/// After this, every thread has either seen the gate's new state, or can be seen to be inside.
pub fn synchronise() {
    // SAFETY: the call takes integers.
    let membarrier = |command: i32| unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) };
    let expedite = || membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED) == 0;
    if !(expedite()
        || (membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED) == 0 && expedite()))
    {
        // Before Linux 4.14. No processor keeps a store to itself across a timer interrupt.
        std::thread::sleep(Duration::from_millis(20));
    }
}

pub fn is_drained() -> bool {
    all().all(|caller| caller.depth.load(Acquire) == 0)
}

/// When a call last gave the driver work or waited for some, at the latest. Only the swapper asks.
pub fn last_active_at(now: Ms) -> Ms {
    let of = |caller: &Caller| {
        let is_inside = caller.depth.load(Acquire) >= WORK;
        let is_active = caller.has_launched.swap(false, Acquire) || is_inside;
        if is_active { now } else { caller.worked_at.load(Relaxed) }
    };
    all().map(of).max().unwrap_or(0)
}

/// When the oldest light call began that has gone to the locked driver, and not come back.
pub fn oldest_light_call() -> Option<Ms> {
    all().map(|caller| caller.light_call_at.load(Relaxed)).filter(|&at| at > 0).min()
}

/// For a forked child, which has none of the other threads.
pub fn forget_all() {
    FIRST.store(null_mut(), Relaxed);
    set_own(null());
}
