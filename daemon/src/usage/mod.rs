//! The daemon's record of who held what, and how much of it they used.

mod recorder;
mod slurm;
mod tracker;

pub use recorder::Recorder;

use crate::log;
use anyhow::{Context, Result};
use gpufrac_host::snapshot::Monitor;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// A sample of 1,024 processes takes a few milliseconds, and the daemon has 1% of a core. A tenant
/// that runs for less time than this may go unrecorded.
const PERIOD: Duration = Duration::from_secs(2);

/// Samples the table for the monitor and the record, until it is dropped.
pub struct Poller {
    stop: Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl Poller {
    /// Takes the first sample before it returns. A record that can't be kept stops nothing else.
    pub fn start(monitor: Monitor, mut recorder: Recorder) -> Result<Self> {
        let mut was_failing = false;
        let mut report = move |outcome: Result<()>| {
            if let (Err(error), false) = (&outcome, was_failing) {
                log(format_args!("usage is not being recorded: {error:#}"));
            }
            was_failing = outcome.is_err();
        };
        report(recorder.resume());
        let mut sample = move |is_last| {
            report(monitor.sample().and_then(|it| recorder.record(it, &monitor.recent(), is_last)));
        };
        sample(false);
        let (stop, stopped) = channel();
        let thread = thread::Builder::new().name("usage".into()).spawn(move || {
            while stopped.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
                sample(false);
            }
            sample(true);
        });
        Ok(Self { stop, thread: Some(thread.context("cannot start the usage thread")?) })
    }
}

impl Drop for Poller {
    fn drop(&mut self) {
        let _ = self.stop.send(());
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
