//! Lines on stderr. A healthy run prints none.

use gpufrac_policy::LogLevel;
use std::fmt;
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

#[cold]
pub fn write(level: LogLevel, message: fmt::Arguments) {
    if level as u8 <= LEVEL.load(Relaxed) {
        let line = format!("gpufrac: {message}\n");
        // One system call, so that lines don't interleave, and no lock for a fork to leave held.
        // SAFETY: the pointer and length are those of `line`.
        unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
    }
}
