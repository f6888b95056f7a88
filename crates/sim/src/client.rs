//! One process's use of the machine: what the kernel driver is to a real `libcuda`.

pub use crate::checkpoint::{Checkpointer, Failure};
pub use crate::engine::{Command, CopyEngine, Fence};
pub use crate::liveness::Hold;

use crate::accounting::Accounting;
use crate::engine::Engine;
use crate::sync::{Guard, index};
use crate::{Machine, Timing, clock, liveness};
use std::fs::File;
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// Sleepers look up this often, to notice a neighbour that has died or a kernel that has faulted.
const MAX_SLEEP_NS: u64 = 20_000_000;
/// A full queue has well over this much work, so its caller can refill it in bursts.
const REFILL_NS: u64 = 250_000;

pub struct Client {
    machine: Arc<Machine>,
    slot: usize,
    names: AtomicU64,
    _alive: Hold,
}

/// Memory that another process, or this one, has exported.
pub struct Import {
    pub id: usize,
    /// Absent for host memory.
    pub gpu: Option<usize>,
    pub bytes: u64,
    pub contents_id: u64,
    pub hold: Hold,
}

impl Client {
    pub fn join(machine: Arc<Machine>) -> io::Result<Self> {
        let shared = machine.shared();
        let guard = machine.lock();
        let slot = shared.accounting.free_slot(machine.spec()).or_else(|| {
            machine.sweep(None);
            shared.accounting.free_slot(machine.spec())
        });
        let most = machine.spec().most_processes();
        let full = || io::Error::other(format!("the machine holds {most} processes at most"));
        let slot = slot.ok_or_else(full)?;
        let file = machine.open_alive(slot)?;
        liveness::lock(&file, slot)?;
        let meters = &shared.engine.meters[slot];
        shared.accounting.processes[slot].devices().for_each(|device| meters[device].clear());
        shared.checkpoints.join(slot);
        shared.accounting.join(slot, std::process::id());
        let names = AtomicU64::new(shared.accounting.processes[slot].serial.get() << 32);
        drop(guard);
        Ok(Self { machine, slot, names, _alive: Hold::new(file)? })
    }

    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    pub fn checkpointer(&self) -> Checkpointer<'_> {
        Checkpointer { machine: &self.machine, slot: self.slot }
    }

    pub fn timing(&self) -> &Timing {
        &self.machine.spec().timing
    }

    /// A number that nothing else on the machine has.
    pub fn unique_id(&self) -> u64 {
        self.names.fetch_add(1, Ordering::Relaxed)
    }

    pub fn count_misuse(&self) {
        let _guard = self.lock();
        self.accounting().processes[self.slot].misuses.add(1);
    }

    fn accounting(&self) -> &Accounting {
        &self.machine.shared().accounting
    }

    fn engine(&self) -> &Engine {
        &self.machine.shared().engine
    }

    fn lock(&self) -> Guard<'_> {
        let guard = self.machine.lock();
        self.machine.patrol(self.slot);
        guard
    }

    /// Tries again once the dead have given up what they held.
    fn or_after_sweep<T>(&self, attempt: impl Fn() -> Option<T>) -> Option<T> {
        attempt().or_else(|| {
            self.machine.sweep(Some(self.slot));
            attempt()
        })
    }
}

/// Memory.
impl Client {
    fn unswept_free_bytes(&self, gpu: usize) -> u64 {
        let (total, used) = self.machine.total_and_used_bytes(gpu);
        total.saturating_sub(used)
    }

    pub fn free_bytes(&self, gpu: usize) -> u64 {
        let _guard = self.lock();
        self.machine.sweep_memory_of(gpu, self.slot);
        self.unswept_free_bytes(gpu)
    }

    /// Takes bytes from a card if it has them. `listed` ones show in NVML's per-process figure.
    pub fn take(&self, gpu: usize, bytes: u64, listed: bool) -> bool {
        let _guard = self.lock();
        if self.accounting().processes[self.slot].accounts[gpu].exported_bytes.get() > 0 {
            // What a closed descriptor held mustn't count towards the peak.
            self.machine.sweep(Some(self.slot));
        }
        let fits = self.or_after_sweep(|| self.unswept_free_bytes(gpu).checked_sub(bytes));
        fits.inspect(|_| self.accounting().take(self.slot, gpu, bytes, listed)).is_some()
    }

    pub fn give_back(&self, gpu: usize, bytes: u64, listed: bool) {
        let _guard = self.lock();
        self.accounting().give_back(self.slot, gpu, bytes, listed);
    }

    /// Hands taken bytes over to the machine, which frees them when the last hold on them goes.
    pub fn export(&self, gpu: Option<usize>, bytes: u64, contents_id: u64) -> io::Result<Import> {
        let file = self.machine.reopen()?;
        let _guard = self.lock();
        let id = self.or_after_sweep(|| self.accounting().free_export());
        let id = id.ok_or(ErrorKind::OutOfMemory)?;
        liveness::lock(&file, id)?;
        let hold = Hold::new(file)?;
        self.accounting().export(id, self.slot, gpu, bytes, contents_id);
        Ok(Import { id, gpu, bytes, contents_id, hold })
    }

