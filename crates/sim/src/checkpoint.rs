//! Checkpointing: a process is locked, its memory moves to the host, and later it moves back.
//!
//! The state is the machine's, because both simulated libraries have to wait on it.

use crate::accounting::Set;
use crate::fault::scramble;
use crate::sync::{Futex, Word};
use crate::{Machine, PROCESS_SLOTS, clock};
use std::time::Duration;

/// How often a lock looks whether the process's work has finished.
const DRAIN_POLL: Duration = Duration::from_micros(250);
const BLOCKED_SLEEP_NS: u64 = 1_000_000_000;

/// Numbered as `CUprocessState`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ProcessState {
    #[default]
    Running,
    Locked,
    Checkpointed,
    Failed,
}

/// One process's use of the checkpoint API.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CheckpointRecord {
    /// It changes when a call ends. A dead process keeps its last one.
    pub state: ProcessState,
    /// Those that succeeded, and the time that they took in all.
    pub checkpoints: u64,
    pub checkpoint_ns: u64,
    pub restores: u64,
    pub restore_ns: u64,
    /// Those that left the process unusable. An injected fault doesn't.
    pub failed_checkpoints: u64,
    pub failed_restores: u64,
    /// Calls that found the process locked, counted as they begin to wait.
    pub blocked_cuda_calls: u64,
    pub blocked_nvml_calls: u64,
    /// What its checkpoint takes of the host's memory now.
    pub host_bytes: u64,
}

/// Why a step failed, numbered as `CUresult`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    OutOfMemory = 2,
    OperatingSystem = 304,
    IllegalState = 401,
    NotReady = 600,
    NotSupported = 801,
}

#[repr(C)]
struct Stored {
    /// Of the process that has asked for a lock.
    identity: Word,
    state: Word,
    checkpoints: Word,
    checkpoint_ns: Word,
    restores: Word,
    restore_ns: Word,
    failed_checkpoints: Word,
    failed_restores: Word,
    blocked_cuda_calls: Word,
    blocked_nvml_calls: Word,
    host_bytes: Word,
}

impl Stored {
    fn state(&self) -> ProcessState {
        match self.state.get() {
            0 => ProcessState::Running,
            1 => ProcessState::Locked,
            2 => ProcessState::Checkpointed,
            _ => ProcessState::Failed,
        }
    }

    fn set_state(&self, state: ProcessState) {
        self.state.set(state as u64);
    }
}

#[repr(C)]
pub(crate) struct Checkpoints {
    /// The slots whose calls block: from the start of a lock until it times out or is undone.
    blocking: Set<{ PROCESS_SLOTS / 64 }>,
    unblocked: Futex,
    processes: [Stored; PROCESS_SLOTS],
}

impl Checkpoints {
    pub fn join(&self, slot: usize) {
        let it = &self.processes[slot];
        let totals = [&it.checkpoints, &it.checkpoint_ns, &it.restores, &it.restore_ns];
        let failures = [&it.state, &it.failed_checkpoints, &it.failed_restores];
        let blocked = [&it.blocked_cuda_calls, &it.blocked_nvml_calls];
        totals.into_iter().chain(failures).chain(blocked).for_each(|word| word.set(0));
    }

    /// Returns whether the process held any of the host's memory.
    pub fn leave(&self, slot: usize) -> bool {
        let held_bytes = self.processes[slot].host_bytes.get();
        self.processes[slot].host_bytes.set(0);
        self.blocking.put(slot, false);
        held_bytes > 0
    }

    pub fn host_bytes(&self) -> u64 {
        self.blocking.iter().map(|slot| self.processes[slot].host_bytes.get()).sum()
    }

    pub fn record(&self, slot: usize) -> CheckpointRecord {
        let it = &self.processes[slot];
        CheckpointRecord {
            state: it.state(),
            checkpoints: it.checkpoints.get(),
            checkpoint_ns: it.checkpoint_ns.get(),
            restores: it.restores.get(),
            restore_ns: it.restore_ns.get(),
            failed_checkpoints: it.failed_checkpoints.get(),
            failed_restores: it.failed_restores.get(),
            blocked_cuda_calls: it.blocked_cuda_calls.get(),
            blocked_nvml_calls: it.blocked_nvml_calls.get(),
            host_bytes: it.host_bytes.get(),
        }
    }
}

