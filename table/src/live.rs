//! One GPU's live file: mapping it, and claiming, reading and reclaiming its slots.

use crate::encoding::{decode_limits, decode_name, encode_limits, encode_name};
use crate::error::{Cause, Error};
use crate::folder::{self, Folder, file_id};
use crate::layout::{Layout, MAGIC, MAX_PROCESSES, MEMORY_VERSION, SCHEDULER_VERSION, Slot};
use crate::liveness;
use gpufrac_policy::{Bytes, Declaration, GpuUuid, TenantKey};
use memmap2::{MmapOptions, MmapRaw};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

pub(crate) struct Live {
    mapping: MmapRaw,
    path: PathBuf,
    file_id: (u64, u64),
}

/// The inode of this process's PID namespace, or 0 if `/proc` can't say.
pub(crate) fn pid_namespace() -> u64 {
    fs::metadata("/proc/self/ns/pid").map_or(0, |found| found.ino())
}

/// A count or index from the mapping, as a length that is safe to slice by.
pub(crate) fn bounded(count: &AtomicU64) -> usize {
    usize::try_from(count.load(SeqCst)).map_or(MAX_PROCESSES, |count| count.min(MAX_PROCESSES))
}

impl Slot {
    pub(crate) fn is_in_use(&self) -> bool {
        self.state.load(SeqCst) % 2 == 1
    }

    /// `None` if the slot is free, or changed hands while it was read.
    fn declaration(&self) -> Option<Declaration> {
        let state = Some(self.state.load(SeqCst)).filter(|state| state % 2 == 1)?;
        let declaration = Declaration {
            key: TenantKey(self.key.load(Relaxed)),
            name: decode_name(self.name.each_ref().map(|word| word.load(Relaxed))),
            is_named: self.is_named.load(Relaxed) != 0,
            owner_uid: self.owner_uid.load(Relaxed).try_into().unwrap_or(u32::MAX),
            pid: self.pid.load(Relaxed).try_into().unwrap_or_default(),
            limits: decode_limits(self.limits.each_ref().map(|word| word.load(Relaxed))),
            is_present: self.held_bytes.load(SeqCst) > 0,
            is_under_mps: self.is_under_mps.load(Relaxed) != 0,
        };
        fence(Acquire);
        (self.state.load(Relaxed) == state).then_some(declaration)
    }

    /// The caller holds the slot's lock. Readers pass the slot over until the last store.
    pub(crate) fn occupy(&self, process: &Declaration, held: Bytes) {
        let vacant = (self.state.load(SeqCst) | 1).wrapping_add(1);
        self.state.store(vacant, SeqCst);
        self.hand_over_peak(process.key);
        let fields = [
            (&self.held_bytes, held.0),
            (&self.pending_bytes, 0),
            (&self.refusals, 0),
            (&self.key, process.key.0),
            (&self.is_named, process.is_named.into()),
            (&self.owner_uid, process.owner_uid.into()),
            (&self.pid, process.pid.into()),
            (&self.is_under_mps, process.is_under_mps.into()),
            (&self.pid_namespace, pid_namespace()),
        ];
        let limits = self.limits.iter().zip(encode_limits(&process.limits));
        let name = self.name.iter().zip(encode_name(&process.name));
        for (field, value) in fields.into_iter().chain(limits).chain(name) {
            field.store(value, SeqCst);
        }
        self.state.store(vacant + 1, SeqCst);
    }
}

