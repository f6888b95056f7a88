//! Drives `tests/programs/memory_shell.c`.

use crate::{Process, Rig};
use gpufrac_sim::Spec;
use std::path::PathBuf;
use std::process::Command;

const MIB: u64 = 1 << 20;

/// A simulated machine with the shell built for it.
pub struct Lab {
    pub rig: Rig,
    pub program: PathBuf,
}

impl Default for Lab {
    fn default() -> Self {
        Self::new(&Spec::default())
    }
}

impl Lab {
    pub fn new(spec: &Spec) -> Self {
        let rig = Rig::new(spec);
        Self { program: rig.compile("memory_shell", &["-lcuda"]), rig }
    }

    pub fn with_gpus(gpus: usize) -> Self {
        Self::new(&Spec { gpus, ..Spec::default() })
    }

    pub fn spawn(&self, command: &mut Command) -> Shell<'_> {
        let process = Process::start(command);
        Shell { lab: self, pid: process.pid(), process }
    }

    /// Under the shim, and yet to make any call.
    pub fn start(&self, settings: &str) -> Shell<'_> {
        self.spawn(&mut self.rig.tenant(&self.program, settings))
    }

    /// Under the shim, with a context on GPU 0.
    #[track_caller]
    pub fn tenant(&self, settings: &str) -> Shell<'_> {
        let mut shell = self.start(settings);
        shell.open(0);
        shell
    }

    /// With no shim, and a context on GPU 0.
    pub fn bare(&self) -> Shell<'_> {
        let mut shell = self.spawn(&mut self.rig.bare(&self.program));
        shell.open(0);
        shell
    }
}

pub struct Shell<'a> {
    lab: &'a Lab,
    pub process: Process,
    pub pid: u32,
}

pub struct Piece {
    number: u64,
    /// Its address, or its handle.
    pub handle: u64,
}

pub fn numbers(line: &str) -> Vec<u64> {
    line.split(' ').map(|word| word.parse().unwrap()).collect()
}

impl Shell<'_> {
    /// The status, then the outputs.
    #[track_caller]
    pub fn ask(&mut self, command: &str) -> Vec<u64> {
        numbers(&self.process.ask(command))
    }

    #[track_caller]
    pub fn status(&mut self, command: &str) -> u64 {
        self.ask(command)[0]
    }

    /// The outputs of a command that must succeed.
    #[track_caller]
    pub fn ok(&mut self, command: &str) -> Vec<u64> {
        let answer = self.ask(command);
        assert_eq!(answer[0], 0, "{command}\n{}", self.process.stderr());
        answer[1..].to_vec()
    }

    /// The first output of a command that must succeed.
    #[track_caller]
    pub fn get(&mut self, command: &str) -> u64 {
        self.ok(command)[0]
    }

    /// Retains a device's primary context, makes it current and returns it.
    #[track_caller]
    pub fn open(&mut self, device: u32) -> u64 {
        self.ok("cuInit 0");
        let context = self.get(&format!("cuDevicePrimaryCtxRetain [0] {device}"));
        self.ok(&format!("cuCtxSetCurrent {context}"));
        context
    }

    #[track_caller]
    pub fn take(&mut self, path: &str, bytes: u64) -> Result<Piece, u64> {
        match self.ask(&format!("take {path} {bytes}"))[..] {
            [0, number, handle] => Ok(Piece { number, handle }),
            ref answer => Err(answer[0]),
        }
    }

    #[track_caller]
    pub fn hold(&mut self, path: &str, bytes: u64) -> Piece {
        match self.take(path, bytes) {
            Ok(piece) => piece,
            Err(status) => panic!("{bytes} by {path} gave {status}\n{}", self.process.stderr()),
        }
    }

    #[track_caller]
    pub fn refusal(&mut self, path: &str, bytes: u64) -> u64 {
        self.take(path, bytes).err().unwrap_or(0)
    }

    #[track_caller]
    pub fn give(&mut self, piece: &Piece) {
        self.ok(&format!("give {}", piece.number));
    }

    #[track_caller]
    pub fn free_and_total(&mut self) -> (u64, u64) {
        let answer = self.ok("cuMemGetInfo_v2 [0] [0]");
        (answer[0], answer[1])
    }

    #[track_caller]
    pub fn free(&mut self) -> u64 {
        self.free_and_total().0
    }

    /// What the program is told that its tenant uses.
    #[track_caller]
    pub fn charged(&mut self) -> u64 {
        let (free, total) = self.free_and_total();
        total - free
    }

    /// What a card has really lost to this process.
    pub fn true_use_on(&self, gpu: usize) -> u64 {
        self.lab.rig.machine.record().process(self.pid, gpu).bytes
    }

    pub fn true_use(&self) -> u64 {
        self.true_use_on(0)
    }

    /// The charge is the truth, but for the rounding of what NVML leaves out of each context.
    #[track_caller]
    pub fn assert_exact(&mut self) {
        let charged = self.charged();
        assert_close(charged, self.true_use());
    }
}

#[track_caller]
pub fn assert_close(charged: u64, true_use: u64) {
    let mib = |bytes| bytes as f64 / MIB as f64;
    assert!(
        (true_use..true_use + MIB).contains(&charged),
        "{} MiB are charged, and the card lost {} MiB",
        mib(charged),
        mib(true_use)
    );
}