/// The steps of one living process. It must take one at a time.
pub struct Checkpointer<'a> {
    pub(crate) machine: &'a Machine,
    pub(crate) slot: usize,
}

impl Checkpointer<'_> {
    fn all(&self) -> &Checkpoints {
        &self.machine.shared().checkpoints
    }

    fn own(&self) -> &Stored {
        &self.all().processes[self.slot]
    }

    pub fn state(&self) -> ProcessState {
        self.own().state()
    }

    fn require(&self, state: ProcessState) -> Result<(), Failure> {
        if self.state() == state { Ok(()) } else { Err(Failure::IllegalState) }
    }

    /// Blocks new calls, and waits until `calls_have_returned` and the work has finished.
    pub fn lock(
        &self,
        timeout_ns: Option<u64>,
        calls_have_returned: impl Fn() -> bool,
    ) -> Result<(), Failure> {
        self.require(ProcessState::Running)?;
        let started_ns = clock::now_ns();
        self.own().identity.set(identity());
        self.machine.frozen(|| self.all().blocking.put(self.slot, true));
        while !calls_have_returned() || self.has_work() {
            if timeout_ns.is_some_and(|timeout_ns| clock::now_ns() - started_ns >= timeout_ns) {
                self.unblock();
                return Err(Failure::NotReady);
            }
            std::thread::sleep(DRAIN_POLL);
        }
        self.own().set_state(ProcessState::Locked);
        Ok(())
    }

    fn has_work(&self) -> bool {
        let (_guard, engine) = (self.machine.lock(), &self.machine.shared().engine);
        self.machine.patrol(self.slot);
        (0..engine.active_count()).any(|nth| engine.active_process(nth) == Some(self.slot))
    }

    pub fn unlock(&self) -> Result<(), Failure> {
        self.require(ProcessState::Locked)?;
        self.unblock();
        Ok(())
    }

    fn unblock(&self) {
        self.machine.frozen(|| {
            self.own().set_state(ProcessState::Running);
            self.all().blocking.put(self.slot, false);
        });
        self.all().unblocked.wake_all();
    }

    /// The host loses the memory at the start, and the cards get it at the end.
    pub fn checkpoint(&self) -> Result<(), Failure> {
        self.require(ProcessState::Locked)?;
        let (started_ns, spec) = (clock::now_ns(), self.machine.spec());
        let accounting = &self.machine.shared().accounting;
        let guard = self.machine.lock();
        let bytes = accounting.processes[self.slot].private_bytes();
        self.machine.sweep_among(self.all().blocking.iter().filter(|&slot| slot != self.slot));
        if bytes > self.machine.available_host_bytes() {
            self.own().failed_checkpoints.add(1);
            drop(guard);
            run_out_of_memory();
        }
        self.own().host_bytes.set(bytes);
        self.machine.publish_host_memory().ok();
        drop(guard);

        let timing = &spec.timing;
        let copy_ns = copy_ns(bytes, timing.checkpoint_bytes_per_second);
        sleep_until(started_ns + timing.checkpoint_ns + copy_ns);
        let _guard = self.machine.lock();
        accounting.save(self.slot);
        self.own().checkpoints.add(1);
        self.own().checkpoint_ns.add(clock::now_ns() - started_ns);
        self.own().set_state(ProcessState::Checkpointed);
        Ok(())
    }

    /// A checkpoint of memory that the driver can't save. With no `failure`, it never returns.
    pub fn fail_checkpoint(&self, failure: Option<Failure>) -> Result<(), Failure> {
        self.require(ProcessState::Locked)?;
        let guard = self.machine.lock();
        self.own().failed_checkpoints.add(1);
        let Some(failure) = failure else {
            drop(guard);
            hang();
        };
        self.own().set_state(ProcessState::Failed);
        Err(failure)
    }

    /// The cards must have room at the start and at the end, and lose the memory only then.
    pub fn restore(&self) -> Result<(), Failure> {
        if self.state() == ProcessState::Failed {
            return Err(Failure::OperatingSystem);
        }
        self.require(ProcessState::Checkpointed)?;
        let (started_ns, timing) = (clock::now_ns(), &self.machine.spec().timing);
        self.machine.frozen(|| self.check_restore())?;

        let copy_ns = copy_ns(self.own().host_bytes.get(), timing.restore_bytes_per_second);
        sleep_until(started_ns + timing.restore_ns + copy_ns);
        let _guard = self.machine.lock();
        self.check_restore()?;
        self.machine.shared().accounting.restore(self.slot);
        self.own().host_bytes.set(0);
        self.machine.publish_host_memory().ok();
        self.own().restores.add(1);
        self.own().restore_ns.add(clock::now_ns() - started_ns);
        self.own().set_state(ProcessState::Locked);
        Ok(())
    }

    /// Needs the lock. A failure is for good.
    fn check_restore(&self) -> Result<(), Failure> {
        let machine = self.machine;
        let process = &machine.shared().accounting.processes[self.slot];
        let saved_bytes = |device: usize| process.accounts[device].saved_bytes();
        let devices = || process.devices().filter(|&device| saved_bytes(device) > 0);
        let is_present = |device| machine.cards().any(|card| card.device() == device);
        let has_room = |device| {
            let (total, used) = machine.total_and_used_bytes(device);
            used + saved_bytes(device) <= total
        };
        let has_room_after_sweep = |device| {
            machine.sweep(Some(self.slot));
            has_room(device)
        };
        let failure = if machine.spec().checkpoint_broken || !devices().all(is_present) {
            Failure::OperatingSystem
        } else if !devices().all(|device| has_room(device) || has_room_after_sweep(device)) {
            Failure::OutOfMemory
        } else {
            return Ok(());
        };
        self.own().failed_restores.add(1);
        self.own().set_state(ProcessState::Failed);
        Err(failure)
    }

    /// Holds up a CUDA call for as long as the process is locked.
    pub fn block_cuda_call(&self) {
        self.block(&self.own().blocked_cuda_calls);
    }

    fn block(&self, count: &Word) {
        let Checkpoints { blocking, unblocked, .. } = self.all();
        self.machine.frozen(|| count.add(blocking.has(self.slot).into()));
        loop {
            let wakeups = unblocked.wakeups();
            if !blocking.has(self.slot) {
                return;
            }
            clock::sleep_until(clock::now_ns() + BLOCKED_SLEEP_NS, unblocked, wakeups);
        }
    }
}

