//! One running `chaos/worker.c`, watched for crashes and hangs.

use crate::tenant::Role;
use gpufrac_tests::Process;
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::time::{Duration, Instant};
use tempfile::NamedTempFile;

/// A step takes a fraction of a second, so this long without one is a hang.
const STEP_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    Roam,
    CloseDescriptors,
    Exit,
    Saturate,
    Fill,
}

/// What the program shares with us, word by word.
#[derive(Clone, Copy)]
pub enum Word {
    Order,
    Obeyed,
    Steps,
    Allocations,
    Refusals,
    Captures,
    Forks,
    TriedBytes,
    FinishedBytes,
}

const BOARD_BYTES: u64 = 8 * (Word::FinishedBytes as u64 + 1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Running,
    Stopped { until: Instant },
    Exiting,
    Killed,
}

pub struct Worker {
    pub process: Process,
    pub state: State,
    /// Each line that it prints must hold one of these.
    pub may_say: Vec<&'static str>,
    /// An unmanaged process may have spoilt its restore, after which its calls must fail.
    may_be_lost: bool,
    board: NamedTempFile,
    steps: u64,
    stepped_at: Instant,
}

impl Worker {
    pub fn start(command: &mut Command, role: &Role, seed: u32, order: Order) -> Self {
        let board = NamedTempFile::new().unwrap();
        board.as_file().set_len(BOARD_BYTES).unwrap();
        board.as_file().write_all_at(&(order as u64).to_ne_bytes(), 0).unwrap();
        let numbers = [seed, role.model_mib, role.max_rest_ms].map(|it| it.to_string());
        let process = Process::start(command.arg(board.path()).args(numbers));
        Self {
            process,
            state: State::Running,
            may_say: [&[" was refused "], role.may_say].concat(),
            may_be_lost: false,
            board,
            steps: 0,
            stepped_at: Instant::now(),
        }
    }

    pub fn read(&self, word: Word) -> u64 {
        let mut bytes = [0; 8];
        self.board.as_file().read_exact_at(&mut bytes, 8 * word as u64).unwrap();
        u64::from_ne_bytes(bytes)
    }

    pub fn order(&mut self, order: Order) {
        let bytes = (order as u64).to_ne_bytes();
        self.board.as_file().write_all_at(&bytes, 8 * Word::Order as u64).unwrap();
        if order == Order::Exit {
            self.state = State::Exiting;
        }
    }

    pub fn has_obeyed(&self, order: Order) -> bool {
        self.read(Word::Obeyed) == order as u64
    }

    pub fn kill(&mut self) {
        self.process.signal(libc::SIGKILL);
        self.state = State::Killed;
    }

    pub fn endanger(&mut self) {
        self.may_be_lost = true;
        self.may_say.push("has lost its memory");
    }

    pub fn resume(&mut self) {
        if matches!(self.state, State::Stopped { .. }) {
            self.process.signal(libc::SIGCONT);
            (self.state, self.stepped_at) = (State::Running, Instant::now());
        }
    }

    /// The kernel takes a process apart in no particular order, so its place in the table can go
    /// before its memory does.
    pub fn is_ending(&self) -> bool {
        self.state == State::Killed || self.has_obeyed(Order::Exit)
    }

    /// How long it has gone without a step while free to run. `None` once it has ended as told.
    pub fn watch(&mut self) -> Option<Duration> {
        let pid = self.process.pid();
        if let Some(ending) = self.process.ending() {
            let said = self.process.stderr();
            let is_as_told = match self.state {
                State::Killed => ending.signal() == Some(libc::SIGKILL),
                state => state == State::Exiting && ending.success(),
            };
            if self.may_be_lost && !is_as_told {
                let was_told = said.contains("has lost its memory") && said.contains(" gave 46, ");
                assert!(was_told && ending.code() == Some(1), "{pid} ended with {ending}: {said}");
                return None;
            }
            assert!(is_as_told, "process {pid} crashed with {ending}: {said}");
            let is_quiet = said.lines().all(|line| self.may_say.iter().any(|it| line.contains(it)));
            assert!(is_quiet, "process {pid} said: {said}");
            return None;
        }
        let (now, steps) = (Instant::now(), self.read(Word::Steps));
        match self.state {
            State::Stopped { until } if now >= until => self.resume(),
            State::Stopped { .. } => self.stepped_at = now,
            _ if steps != self.steps => (self.steps, self.stepped_at) = (steps, now),
            _ => {}
        }
        let stall = now.saturating_duration_since(self.stepped_at);
        assert!(stall < STEP_TIMEOUT, "process {pid} hung: {}", self.process.stderr());
        Some(stall)
    }
}
