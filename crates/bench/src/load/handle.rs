//! Drives a load from another process.

use super::Shape;
use super::protocol::{Filled, FinishedPass, Memory, Probe, Progress, Ready, Request};
use anyhow::{Context, Result, anyhow, bail};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::Duration;
use tempfile::NamedTempFile;

/// Dozens of real contexts, created at once, take seconds each.
const START_TIMEOUT: Duration = Duration::from_secs(60);
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);

pub struct KillOnDrop(pub Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// A running `gpufrac load`. It is killed when dropped.
pub struct Load {
    child: KillOnDrop,
    replies: Receiver<String>,
    stderr: NamedTempFile,
    ready: Option<Ready>,
}

impl Load {
    /// Starts a load, paused, without waiting for it: several can set up at once.
    ///
    /// `command` is the `gpufrac` binary, or a wrapper whose last argument it is, with the
    /// environment that the load is to have.
    pub fn spawn(command: &mut Command, shape: &Shape) -> Result<Self> {
        Self::start(command, shape)
    }

    /// The same for anything that `gpufrac load` takes, such as a replay.
    pub(crate) fn start(command: &mut Command, what: &impl Serialize) -> Result<Self> {
        let stderr = NamedTempFile::with_prefix("gpufrac-load-")?;
        command.arg("load").arg(serde_json::to_string(what)?);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(stderr.reopen()?);
        let spawned = command.spawn();
        let mut child =
            spawned.with_context(|| format!("can't run {}", command.get_program().display()))?;
        let stdout = BufReader::new(child.stdout.take().expect("it is piped"));
        let (sender, replies) = channel();
        // Some preloads print on stdout.
        let lines = stdout.lines().map_while(Result::ok);
        let mut lines = lines.filter(|line| line.starts_with("{\""));
        std::thread::spawn(move || lines.try_for_each(|line| sender.send(line)));
        Ok(Self { child: KillOnDrop(child), replies, stderr, ready: None })
    }

    /// Waits until it has its context. Every request does this first.
    pub fn ready(&mut self) -> Result<&Ready> {
        let ready = self.ready.take().map_or_else(|| self.receive(START_TIMEOUT), Ok)?;
        Ok(self.ready.insert(ready))
    }

    pub fn pid(&self) -> u32 {
        self.child.0.id()
    }

    /// Starts or resumes launching.
    pub fn go(&mut self) -> Result<()> {
        self.ask(Request::Go)
    }

    /// Launching stops after the current step. What is queued still runs.
    pub fn pause(&mut self) -> Result<()> {
        self.ask(Request::Pause)
    }

    pub fn progress(&mut self) -> Result<Progress> {
        self.ask(Request::Progress)
    }

    /// How long each step took since the last call, for a shape that waits for each.
    pub fn take_latencies_ns(&mut self) -> Result<Vec<u64>> {
        self.ask(Request::Latencies)
    }

    /// The passes of a replay that the GPU has finished since the last call. Short ones are skipped.
    pub(crate) fn take_passes(&mut self) -> Result<Vec<FinishedPass>> {
        self.ask(Request::Passes)
    }

    pub fn memory(&mut self) -> Result<Memory> {
        self.ask(Request::Memory)
    }

    /// Allocates until it is refused or has made `max_blocks` more, while any kernels carry on.
    pub fn fill(&mut self, block_bytes: usize, max_blocks: usize) -> Result<Filled> {
        self.ask(Request::Fill { block_bytes, max_blocks })
    }

    /// Frees what filling took.
    pub fn free(&mut self) -> Result<()> {
        self.ask(Request::Free)
    }

    /// Writes known bytes to the start of each block that filling took.
    pub fn write_pattern(&mut self) -> Result<()> {
        self.ask(Request::WritePattern)
    }

    /// Reads them back.
    pub fn has_pattern(&mut self) -> Result<bool> {
        self.ask(Request::CheckPattern)
    }

    /// Lets it exit by itself, and kills it only if it doesn't.
    pub fn finish(mut self) {
        drop(self.child.0.stdin.take());
        _ = self.replies.recv_timeout(REPLY_TIMEOUT);
    }

    pub fn probe(&mut self, probe: Probe) -> Result<f64> {
        self.ask(Request::Probe(probe))
    }

    /// All that it, and anything preloaded into it, has written to stderr.
    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.stderr.path()).unwrap_or_default()).into()
    }

    /// Sends `SIGSTOP` and waits for it to take effect. It answers nothing until [`Self::resume`].
    pub fn stop(&mut self) -> io::Result<()> {
        self.signal(Signal::STOP)?;
        // With NOWAIT the child is left for `Child`.
        let states = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        Ok(waitid(WaitId::Pid(Pid::from_child(&self.child.0)), states).map(drop)?)
    }

    /// Undoes [`Self::stop`].
    pub fn resume(&mut self) -> io::Result<()> {
        self.signal(Signal::CONT)
    }

    /// Sends `SIGKILL` and returns at once.
    pub fn kill(&mut self) -> io::Result<()> {
        self.child.0.kill()
    }

    fn signal(&mut self, signal: Signal) -> io::Result<()> {
        if let Some(status) = self.child.0.try_wait()? {
            return Err(io::Error::other(format!("the load has ended ({status})")));
        }
        // The child is not reaped, so the PID is still its own.
        Ok(kill_process(Pid::from_child(&self.child.0), signal)?)
    }

    fn ask<T: DeserializeOwned>(&mut self, request: Request) -> Result<T> {
        self.ready()?;
        let line = serde_json::to_string(&request)? + "\n";
        // If the load has gone, `receive` says why.
        self.child.0.stdin.as_ref().expect("it is piped").write_all(line.as_bytes()).ok();
        self.receive(REPLY_TIMEOUT)
    }

    fn receive<T: DeserializeOwned>(&mut self, timeout: Duration) -> Result<T> {
        let failure = match self.replies.recv_timeout(timeout) {
            Ok(line) => {
                let reply: Result<T, String> = serde_json::from_str(&line)?;
                return reply.map_err(|why| anyhow!(why));
            }
            Err(failure) => failure,
        };
        // A late reply would be taken for the next request's.
        self.child.0.kill()?;
        let (stdin, status) = (self.child.0.stdin.take(), self.child.0.wait()?);
        self.child.0.stdin = stdin;
        let stderr = self.stderr();
        let last_words = stderr.lines().last().unwrap_or("nothing on stderr");
        match failure {
            RecvTimeoutError::Timeout => bail!("a load was silent for {timeout:?}: {last_words}"),
            RecvTimeoutError::Disconnected => bail!("a load ended ({status}): {last_words}"),
        }
    }
}