impl Machine {
    /// Holds up an NVML call for as long as the calling process is locked.
    pub fn block_nvml_call(&self) {
        let Checkpoints { blocking, processes, .. } = &self.shared().checkpoints;
        let own = blocking.iter().find(|&slot| processes[slot].identity.get() == identity());
        if let Some(slot) = own {
            Checkpointer { machine: self, slot }.block(&processes[slot].blocked_nvml_calls);
        }
    }
}

/// The same in both libraries of one process. The PID alone could be that of a process in another
/// namespace, so the random bytes that the kernel gives each new program are mixed in.
fn identity() -> u64 {
    // SAFETY: Linux always passes this entry, which points to 16 bytes that last.
    let [low, high] =
        unsafe { (libc::getauxval(libc::AT_RANDOM) as *const [u64; 2]).read_unaligned() };
    scramble(scramble(low) ^ high) ^ u64::from(std::process::id())
}

fn copy_ns(bytes: u64, bytes_per_second: u64) -> u64 {
    let ns = u128::from(bytes) * 1_000_000_000 / u128::from(bytes_per_second);
    ns.try_into().unwrap_or(u64::MAX / 2)
}

fn sleep_until(due_ns: u64) {
    std::thread::sleep(Duration::from_nanos(due_ns.saturating_sub(clock::now_ns())));
}

fn hang() -> ! {
    loop {
        std::thread::park();
    }
}

/// What the kernel's OOM killer does.
fn run_out_of_memory() -> ! {
    // SAFETY: both take plain numbers. The first process of a PID namespace ignores its own signal.
    unsafe {
        libc::raise(libc::SIGKILL);
        libc::_exit(128 + libc::SIGKILL)
    }
}
