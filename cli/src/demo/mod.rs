//! `gpufrac demo`: three tenants share a GPU, one meets its quota, and one lends its time.

mod screen;
mod script;
mod stage;

use crate::host;
use anyhow::{Result, bail};
use gpufrac_host::Signals;
use std::time::Duration;

#[derive(clap::Args)]
pub struct Args {
    /// Use a simulated GPU even if there is a real one
    #[arg(long)]
    simulate: bool,
}

/// Fails on a signal, and leaves it pending. Dying by it later tells a calling script to stop too.
fn sleep(signals: &Signals, time: Duration) -> Result<()> {
    let Some(signal) = signals.wait(time) else { return Ok(()) };
    // SAFETY: `raise` takes an integer.
    unsafe { libc::raise(signal) };
    bail!("interrupted by signal {signal}")
}

pub fn run(args: &Args) -> Result<()> {
    let signals = Signals::block(&[libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT]);
    host::drop_own_limits();
    let outcome = stage::Stage::set(args.simulate, signals)
        .and_then(|mut stage| script::play(&mut stage, &signals));
    // The stage is gone by now, so a pending signal may act. Ctrl-C also reaches the tenants, whose
    // deaths may have ended the play before `sleep` saw it.
    signals.unblock();
    outcome
}
