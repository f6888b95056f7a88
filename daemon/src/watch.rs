//! The daemon's standing watch on the table. One pass serves the monitor and the usage record.

use crate::Log;
use crate::usage::Recorder;
use anyhow::{Context, Result};
use gpufrac_host::snapshot::Monitor;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// A pass over 1,024 processes takes a few milliseconds, and the daemon has 1% of a core. A shorter
/// stay may go unrecorded.
const PERIOD: Duration = Duration::from_secs(2);

/// Watches until it is dropped. A record that can't be kept is logged, and stops nothing else.
pub struct Watch {
    stop: Sender<()>,
    thread: Option<JoinHandle<()>>,
}

struct Watcher {
    monitor: Monitor,
    recorder: Recorder,
    log: Log,
    was_failing: bool,
}

impl Watch {
    /// Makes the first pass before it returns.
    pub fn start(monitor: Monitor, recorder: Recorder, log: Log) -> Result<Self> {
        let mut watcher = Watcher { monitor, recorder, log, was_failing: false };
        let resumed = watcher.recorder.resume();
        watcher.report(resumed);
        watcher.pass();
        let (stop, stopped) = channel();
        let watch = move || {
            while stopped.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
                watcher.pass();
            }
            watcher.recorder.save_at_next_look();
            watcher.pass();
        };
        let thread = thread::Builder::new().name("watch".into()).spawn(watch);
        Ok(Self { stop, thread: Some(thread.context("cannot start the watch's thread")?) })
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let _ = self.stop.send(());
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Watcher {
    fn pass(&mut self) {
        let outcome = self.monitor.sample().and_then(|tables| self.recorder.look(&tables));
        self.report(outcome);
    }

    fn report(&mut self, outcome: Result<()>) {
        if let (Err(error), false) = (&outcome, self.was_failing) {
            (self.log)(&format!("usage is not being recorded: {error:#}"));
        }
        self.was_failing = outcome.is_err();
    }
}
