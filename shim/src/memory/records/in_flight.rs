//! The calls under way that take or give back memory.

use crate::memory::gpu::Charge;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

/// While there is one the charges and the driver disagree, so a measurement is only a bound.
#[derive(Default)]
pub struct InFlight {
    begun: AtomicU64,
    ended: AtomicU64,
}

pub struct InFlightGuard<'a>(&'a InFlight);

impl InFlight {
    #[inline]
    pub fn begin(&self) -> InFlightGuard<'_> {
        self.begun.fetch_add(1, SeqCst);
        InFlightGuard(self)
    }

    /// The most that a bystander may raise `charge` to. Growth that it sees during a call is
    /// covered by that call's claim, and would count twice.
    pub fn cap(&self, charge: &Charge) -> u64 {
        if self.quiet_during(|| ()).1 { u64::MAX } else { charge.bytes() }
    }

    /// Also returns whether no call was under way at any time during `action`.
    pub fn quiet_during<T>(&self, action: impl FnOnce() -> T) -> (T, bool) {
        let ended = self.ended.load(SeqCst);
        (action(), self.begun.load(SeqCst) == ended)
    }
}

impl Drop for InFlightGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.ended.fetch_add(1, SeqCst);
    }
}