    /// An open file that holds an export, wherever it is passed. Its position names the export.
    pub fn shareable_handle(&self, id: usize) -> io::Result<File> {
        let mut file = self.machine.reopen()?;
        liveness::lock(&file, id)?;
        file.seek(SeekFrom::Start(id as u64))?;
        Ok(file)
    }

    pub fn import(&self, mut handle: &File) -> io::Result<Import> {
        let file = self.machine.reopen()?;
        let identity = |file: &File| file.metadata().map(|about| (about.dev(), about.ino()));
        let id = index(handle.stream_position()?);
        let is_ours = identity(handle)? == identity(&file)?;
        let export =
            self.accounting().exports.get(id).filter(|export| is_ours && export.bytes.get() > 0);
        let export = export.ok_or(ErrorKind::InvalidInput)?;
        liveness::lock(&file, id)?;
        let (gpu, bytes) = (export.gpu.link(), export.bytes.get());
        Ok(Import { id, gpu, bytes, contents_id: export.contents_id.get(), hold: Hold::new(file)? })
    }
}

/// Work.
impl Client {
    pub fn open_context(&self, gpu: usize) -> Option<usize> {
        let _guard = self.lock();
        let context = self.or_after_sweep(|| self.engine().open_context(self.slot, gpu))?;
        self.accounting().open_account(self.slot, gpu).contexts.add(1);
        Some(context)
    }

    /// Frees a context and its queues, and drops their work.
    pub fn close_context(&self, context: usize, gpu: usize) {
        self.machine.frozen(|| {
            self.engine().close_context(context, self.timing());
            self.accounting().processes[self.slot].accounts[gpu].contexts.sub(1);
        });
        self.machine.shared().futex.wake_all();
    }

    /// Whether a fault had been reached when the machine last advanced.
    pub fn has_faulted(&self, context: usize) -> bool {
        self.engine().has_faulted(context)
    }

    pub fn open_queue(&self, context: usize) -> Option<usize> {
        let _guard = self.lock();
        self.or_after_sweep(|| self.engine().open_queue(context))
    }

    /// Frees a queue whose commands have all finished.
    pub fn close_queue(&self, queue: usize) {
        let _guard = self.lock();
        self.engine().close_queue(queue);
    }

    /// Appends a command. If the queue is full, the error is for [`Self::wait_for_room`].
    pub fn submit(&self, queue: usize, command: Command) -> Result<Fence, Fence> {
        let guard = self.lock();
        let fence = self.engine().submit(queue, command, self.timing())?;
        drop(guard);
        if matches!(command, Command::Rendezvous { .. }) {
            self.machine.shared().futex.wake_all();
        }
        Ok(fence)
    }

    pub fn open_gate(&self, gate: Fence) {
        let guard = self.lock();
        self.engine().open_gate(gate, self.timing());
        drop(guard);
        // The gate may hide a rendezvous kernel that another process is waiting for.
        self.machine.shared().futex.wake_all();
    }

    pub fn tail(&self, queue: usize) -> Fence {
        self.engine().tail(queue)
    }

    /// Whether a fence had been reached when the machine last advanced.
    pub fn was_reached(&self, fence: Fence) -> bool {
        self.engine().is_reached(fence)
    }

    /// Whether a fence is reached now. Takes the lock only if something is due to change.
    pub fn is_reached(&self, fence: Fence) -> bool {
        if !self.was_reached(fence) && clock::now_ns() >= self.engine().next_change_ns() {
            drop(self.lock());
        }
        self.was_reached(fence)
    }

    /// When a fence was reached. Ask before its queue has taken 2048 commands after it.
    pub fn reached_at_ns(&self, fence: Fence) -> u64 {
        self.engine().reached_at_ns(fence)
    }

    /// Returns within microseconds of the fence being reached.
    pub fn wait(&self, fence: Fence) {
        let futex = &self.machine.shared().futex;
        while let Some((due_ns, now_ns, wakeups)) = self.forecast(fence) {
            if due_ns > now_ns + MAX_SLEEP_NS {
                clock::sleep_until(now_ns + MAX_SLEEP_NS * 9 / 10, futex, wakeups);
            } else {
                clock::wait_until(due_ns, futex, wakeups);
            }
        }
    }

    /// Waits for room in a full queue. Being late costs the GPU nothing, so this never spins.
    pub fn wait_for_room(&self, fence: Fence) {
        let timing = self.timing();
        let refill_ns = REFILL_NS.min(timing.kernel_overhead_ns * timing.queue_depth as u64 / 2);
        while let Some((due_ns, now_ns, wakeups)) = self.forecast(fence) {
            let wake_ns = due_ns.clamp(now_ns + refill_ns, now_ns + MAX_SLEEP_NS);
            clock::sleep_until(wake_ns, &self.machine.shared().futex, wakeups);
        }
    }

    /// For a fence not yet reached: the earliest it can be, the time now, and the futex's count.
    fn forecast(&self, fence: Fence) -> Option<(u64, u64, u32)> {
        let engine = self.engine();
        if engine.is_reached(fence) {
            return None;
        }
        let _guard = self.lock();
        let wakeups = self.machine.shared().futex.wakeups();
        (!engine.is_reached(fence))
            .then(|| (engine.earliest_ns(fence, self.timing()), engine.now_ns(), wakeups))
    }
}
