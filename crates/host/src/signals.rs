//! Signals as something to wait for, so that clean-up runs as ordinary code.
//!
//! This calls libc, since `rustix` leaves signal masks and `sigtimedwait` to it.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::time::Duration;

#[derive(Clone, Copy)]
pub struct Signals(libc::sigset_t);

impl Signals {
    /// Holds `signals` back until they are waited for. Call it before any thread starts, NVML's
    /// included, since threads inherit the mask.
    pub fn block(signals: &[c_int]) -> Self {
        let mut set = MaybeUninit::uninit();
        // SAFETY: `sigemptyset` initialises the set that the other calls are given.
        unsafe {
            libc::sigemptyset(set.as_mut_ptr());
            for signal in signals {
                libc::sigaddset(set.as_mut_ptr(), *signal);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, set.as_ptr(), null_mut());
            Self(set.assume_init())
        }
    }

    /// The signal that arrived, if one did. May return early without one.
    pub fn wait(&self, timeout: Duration) -> Option<c_int> {
        self.wait_for_sender(timeout).map(|(signal, _)| signal)
    }

    /// The same, with the user who sent it. That is root if the kernel did.
    pub fn wait_for_sender(&self, timeout: Duration) -> Option<(c_int, u32)> {
        let timeout = libc::timespec {
            tv_sec: timeout.as_secs().try_into().unwrap_or(i32::MAX.into()),
            tv_nsec: timeout.subsec_nanos().into(),
        };
        // SAFETY: the set and the time-out are valid, and so is a `siginfo_t` of zeroes.
        unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            let signal = libc::sigtimedwait(&raw const self.0, &raw mut info, &raw const timeout);
            (signal > 0).then(|| (signal, info.si_uid()))
        }
    }

    /// Lets them act as usual again. Safe to call between `fork` and `exec`.
    pub fn unblock(&self) {
        // SAFETY: the set is valid, and the old mask may be declined.
        unsafe { libc::pthread_sigmask(libc::SIG_UNBLOCK, &raw const self.0, null_mut()) };
    }
}
