//! Which processes exist, and how much of each card they hold.

use crate::sync::Word;
use crate::{DEVICES, MAX_PROCESSES, PROCESS_SLOTS};

const EXPORTS: usize = 8192;

/// What one process holds on one GPU.
#[repr(C)]
pub struct Account {
    /// Bytes that go when the process does.
    private_bytes: Word,
    /// Bytes that stay for as long as anybody holds them.
    pub exported_bytes: Word,
    /// The part of the private bytes that NVML's per-process figure leaves out.
    unlisted_bytes: Word,
    pub peak_bytes: Word,
    pub contexts: Word,
}

impl Account {
    pub fn bytes(&self) -> u64 {
        self.private_bytes.get() + self.exported_bytes.get()
    }

    pub fn listed_bytes(&self) -> u64 {
        self.bytes().saturating_sub(self.unlisted_bytes.get())
    }

    pub fn holds_any(&self) -> bool {
        self.contexts.get() > 0 || self.bytes() > 0
    }

    fn empty(&self) {
        [&self.private_bytes, &self.exported_bytes, &self.unlisted_bytes, &self.contexts]
            .iter()
            .for_each(|word| word.set(0));
    }
}

#[repr(C)]
pub struct Process {
    pub pid: Word,
    /// Counts from 1 in the order of joining.
    pub serial: Word,
    pub misuses: Word,
    pub accounts: [Account; DEVICES],
}

/// Physical memory with a shareable handle, which can outlive the process that made it.
#[repr(C)]
pub struct Export {
    /// Zero while the entry is free.
    pub bytes: Word,
    /// Absent for host memory.
    pub gpu: Word,
    /// Names the file that holds its contents.
    pub contents_id: Word,
    process: Word,
    process_serial: Word,
}

#[repr(C)]
pub struct Books {
    joins: Word,
    /// The slot after the one last given out. Going round keeps old records longest.
    next_slot: Word,
    export_count: Word,
    used_bytes: [Word; DEVICES],
    alive: [Word; PROCESS_SLOTS],
    pub processes: [Process; PROCESS_SLOTS],
    pub exports: [Export; EXPORTS],
}

impl Books {
    /// Every slot that has been given out.
    pub fn slots(&self) -> std::ops::Range<usize> {
        0..self.joins.index().min(PROCESS_SLOTS)
    }

    pub fn is_alive(&self, slot: usize) -> bool {
        self.alive[slot].get() != 0
    }

    pub fn living(&self) -> impl Iterator<Item = usize> {
        self.slots().filter(|&slot| self.is_alive(slot))
    }

    pub fn used_bytes(&self, gpu: usize) -> u64 {
        self.used_bytes[gpu].get()
    }

    pub fn free_slot(&self) -> Option<usize> {
        let from = self.next_slot.index();
        let mut slots = (from..from + PROCESS_SLOTS).map(|slot| slot % PROCESS_SLOTS);
        slots.find(|&slot| !self.is_alive(slot)).filter(|_| self.living().count() < MAX_PROCESSES)
    }

    pub fn join(&self, slot: usize, pid: u32) {
        let process = &self.processes[slot];
        self.joins.add(1);
        self.next_slot.set_index(slot + 1);
        process.pid.set(pid.into());
        process.serial.set(self.joins.get());
        process.misuses.set(0);
        process.accounts.iter().for_each(|account| account.peak_bytes.set(0));
        self.alive[slot].set(1);
    }

    pub fn leave(&self, slot: usize) {
        for (account, used_bytes) in self.processes[slot].accounts.iter().zip(&self.used_bytes) {
            used_bytes.sub(account.private_bytes.get());
            account.empty();
        }
        self.alive[slot].set(0);
    }

    pub fn take(&self, slot: usize, gpu: usize, bytes: u64, listed: bool) {
        let account = &self.processes[slot].accounts[gpu];
        self.used_bytes[gpu].add(bytes);
        account.private_bytes.add(bytes);
        account.unlisted_bytes.add(if listed { 0 } else { bytes });
        account.peak_bytes.set(account.peak_bytes.get().max(account.bytes()));
    }

    pub fn give_back(&self, slot: usize, gpu: usize, bytes: u64, listed: bool) {
        let account = &self.processes[slot].accounts[gpu];
        account.unlisted_bytes.sub(if listed { 0 } else { bytes });
        account.private_bytes.sub(bytes);
        self.used_bytes[gpu].sub(bytes);
    }

    pub fn live_exports(&self) -> impl Iterator<Item = usize> {
        (0..self.export_count.index()).filter(|&id| self.exports[id].bytes.get() > 0)
    }

    pub fn free_export(&self) -> Option<usize> {
        self.exports.iter().position(|export| export.bytes.get() == 0)
    }

    /// Turns bytes that a process has already taken into an export.
    pub fn export(&self, id: usize, slot: usize, gpu: Option<usize>, bytes: u64, contents_id: u64) {
        let (export, process) = (&self.exports[id], &self.processes[slot]);
        self.export_count.set_index(self.export_count.index().max(id + 1));
        export.gpu.set_link(gpu);
        export.contents_id.set(contents_id);
        export.process.set_index(slot);
        export.process_serial.set(process.serial.get());
        export.bytes.set(bytes);
        if let Some(gpu) = gpu {
            process.accounts[gpu].private_bytes.sub(bytes);
            process.accounts[gpu].exported_bytes.add(bytes);
        }
    }

    pub fn drop_export(&self, id: usize) {
        let export = &self.exports[id];
        let (bytes, owner) = (export.bytes.get(), &self.processes[export.process.index()]);
        export.bytes.set(0);
        if let Some(gpu) = export.gpu.link() {
            self.used_bytes[gpu].sub(bytes);
            if owner.serial.get() == export.process_serial.get() {
                owner.accounts[gpu].exported_bytes.sub(bytes);
            }
        }
    }

    /// Adds up each card's total again, after a process died while changing it.
    pub fn rebuild(&self) {
        for (gpu, used_bytes) in self.used_bytes.iter().enumerate() {
            let private =
                self.living().map(|slot| &self.processes[slot].accounts[gpu].private_bytes);
            let exports = self.live_exports().map(|id| &self.exports[id]);
            let exported = exports.filter(|export| export.gpu.link() == Some(gpu));
            used_bytes
                .set(private.chain(exported.map(|export| &export.bytes)).map(Word::get).sum());
        }
    }
}
