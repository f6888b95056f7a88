//! `gpufrac demo`: three tenants share a GPU, one meets its quota, and one lends its time.

mod screen;
mod script;
mod stage;

use crate::host;
use anyhow::Result;
use gpufrac_host::Signals;
use std::ffi::c_int;
use std::fmt;
use std::time::Duration;

#[derive(clap::Args)]
pub struct Args {
    /// Use a simulated GPU even if there is a real one
    #[arg(long)]
    simulate: bool,
}

#[derive(Debug)]
struct Interrupted(c_int);

impl fmt::Display for Interrupted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "interrupted by signal {}", self.0)
    }
}

impl std::error::Error for Interrupted {}

fn sleep(signals: &Signals, time: Duration) -> Result<(), Interrupted> {
    signals.wait(time).map_or(Ok(()), |signal| Err(Interrupted(signal)))
}

pub fn run(args: &Args) -> Result<()> {
    let signals = Signals::block(&[libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT]);
    host::drop_own_limits();
    let outcome = stage::Stage::set(args.simulate, signals)
        .and_then(|mut stage| script::play(&mut stage, &signals));
    // The stage is gone by now. Ctrl-C also reaches the tenants, and their deaths may be what
    // ended the play: then the signal is still pending, and acts here.
    signals.unblock();
    if let Some(Interrupted(signal)) = outcome.as_ref().err().and_then(|e| e.downcast_ref()) {
        // SAFETY: `raise` takes an integer. Dying by the signal tells a calling script to stop too.
        unsafe { libc::raise(*signal) };
    }
    outcome
}
