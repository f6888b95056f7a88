//! Surviving a live file that is cut short while it is mapped.
//!
//! Whoever can write a file can truncate it, and touching a page past its end raises SIGBUS. A sealed
//! memfd can't shrink, but older shims couldn't find it. So a handler puts private zeros in place of
//! the lost pages, and the access runs again. Any other SIGBUS goes where it would have gone.
//!
//! A program may replace the handler, or block the signal, which makes it fatal. So each thread puts
//! both right before it touches a guarded mapping, at most once between two calls of [`recheck`].
//!
//! Nothing here takes a lock, so it is safe in a signal handler and across a fork.

use libc::{SIG_DFL, SIG_IGN, SIGBUS, c_int, c_void, sigaction, siginfo_t};
use std::cell::Cell;
use std::ptr::{null, null_mut, without_provenance_mut};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};

const MAPPING_BYTES: usize = size_of::<crate::layout::Layout>();

type Handler = extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

/// One for each handler that we have replaced. A handler that replaced ours may pass a signal back
/// to it, so a single one of ours would pass it round for ever.
static HANDLERS: [Handler; 8] = [
    handle::<0>,
    handle::<1>,
    handle::<2>,
    handle::<3>,
    handle::<4>,
    handle::<5>,
    handle::<6>,
    handle::<7>,
];
/// What each of [`HANDLERS`] replaced. Set once, and never freed.
static REPLACED: [AtomicPtr<sigaction>; 8] = [const { AtomicPtr::new(null_mut()) }; 8];
/// The head of a list whose entries are reused, and never freed.
static REGIONS: AtomicPtr<Region> = AtomicPtr::new(null_mut());
static ROUND: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static CHECKED_IN_ROUND: Cell<u64> = const { Cell::new(0) };
}

#[derive(Default)]
struct Region {
    /// 0 while the entry is free.
    start: AtomicUsize,
    has_lost_pages: AtomicBool,
    next: AtomicPtr<Region>,
}

fn regions() -> impl Iterator<Item = &'static Region> {
    // SAFETY: every link is null or a leaked region.
    let follow = |link: &AtomicPtr<Region>| unsafe { link.load(SeqCst).as_ref() };
    std::iter::successors(follow(&REGIONS), move |region| follow(&region.next))
}

/// Covers one mapping of a live file. Drop it before the mapping.
pub(crate) struct Guard(&'static Region);

impl Guard {
    pub(crate) fn new(mapping: *const u8) -> Self {
        recheck();
        let start = mapping.addr();
        let take =
            |region: &&Region| region.start.compare_exchange(0, start, SeqCst, SeqCst).is_ok();
        Self(regions().find(take).unwrap_or_else(|| {
            let region: &Region =
                Box::leak(Box::new(Region { start: start.into(), ..Region::default() }));
            let _ = REGIONS.fetch_update(SeqCst, SeqCst, |head| {
                region.next.store(head, SeqCst);
                Some(std::ptr::from_ref(region).cast_mut())
            });
            region
        }))
    }

    /// To be called before the mapping is touched.
    #[inline]
    pub(crate) fn enter(&self) {
        let round = ROUND.load(Relaxed);
        if CHECKED_IN_ROUND.replace(round) != round {
            install();
            unblock();
        }
    }

    /// Whether some of the mapping is now this process's own memory.
    pub(crate) fn has_lost_pages(&self) -> bool {
        self.0.has_lost_pages.load(SeqCst)
    }

    /// Calls `remap`, which says whether it has put the file back.
    pub(crate) fn restore(&self, remap: impl FnOnce() -> bool) {
        // Cleared first, since the pages may be lost again at once.
        self.0.has_lost_pages.store(false, SeqCst);
        if !remap() {
            self.0.has_lost_pages.store(true, SeqCst);
        }
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.has_lost_pages.store(false, SeqCst);
        self.0.start.store(0, SeqCst);
    }
}

/// Makes every thread check the handler and its own mask again.
pub(crate) fn recheck() {
    ROUND.fetch_add(1, Relaxed);
}

#[cold]
fn unblock() {
    // SAFETY: all zeros is an empty `sigset_t`, and both calls get a pointer to it.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigaddset(&raw mut set, SIGBUS);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &raw const set, null_mut());
    }
}

