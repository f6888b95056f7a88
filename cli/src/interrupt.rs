//! Commands that clean up before a signal ends them.

use anyhow::{Result, bail};
use gpufrac_host::Signals;
use std::time::Duration;

/// Holds back the signals that end a program until `work` has returned. Call it while there is one
/// thread.
pub fn deferred<T>(work: impl FnOnce(&Signals) -> Result<T>) -> Result<T> {
    let signals = Signals::block(&[libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT]);
    let outcome = work(&signals);
    signals.unblock();
    outcome
}

/// Fails on a signal, and leaves it pending. Dying by it later tells a calling script to stop too.
pub fn sleep(signals: &Signals, time: Duration) -> Result<()> {
    let Some(signal) = signals.wait(time) else { return Ok(()) };
    // SAFETY: `raise` takes an integer.
    unsafe { libc::raise(signal) };
    bail!("interrupted by signal {signal}")
}
