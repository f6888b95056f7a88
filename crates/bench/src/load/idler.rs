//! Processes that launch nothing, for measurements that need thousands.
//!
//! A [`Load`](super::Load) takes two threads and three descriptors of its own. These take none:
//! they share one pipe to say that they are ready, and another whose closing is their cue.

use super::device::Device;
use crate::interrupt;
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use std::fs;
use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Write};
use std::process::{Child, Command};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};
use tempfile::NamedTempFile;

const READY: &str = "idler ready";
const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Idler {
    /// Makes a context, is ready, and ends on its cue.
    HoldsAContext,
    /// Is ready, calls `cuInit` on its cue, and is ready again.
    InitialisesOnCue,
    /// The same, and makes a context too, which is when a shim joins its table.
    MakesAContextOnCue,
}

impl Idler {
    pub(super) fn run(self) -> Result<()> {
        let say_ready = || writeln!(io::stdout(), "{READY}");
        if matches!(self, Self::HoldsAContext) {
            Device::open(0)?;
        }
        say_ready()?;
        io::copy(&mut io::stdin(), &mut io::sink())?;
        match self {
            Self::HoldsAContext => return Ok(()),
            // SAFETY: it takes one integer.
            Self::InitialisesOnCue => unsafe { cuda!(cuInit(0)) },
            Self::MakesAContextOnCue => Device::open(0).map(drop),
        }?;
        say_ready()?;
        // Leaving would make way for the others.
        std::thread::sleep(TIMEOUT);
        Ok(())
    }
}

/// Running idlers. They are killed when dropped.
pub struct Idlers {
    children: Vec<Child>,
    stdin: PipeReader,
    cue: Option<PipeWriter>,
    stdout: PipeWriter,
    stderr: NamedTempFile,
    readies: Receiver<()>,
    awaited: usize,
}

impl Idlers {
    pub fn new() -> Result<Self> {
        let ((stdin, cue), (said, stdout)) = (io::pipe()?, io::pipe()?);
        let (sender, readies) = channel();
        let lines = BufReader::new(said).lines().map_while(Result::ok);
        let mut lines = lines.filter(|line| line == READY);
        std::thread::spawn(move || lines.try_for_each(|_| sender.send(())));
        let stderr = NamedTempFile::with_prefix("gpufrac-load-")?;
        Ok(Self { children: vec![], stdin, cue: Some(cue), stdout, stderr, readies, awaited: 0 })
    }

    /// Starts one without waiting for it. `command` is as for [`super::Load::spawn`].
    pub fn spawn(&mut self, command: &mut Command, idler: Idler) -> Result<()> {
        command.arg("load").arg(serde_json::to_string(&idler)?).stdin(self.stdin.try_clone()?);
        command.stdout(self.stdout.try_clone()?).stderr(self.stderr.as_file().try_clone()?);
        let number = self.children.len() + 1;
        let spawned = command.spawn().with_context(|| format!("can't start process {number}"));
        self.children.push(spawned?);
        self.awaited += 1;
        Ok(())
    }

    pub fn cue(&mut self) {
        (self.cue, self.awaited) = (None, self.children.len());
    }

    pub fn wait_until_ready(&mut self) -> Result<()> {
        let first_awaited = self.children.len() - self.awaited;
        let mut heard_at = Instant::now();
        while self.awaited > 0 {
            interrupt::check()?;
            if self.readies.recv_timeout(Duration::from_millis(200)).is_ok() {
                (self.awaited, heard_at) = (self.awaited - 1, Instant::now());
                continue;
            }
            for child in &mut self.children[first_awaited..] {
                if let Some(status) = child.try_wait()?.filter(|status| !status.success()) {
                    let said = fs::read_to_string(self.stderr.path())?;
                    bail!("a load ended ({status}): {}", said.lines().last().unwrap_or_default());
                }
            }
            ensure!(heard_at.elapsed() < TIMEOUT, "a load was silent for {TIMEOUT:?}");
        }
        Ok(())
    }

    pub fn last_pid(&self) -> Option<u32> {
        self.children.last().map(Child::id)
    }
}

impl Drop for Idlers {
    fn drop(&mut self) {
        // All at once, or the survivors would work through each death in turn.
        self.children.iter_mut().for_each(|child| drop(child.kill()));
        self.children.iter_mut().for_each(|child| drop(child.wait()));
    }
}