/// Returns the action that was in force.
fn swap_action(new: Option<&sigaction>) -> sigaction {
    // SAFETY: all zeros is a valid `sigaction`, and the call reads one and writes one.
    unsafe {
        let mut old = std::mem::zeroed();
        sigaction(SIGBUS, new.map_or(null(), std::ptr::from_ref), &raw mut old);
        old
    }
}

/// Puts a handler of ours in front of the program's, unless one is there.
#[cold]
fn install() {
    let is_ours =
        |action: &sigaction| HANDLERS.iter().any(|&it| it as usize == action.sa_sigaction);
    let mut theirs = swap_action(None);
    while !is_ours(&theirs) {
        let Some(handler) = handler_before(&theirs) else { return };
        // Theirs is called from ours, so ours runs with the mask and on the stack that it asked for.
        let mut ours = sigaction { sa_sigaction: handler as usize, ..theirs };
        ours.sa_flags = theirs.sa_flags & !libc::SA_RESETHAND | libc::SA_SIGINFO;
        if [SIG_DFL, SIG_IGN].contains(&theirs.sa_sigaction) {
            // Go asks this of every handler in its process.
            ours.sa_flags |= libc::SA_ONSTACK | libc::SA_RESTART;
        }
        // The program may have installed another meanwhile.
        let replaced = swap_action(Some(&ours));
        if replaced.sa_sigaction == theirs.sa_sigaction {
            return;
        }
        theirs = replaced;
    }
}

/// The one of [`HANDLERS`] that passes signals on to `theirs`. `None` if all are taken.
fn handler_before(theirs: &sigaction) -> Option<Handler> {
    let is_theirs = |replaced: &AtomicPtr<sigaction>| {
        if replaced.load(SeqCst).is_null() {
            let copy = Box::into_raw(Box::new(*theirs));
            let _ = replaced.compare_exchange(null_mut(), copy, SeqCst, SeqCst);
        }
        // SAFETY: it is a leaked action by now.
        let replaced = unsafe { &*replaced.load(SeqCst) };
        (replaced.sa_sigaction, replaced.sa_flags) == (theirs.sa_sigaction, theirs.sa_flags)
    };
    REPLACED.iter().position(is_theirs).map(|index| HANDLERS[index])
}

extern "C" fn handle<const INDEX: usize>(
    signal: c_int,
    info: *mut siginfo_t,
    context: *mut c_void,
) {
    // SAFETY: the kernel, or a handler that passes the signal on, gives a `siginfo_t` or null.
    // `BUS_ADRERR` comes with an address, and ours is installed only once `REPLACED` is set.
    unsafe {
        let code = info.as_ref().map_or(libc::SI_USER, |info| info.si_code);
        if code == libc::BUS_ADRERR && replace_lost_pages((*info).si_addr().addr()) {
            return;
        }
        let theirs = &*REPLACED[INDEX].load(SeqCst);
        let reset = || swap_action(Some(&std::mem::zeroed()));
        match theirs.sa_sigaction {
            // Only a signal that was sent can be ignored. A fault can't.
            SIG_IGN if code <= libc::SI_USER => {}
            SIG_DFL | SIG_IGN => {
                reset();
                libc::raise(signal);
            }
            handler => {
                if theirs.sa_flags & libc::SA_RESETHAND != 0 {
                    reset();
                }
                if theirs.sa_flags & libc::SA_SIGINFO == 0 {
                    std::mem::transmute::<usize, extern "C" fn(c_int)>(handler)(signal);
                } else {
                    std::mem::transmute::<usize, Handler>(handler)(signal, info, context);
                }
            }
        }
    }
}

/// False unless `address` is in a guarded mapping. The pages before it stay shared.
fn replace_lost_pages(address: usize) -> bool {
    let mut starts = regions().map(|region| (region, region.start.load(SeqCst)));
    let holds = |start: usize| start != 0 && (start..start + MAPPING_BYTES).contains(&address);
    let Some((region, start)) = starts.find(|&(_, start)| holds(start)) else { return false };
    // SAFETY: the range lies in our own mapping, which the faulting thread keeps alive, and zeros
    // are a valid table. Neither call takes a lock, and `errno` changes only if the process dies.
    let mapped = unsafe {
        let page = address & !(usize::try_from(libc::sysconf(libc::_SC_PAGESIZE)).unwrap_or(1) - 1);
        libc::mmap(
            without_provenance_mut(page),
            start + MAPPING_BYTES - page,
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
            -1,
            0,
        )
    };
    region.has_lost_pages.store(true, SeqCst);
    mapped != libc::MAP_FAILED
}
