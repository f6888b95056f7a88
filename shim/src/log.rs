//! Lines on stderr. A healthy run prints none.

use gpufrac_policy::LogLevel;
use std::ffi::c_int;
use std::fmt;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

static LEVEL: AtomicU8 = AtomicU8::new(LogLevel::Warn as u8);

/// `log!(Warn, "…", …)`
macro_rules! log {
    ($level:ident, $($format:tt)+) => {
        $crate::log::write(gpufrac_policy::LogLevel::$level, format_args!($($format)+))
    };
}

/// Like `log!`, but only the first time that this place is reached.
macro_rules! log_once {
    ($($arguments:tt)+) => {{
        static DONE: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
        if !DONE.swap(true, std::sync::atomic::Ordering::Relaxed) {
            log!($($arguments)+);
        }
    }};
}

pub fn set_level(level: LogLevel) {
    LEVEL.store(level as u8, Relaxed);
}

/// The program sees nothing of it but the line: no signal, and no change of `errno`.
#[cold]
pub fn write(level: LogLevel, message: fmt::Arguments) {
    if level as u8 <= LEVEL.load(Relaxed) {
        // SAFETY: the place is this thread's own.
        let errno = unsafe { *libc::__errno_location() };
        write_without_signals(format!("gpufrac: {message}\n").as_bytes());
        // SAFETY: as above.
        unsafe { *libc::__errno_location() = errno };
    }
}

/// A write to a pipe with no reader, or past the limit on file size, gives an error and a signal.
const FAILURES: [(c_int, c_int); 2] = [(libc::EPIPE, libc::SIGPIPE), (libc::EFBIG, libc::SIGXFSZ)];

fn write_without_signals(line: &[u8]) {
    // A background job may write to its terminal without being stopped if it blocks `SIGTTOU`.
    let blocked = set_of([libc::SIGPIPE, libc::SIGXFSZ, libc::SIGTTOU]);
    let (mut mask, mut pending) = (set_of([]), set_of([]));
    // SAFETY: each call gets pointers to locals, and the length is that of `line`.
    unsafe {
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const blocked, &raw mut mask);
        libc::sigpending(&raw mut pending);
        // Ours would merge with one that is pending for this thread already, which has to stay.
        let is_programs = |signal| {
            libc::sigismember(&raw const pending, signal) == 1 && is_pending_for_thread(signal)
        };
        let failures = FAILURES.map(|(error, signal)| (error, signal, is_programs(signal)));
        // One system call, so that lines don't interleave, and no lock for a fork to leave held.
        let written = libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len());
        let errno = *libc::__errno_location();
        for (error, signal, is_programs) in failures {
            if written < 0 && errno == error && !is_programs {
                // It takes the thread's signal before the process's.
                libc::sigtimedwait(&set_of([signal]), null_mut(), &std::mem::zeroed());
            }
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const mask, null_mut());
    }
}

/// `sigpending` doesn't tell a thread's signals from its process's.
fn is_pending_for_thread(signal: c_int) -> bool {
    let status = std::fs::read_to_string("/proc/thread-self/status").unwrap_or_default();
    let digits = status.lines().find_map(|line| line.strip_prefix("SigPnd:"));
    let bits = digits.and_then(|digits| u64::from_str_radix(digits.trim(), 16).ok());
    bits.is_none_or(|bits| bits >> (signal - 1) & 1 == 1)
}

fn set_of(signals: impl IntoIterator<Item = c_int>) -> libc::sigset_t {
    // SAFETY: all zeros is an empty set, and each call gets a pointer to it.
    unsafe {
        let mut set = std::mem::zeroed();
        signals.into_iter().for_each(|signal| _ = libc::sigaddset(&raw mut set, signal));
        set
    }
}
