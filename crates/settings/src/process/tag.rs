//! A *process tag*: a number in the soft `RLIMIT_LOCKS`, which Linux has ignored since 2.4.25.
//! Every descendant inherits it, whatever becomes of its parent or its environment.

use super::procfs;
use crate::{AMOUNTS, FILE, SWAP};
use gpufrac_policy::TenantKey;
use std::ffi::CStr;
use std::hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState};
use std::ops::Range;
use std::path::Path;
use std::process::id as own_pid;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::SystemTime;

/// Above any limit that somebody means, and exact in any JSON reader.
pub(super) const TAGS: Range<u64> = 1 << 52..1 << 53;
/// For a program that only the settings file limits. It gives way to any other tag.
const FILE_TAGS: Range<u64> = TAGS.end..TAGS.end + TAGS.start;

/// Drawn as the shim is loaded, and kept by forked children.
static SEED: AtomicU64 = AtomicU64::new(0);
/// This process, as of its loading or its fork.
static PID: AtomicU32 = AtomicU32::new(0);
/// A hash of its amounts as of then, and the process in which they got those values.
static AMOUNTS_SEEN: AtomicU64 = AtomicU64::new(0);
static SET_BY: AtomicU32 = AtomicU32::new(0);

/// To be called as the shim is loaded.
pub(super) fn watch_forks() {
    extern "C" fn in_child() {
        // The parent may have changed them since it was last here.
        let (parent, amounts) = (PID.swap(own_pid(), Relaxed), hash_of_amounts());
        if AMOUNTS_SEEN.swap(amounts, Relaxed) != amounts {
            SET_BY.store(parent, Relaxed);
        }
    }
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    SEED.store(now.as_secs() << 30 | u64::from(now.subsec_nanos()), Relaxed);
    PID.store(own_pid(), Relaxed);
    in_child();
    // SAFETY: the handler takes no lock, and the shim is never unloaded.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
}

/// The process that gave this one its amounts: itself, or a script that set them and then forked.
pub(super) fn setter() -> u32 {
    if hash_of_amounts() == AMOUNTS_SEEN.load(Relaxed) { SET_BY.load(Relaxed) } else { own_pid() }
}

/// Allocates nothing, so that it is safe in the child of a program with threads.
fn hash_of_amounts() -> u64 {
    let mut hasher = DefaultHasher::new();
    for name in AMOUNTS.into_iter().chain([SWAP]) {
        let mut text = [0; 32];
        text[..name.len()].copy_from_slice(name.as_bytes());
        // SAFETY: the name is a C string, and so is a value that is found.
        unsafe { libc::getenv(text.as_ptr().cast()).as_ref().map(|it| CStr::from_ptr(it)) }
            .hash(&mut hasher);
    }
    hasher.finish()
}

fn from_seed(tags: Range<u64>) -> u64 {
    let seed = SEED.load(Relaxed).rotate_left(u32::BITS) ^ u64::from(setter());
    tags.start + TenantKey::tree(seed, "").0 % (tags.end - tags.start)
}

/// An inherited tag stays, since the daemon may be following a job by it.
pub(super) fn take_tag() -> u64 {
    own_tag().filter(|tag| TAGS.contains(tag)).unwrap_or_else(|| {
        let tag = from_seed(TAGS);
        set_tag(tag);
        tag
    })
}

/// Where the file limits every program, one begins at the first process that sees it, and at each
/// command of an interactive shell, which gets a process group of its own.
pub(super) fn tag_for_file() {
    // SAFETY: these take nothing or an integer.
    let is_shells_job =
        || unsafe { libc::getpgrp() == libc::getpid() && libc::getsid(0) != libc::getpid() };
    let is_new = own_tag().is_none_or(|tag| FILE_TAGS.contains(&tag) && is_shells_job());
    if is_new && Path::new(FILE).exists() {
        set_tag(from_seed(FILE_TAGS));
    }
}

/// Gives this process a tag of its own, by which the daemon follows it and its descendants. Where
/// that is refused, a job lasts as long as its first process or any that uses its GPUs.
pub fn tag_as_job() {
    static TAG: OnceLock<u64> = OnceLock::new();
    let random = || TAGS.start + RandomState::new().hash_one(own_pid()) % TAGS.start;
    set_tag(*TAG.get_or_init(random));
}

/// Does nothing where the hard limit forbids it. That may hold a [job tag](super::slurm), so it stays.
fn set_tag(tag: u64) {
    let limit = libc::rlimit { rlim_cur: tag, ..own_limit() };
    // SAFETY: it reads one `rlimit`.
    unsafe { libc::setrlimit(libc::RLIMIT_LOCKS, &raw const limit) };
}

pub(super) fn own_limit() -> libc::rlimit {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: it writes one `rlimit`.
    unsafe { libc::getrlimit(libc::RLIMIT_LOCKS, &raw mut limit) };
    limit
}

pub(super) fn own_tag() -> Option<u64> {
    Some(own_limit().rlim_cur).filter(|it| (TAGS.start..FILE_TAGS.end).contains(it))
}

pub fn tag_of(pid: u32) -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: it is given no new limit, and writes one `rlimit`.
    let status = unsafe {
        libc::prlimit(pid.cast_signed(), libc::RLIMIT_LOCKS, std::ptr::null(), &raw mut limit)
    };
    // The file is slower, but needs no privilege over the process.
    let from_file = || {
        let limits = procfs::read(pid, "limits")?;
        limits.split_once("Max file locks")?.1.split_whitespace().next()?.parse().ok()
    };
    if status == 0 { Some(limit.rlim_cur) } else { from_file() }.filter(|it| TAGS.contains(it))
}
