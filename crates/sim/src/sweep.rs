//! Finding the processes that have died, and clearing away what they held.

use crate::machine::Shared;
use crate::{MAX_GPUS, MAX_PARTS, Machine, Spec, liveness};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

/// A process locks the byte at its slot's number in one of this folder's files. The kernel keeps a
/// file's locks in a list, so with a single file, testing them all would take quadratic time.
const ALIVE_DIR: &str = "alive";
const SLOTS_PER_FILE: usize = 32;
/// Testing for life takes a system call for each process, and holds up all of them. So beyond this
/// many, a query notices a death up to a period late. An allocation and the record never do.
const CROWD: usize = 100;
const CROWDED_SWEEP_NS: u64 = 500_000_000;
/// How often the owners of queued work are checked for life, and how many each time.
const PATROL_NS: u64 = 4_000_000;
const PATROL_QUEUES: usize = 4;

fn alive_path(dir: &Path, slot: usize) -> PathBuf {
    dir.join(format!("{ALIVE_DIR}/{}", slot / SLOTS_PER_FILE))
}

/// NVML's hold on a GPU is a lock on the first byte of this.
fn attached_path(dir: &Path, gpu: usize) -> PathBuf {
    dir.join(format!("{ALIVE_DIR}/nvml-{gpu}"))
}

/// Makes `dir` too, if need be.
pub(crate) fn create_lock_files(dir: &Path, spec: &Spec) -> io::Result<()> {
    fs::create_dir_all(dir.join(ALIVE_DIR))?;
    let alive = (0..spec.process_slots()).step_by(SLOTS_PER_FILE).map(|slot| alive_path(dir, slot));
    for path in alive.chain((0..spec.gpus).map(|gpu| attached_path(dir, gpu))) {
        File::options().append(true).create(true).open(path)?;
    }
    Ok(())
}

impl Machine {
    /// A new open file, for taking the lock that shows that `slot`'s process is alive.
    pub(crate) fn open_alive(&self, slot: usize) -> io::Result<File> {
        File::open(alive_path(self.dir(), slot))
    }

    /// The same for NVML's hold on `gpu`.
    pub(crate) fn open_attached(&self, gpu: usize) -> io::Result<File> {
        File::open(attached_path(self.dir(), gpu))
    }

    /// Frees what dead processes hold. Needs the lock; `caller` is known to be alive.
    pub(crate) fn sweep(&self, caller: Option<usize>) {
        self.sweep_among(self.shared().accounting.living().filter(|&slot| Some(slot) != caller));
    }

    /// The same before a query, for the processes that hold something on these devices.
    pub(crate) fn sweep_devices(
        &self,
        devices: impl Iterator<Item = usize>,
        caller: Option<usize>,
    ) {
        let Shared { accounting, engine, swept_at_ns, .. } = self.shared();
        if accounting.living().nth(CROWD).is_none() {
            let holders = devices.flat_map(|device| {
                accounting.living_on(device).filter(move |&slot| {
                    let account = &accounting.processes[slot].accounts[device];
                    account.holds_any() || account.saved_bytes() > 0
                })
            });
            self.sweep_among(holders.filter(|&slot| Some(slot) != caller));
        } else if engine.now_ns() >= swept_at_ns.get() + CROWDED_SWEEP_NS {
            // In the slots' order, each file is opened once.
            swept_at_ns.set(engine.now_ns());
            self.sweep(caller);
        } else {
            self.sweep_among(std::iter::empty());
        }
    }

    /// The same, for those that may hold some of the memory that `device` allocates from.
    pub(crate) fn sweep_memory_of(&self, device: usize, caller: usize) {
        let devices = device.checked_sub(MAX_GPUS).map_or(device..device + 1, |nth| {
            let first = device - nth % MAX_PARTS;
            first..first + MAX_PARTS
        });
        self.sweep_devices(devices, Some(caller));
    }

    pub(crate) fn sweep_among(&self, suspects: impl Iterator<Item = usize>) {
        let accounting = &self.shared().accounting;
        self.bury_dead(suspects);
        let mut exports = accounting.live_exports().peekable();
        let Some(file) = exports.peek().and_then(|_| self.reopen().ok()) else { return };
        for id in exports.filter(|&id| liveness::is_released(&file, &self.path, id)) {
            // The file is missing if the memory was never mapped.
            fs::remove_file(self.contents_path(accounting.exports[id].contents_id.get())).ok();
            accounting.drop_export(id);
        }
    }

    /// Now and then, drops the queued work of processes that have died. Needs the lock.
    pub(crate) fn patrol(&self, caller: usize) {
        let Shared { engine, next_patrol_ns, patrol_cursor, .. } = self.shared();
        let active = engine.active_count();
        if active == 0 || engine.now_ns() < next_patrol_ns.get() {
            return;
        }
        next_patrol_ns.set(engine.now_ns() + PATROL_NS);
        let from = patrol_cursor.index();
        patrol_cursor.set_index((from + PATROL_QUEUES) % active);
        let owners: [_; PATROL_QUEUES] =
            std::array::from_fn(|nth| engine.active_process((from + nth) % active));
        self.bury_dead(owners.into_iter().take(active).flatten().filter(|&slot| slot != caller));
    }

    fn bury_dead(&self, suspects: impl Iterator<Item = usize>) {
        let shared = self.shared();
        let (mut number, mut path, mut file) = (None, PathBuf::new(), None);
        let is_dead = |&slot: &usize| {
            if number.replace(slot / SLOTS_PER_FILE) != number {
                path = alive_path(self.dir(), slot);
                file = File::open(&path).ok();
            }
            file.as_ref().is_some_and(|file| liveness::is_released(file, &path, slot))
        };
        for slot in suspects.filter(is_dead) {
            let had_work = shared.engine.active_count() > 0;
            shared.engine.close_process(slot, &self.spec().timing);
            if shared.checkpoints.leave(slot) {
                self.publish_host_memory().ok();
            }
            shared.accounting.leave(slot);
            if had_work {
                shared.futex.wake_all();
            }
        }
    }
}
