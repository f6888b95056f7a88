//! The job's whole process tree: waiting for it, and stopping it.

use crate::text::say;
use gpufrac_host::Signals;
use libc::{SIGCHLD, SIGHUP, SIGINT, SIGKILL, SIGTERM, c_int, pid_t};
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, set_child_subreaper, wait};
use serde::Serialize;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{fmt, io};

/// Ctrl-C has reached the job too, and it may be saving its work.
const INTERRUPT_TIMEOUT: Duration = Duration::from_secs(5);
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
const STOP_POLL: Duration = Duration::from_millis(50);
/// A script's helpers often take a moment longer than it does.
const QUIET_STRAGGLING: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case", tag = "by", content = "number")]
pub enum Ending {
    Exit(c_int),
    Signal(c_int),
    Duration,
    /// A signal to `advise`.
    Interrupt(c_int),
}

impl Ending {
    pub fn is_failure(self) -> bool {
        matches!(self, Self::Exit(1..) | Self::Signal(_))
    }

    pub fn status(self) -> u8 {
        let status = match self {
            Self::Exit(code) => code,
            Self::Signal(signal) | Self::Interrupt(signal) => 128 + signal,
            Self::Duration => 0,
        };
        status.try_into().unwrap_or(u8::MAX)
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exit(code) => write!(f, "exit status {code}"),
            Self::Signal(signal) => write!(f, "killed by signal {signal}"),
            Self::Duration => write!(f, "stopped by --duration"),
            Self::Interrupt(_) => write!(f, "interrupted"),
        }
    }
}

pub struct Job {
    pid: pid_t,
    signals: Signals,
    status: Option<ExitStatus>,
    /// When the command itself exited, until its stragglers have been mentioned.
    exited: Option<Instant>,
    interrupt: Option<c_int>,
    /// The command failed by itself, and left processes running.
    has_failed: bool,
}

/// Call it before any thread starts.
pub fn hold_signals() -> Signals {
    // SAFETY: it installs no handler. A caller that ignores this signal would cost us the status.
    unsafe { libc::signal(SIGCHLD, libc::SIG_DFL) };
    Signals::block(&[SIGCHLD, SIGINT, SIGTERM, SIGHUP])
}

/// Runs `work`, which may wait for long, before there is a job. A held signal ends this process.
pub fn interruptibly<T>(signals: Signals, work: impl FnOnce() -> T) -> T {
    let (working, done) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            while done.recv_timeout(STOP_POLL) == Err(RecvTimeoutError::Timeout) {
                if let Some(signal) = signals.wait(Duration::ZERO).filter(|it| *it != SIGCHLD) {
                    std::process::exit(Ending::Interrupt(signal).status().into());
                }
            }
        });
        let _working = working;
        work()
    })
}

impl Job {
    pub fn start(command: &mut Command, signals: Signals) -> io::Result<Self> {
        // Orphans become our children, so the tree has ended when we have none.
        let _ = set_child_subreaper(Some(getpid()));
        // SAFETY: the closure makes one system call.
        unsafe {
            command.pre_exec(move || {
                signals.unblock();
                Ok(())
            });
        }
        let pid = command.spawn()?.id().cast_signed();
        Ok(Self { pid, signals, status: None, exited: None, interrupt: None, has_failed: false })
    }

    /// Returns whether the job goes on, after at most `most`.
    pub fn wait(&mut self, most: Duration) -> bool {
        self.interrupt = self.signals.wait(most).filter(|signal| *signal != SIGCHLD);
        let goes_on = self.reap() && self.interrupt.is_none();
        self.has_failed |= goes_on && self.status.is_some_and(|status| !status.success());
        if goes_on && self.exited.take_if(|then| then.elapsed() > QUIET_STRAGGLING).is_some() {
            say("measuring the processes that the command left running; Ctrl-C stops them");
        }
        goes_on
    }

    /// Stops whatever is left, more firmly at each step. Another Ctrl-C skips a step.
    pub fn end(mut self) -> Ending {
        let interrupt = self.interrupt;
        let has_rest = self.reap();
        let ending = match (interrupt.filter(|_| !self.has_failed), self.status) {
            (Some(signal), _) => Ending::Interrupt(signal),
            (None, Some(status)) if !has_rest || !status.success() => {
                status.code().map_or(Ending::Signal(status.signal().unwrap_or(0)), Ending::Exit)
            }
            (None, _) => Ending::Duration,
        };
        if interrupt == Some(SIGINT) {
            self.wait_for_exit(INTERRUPT_TIMEOUT, || ());
        }
        signal_descendants(SIGTERM);
        self.wait_for_exit(STOP_TIMEOUT, || ());
        // Again and again, since they may be forking.
        self.wait_for_exit(STOP_TIMEOUT, || signal_descendants(SIGKILL));
        ending
    }

    fn wait_for_exit(&mut self, timeout: Duration, nudge: impl Fn()) {
        let since = Instant::now();
        while self.reap() && since.elapsed() < timeout {
            nudge();
            if self.signals.wait(STOP_POLL) == Some(SIGINT) {
                return;
            }
        }
    }

    /// Returns whether any process is left.
    fn reap(&mut self) -> bool {
        loop {
            match wait(WaitOptions::NOHANG) {
                Err(_) => return false,
                Ok(None) => return true,
                Ok(Some((pid, status)))
                    if pid.as_raw_pid() == self.pid && self.status.is_none() =>
                {
                    self.status = Some(ExitStatus::from_raw(status.as_raw()));
                    self.exited = Some(Instant::now());
                }
                _ => {}
            }
        }
    }
}

/// A process group would miss those that start their own, and would take the terminal from the job.
fn signal_descendants(signal: c_int) {
    let processes = procfs::process::all_processes().into_iter().flatten().flatten();
    let family = processes.filter_map(|process| Some((process.pid, process.stat().ok()?.ppid)));
    let mut others: Vec<_> = family.collect();
    let mut ancestors = vec![std::process::id().cast_signed()];
    while let Some(ancestor) = ancestors.pop() {
        for (pid, _) in others.extract_if(.., |(_, parent)| *parent == ancestor) {
            if let Some((pid, signal)) = Pid::from_raw(pid).zip(Signal::from_named_raw(signal)) {
                let _ = kill_process(pid, signal);
            }
            ancestors.push(pid);
        }
    }
}
