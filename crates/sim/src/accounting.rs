//! Which processes exist, and how much of each card they hold.
//!
//! There is an account for every process on every device, and even reading one takes a page of the
//! sparse file. So the accounts in use are listed both ways, and no other is touched.

use crate::sync::Word;
use crate::{DEVICES, PROCESS_SLOTS, Spec};

const EXPORTS: usize = 8192;

/// A set of numbers below `64 * WORDS`.
#[repr(C)]
pub struct Set<const WORDS: usize>([Word; WORDS]);

impl<const WORDS: usize> Set<WORDS> {
    pub fn has(&self, number: usize) -> bool {
        self.0[number / 64].get() >> (number % 64) & 1 == 1
    }

    pub fn put(&self, number: usize, is_member: bool) {
        let (word, bit) = (&self.0[number / 64], 1 << (number % 64));
        word.set(if is_member { word.get() | bit } else { word.get() & !bit });
    }

    pub fn iter(&self) -> impl Iterator<Item = usize> {
        self.0.iter().enumerate().flat_map(|(nth, word)| {
            let without_lowest = |bits: &u64| Some(bits & (bits - 1)).filter(|rest| *rest != 0);
            std::iter::successors(Some(word.get()).filter(|bits| *bits != 0), without_lowest)
                .map(move |bits| 64 * nth + bits.trailing_zeros() as usize)
        })
    }
}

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
    /// What a checkpoint has moved to the host, in the order of `live`.
    saved: [Word; 3],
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

    /// What a restore needs of the card.
    pub fn saved_bytes(&self) -> u64 {
        self.saved[0].get()
    }

    fn live(&self) -> [&Word; 3] {
        [&self.private_bytes, &self.unlisted_bytes, &self.contexts]
    }

    fn empty(&self) {
        self.exported_bytes.set(0);
        self.live().into_iter().chain(&self.saved).for_each(|word| word.set(0));
    }
}

#[repr(C)]
pub struct Process {
    pub pid: Word,
    /// Counts from 1 in the order of joining.
    pub serial: Word,
    pub misuses: Word,
    /// Those that it has used.
    devices: Set<{ DEVICES.div_ceil(64) }>,
    pub accounts: [Account; DEVICES],
}

impl Process {
    pub fn has_used(&self, device: usize) -> bool {
        self.devices.has(device)
    }

    pub fn devices(&self) -> impl Iterator<Item = usize> {
        self.devices.iter()
    }

    pub fn private_bytes(&self) -> u64 {
        self.devices().map(|device| self.accounts[device].private_bytes.get()).sum()
    }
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
pub struct Accounting {
    joins: Word,
    /// The slot after the one last given out. Going round keeps old records longest.
    next_slot: Word,
    slot_count: Word,
    export_count: Word,
    used_bytes: [Word; DEVICES],
    alive: [Word; PROCESS_SLOTS],
    /// For each device, the slots that have used it.
    users: [Set<{ PROCESS_SLOTS / 64 }>; DEVICES],
    pub processes: [Process; PROCESS_SLOTS],
    pub exports: [Export; EXPORTS],
}

impl Accounting {
    /// Every slot that has been given out.
    pub fn slots(&self) -> std::ops::Range<usize> {
        0..self.slot_count.index()
    }

    pub fn is_alive(&self, slot: usize) -> bool {
        self.alive[slot].get() != 0
    }

    pub fn living(&self) -> impl Iterator<Item = usize> {
        self.slots().filter(|&slot| self.is_alive(slot))
    }

    /// The living that have used `device`.
    pub fn living_on(&self, device: usize) -> impl Iterator<Item = usize> {
        self.users[device].iter().filter(|&slot| self.is_alive(slot))
    }

    /// An account that is about to be used.
    pub fn open_account(&self, slot: usize, device: usize) -> &Account {
        self.processes[slot].devices.put(device, true);
        self.users[device].put(slot, true);
        &self.processes[slot].accounts[device]
    }

    pub fn used_bytes(&self, gpu: usize) -> u64 {
        self.used_bytes[gpu].get()
    }

    pub fn free_slot(&self, spec: &Spec) -> Option<usize> {
        let (from, count) = (self.next_slot.index(), spec.process_slots());
        let mut slots = (from..from + count).map(|slot| slot % count);
        let has_room = self.living().count() < spec.most_processes();
        slots.find(|&slot| !self.is_alive(slot)).filter(|_| has_room)
    }

    pub fn join(&self, slot: usize, pid: u32) {
        let process = &self.processes[slot];
        self.joins.add(1);
        self.next_slot.set_index(slot + 1);
        self.slot_count.set_index(self.slot_count.index().max(slot + 1));
        process.pid.set(pid.into());
        process.serial.set(self.joins.get());
        process.misuses.set(0);
        for device in process.devices() {
            process.accounts[device].peak_bytes.set(0);
            self.users[device].put(slot, false);
            process.devices.put(device, false);
        }
        self.alive[slot].set(1);
    }

    pub fn leave(&self, slot: usize) {
        for device in self.processes[slot].devices() {
            let account = &self.processes[slot].accounts[device];
            self.used_bytes[device].sub(account.private_bytes.get());
            account.empty();
        }
        self.alive[slot].set(0);
    }

    pub fn take(&self, slot: usize, gpu: usize, bytes: u64, listed: bool) {
        let account = self.open_account(slot, gpu);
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

    /// Gives the cards all that a process holds, and remembers it.
    pub fn save(&self, slot: usize) {
        for device in self.processes[slot].devices() {
            let account = &self.processes[slot].accounts[device];
            self.used_bytes[device].sub(account.private_bytes.get());
            for (live, saved) in account.live().into_iter().zip(&account.saved) {
                saved.set(live.get());
                live.set(0);
            }
        }
    }

    pub fn restore(&self, slot: usize) {
        for device in self.processes[slot].devices() {
            let account = &self.processes[slot].accounts[device];
            self.used_bytes[device].add(account.saved_bytes());
            for (live, saved) in account.live().into_iter().zip(&account.saved) {
                live.set(saved.get());
                saved.set(0);
            }
        }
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
        self.used_bytes.iter().for_each(|used_bytes| used_bytes.set(0));
        for process in self.living().map(|slot| &self.processes[slot]) {
            for device in process.devices() {
                self.used_bytes[device].add(process.accounts[device].private_bytes.get());
            }
        }
        for export in self.live_exports().map(|id| &self.exports[id]) {
            if let Some(gpu) = export.gpu.link() {
                self.used_bytes[gpu].add(export.bytes.get());
            }
        }
    }
}