impl Live {
    /// `None` if nobody has used this GPU here.
    pub(crate) fn open(folder: &Folder, gpu: GpuUuid, write: bool) -> Result<Option<Self>, Error> {
        let path = folder.live_path(gpu);
        match folder::open(&path, write) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            file => {
                (file.map_err(Cause::Io).and_then(|file| Self::map(&file, path.clone(), write)))
                    .map(Some)
                    .map_err(|cause| cause.at(&path))
            }
        }
    }

    pub(crate) fn open_or_create(folder: &Folder, gpu: GpuUuid) -> Result<Self, Error> {
        folder.create()?;
        if let Some(live) = Self::open(folder, gpu, true)? {
            return Ok(live);
        }
        let path = folder.live_path(gpu);
        let header = [MAGIC, MEMORY_VERSION, SCHEDULER_VERSION].map(u64::to_ne_bytes);
        let mut contents =
            header.as_flattened().chain(io::repeat(0)).take(size_of::<Layout>() as u64);
        // A link, unlike a rename, never replaces the file that a faster process has published.
        let published = folder.stage(&mut contents, 0o666, |staged| fs::hard_link(staged, &path));
        let cause = published.err().unwrap_or(ErrorKind::NotFound.into());
        Self::open(folder, gpu, true)?.ok_or_else(|| Cause::Io(cause).at(&path))
    }

    fn map(file: &File, path: PathBuf, write: bool) -> Result<Self, Cause> {
        let found = file.metadata()?;
        if !found.is_file() || found.len() < size_of::<Layout>() as u64 {
            return Err(Cause::Damaged);
        }
        let mut options = MmapOptions::new();
        options.len(size_of::<Layout>());
        let mapping = if write { options.map_raw(file) } else { options.map_raw_read_only(file) }?;
        let live = Self { mapping, path, file_id: file_id(&found) };
        let header = &live.layout().header;
        match (header.magic.load(Relaxed), header.memory_version.load(Relaxed)) {
            (MAGIC, MEMORY_VERSION) => Ok(live),
            (MAGIC, version) if version > MEMORY_VERSION => Err(Cause::Newer),
            _ => Err(Cause::Damaged),
        }
    }

    pub(crate) fn layout(&self) -> &Layout {
        // SAFETY: the mapping is page-aligned, as long as `Layout` and lives as long as `self`.
        // `Layout` is made of atomics only, so any bytes are valid and others may write them.
        unsafe { &*self.mapping.as_ptr().cast() }
    }

    /// False once the file has been deleted or replaced.
    pub(crate) fn is_current(&self) -> bool {
        match fs::symlink_metadata(&self.path) {
            Ok(found) => file_id(&found) == self.file_id,
            Err(error) => error.kind() != ErrorKind::NotFound,
        }
    }

    /// A fresh descriptor for locks. None is kept open, since the program may close or reuse it.
    pub(crate) fn reopen(&self, write: bool) -> io::Result<File> {
        let file = folder::open(&self.path, write)?;
        if file_id(&file.metadata()?) != self.file_id {
            return Err(ErrorKind::NotFound.into());
        }
        Ok(file)
    }

    pub(crate) fn has_our_scheduler(&self) -> bool {
        self.layout().header.scheduler_version.load(SeqCst) == SCHEDULER_VERSION
    }

    pub(crate) fn epoch(&self) -> u64 {
        self.layout().header.epoch.load(SeqCst)
    }

    pub(crate) fn announce_change(&self) {
        self.layout().header.epoch.fetch_add(1, SeqCst);
    }

    pub(crate) fn slots(&self) -> &[Slot] {
        let layout = self.layout();
        &layout.slots[..bounded(&layout.header.slots_used)]
    }

    pub(crate) fn declarations(&self) -> Vec<(usize, Declaration)> {
        let slots = self.slots().iter().enumerate();
        slots.filter_map(|(index, slot)| Some((index, slot.declaration()?))).collect()
    }

    /// Takes a slot for as long as this process lives, and returns its number.
    pub(crate) fn claim(
        &self,
        process: &Declaration,
        card: Bytes,
        held: Bytes,
    ) -> Result<usize, Error> {
        let claim = || {
            self.reclaim(0..MAX_PROCESSES);
            let (file, layout) = (self.reopen(true)?, self.layout());
            for (index, slot) in layout.slots.iter().enumerate() {
                if !slot.is_in_use() && liveness::try_lock(&file, index)? {
                    liveness::hold_for_life(file)?;
                    layout.header.card_bytes.store(card.0, Relaxed);
                    layout.header.slots_used.fetch_max(index as u64 + 1, SeqCst);
                    slot.occupy(process, held);
                    self.announce_change();
                    return Ok(index);
                }
            }
            Err(Cause::Full)
        };
        claim().map_err(|cause| cause.at(&self.path))
    }

    /// Frees those of `slots` whose owners have died. Returns whether there were any.
    pub(crate) fn reclaim(&self, slots: impl IntoIterator<Item = usize>) -> bool {
        let Ok(file) = self.reopen(false) else { return false };
        let mut found_dead = false;
        for (index, slot) in
            slots.into_iter().filter_map(|index| Some((index, self.slots().get(index)?)))
        {
            // Read before the lock is tested: a new owner moves it on, so the exchange fails.
            let state = slot.state.load(SeqCst);
            if state % 2 == 1 && !liveness::is_locked(&file, index) {
                let _ = slot.state.compare_exchange(state, state.wrapping_add(1), SeqCst, SeqCst);
                found_dead = true;
            }
        }
        if found_dead {
            self.announce_change();
        }
        found_dead
    }
}
