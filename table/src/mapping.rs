//! One GPU's live file as a file: creating it, checking it, mapping it and locking its bytes.

use crate::error::{Cause, Error};
use crate::folder::{self, Folder, file_id};
use crate::layout::{Layout, MAGIC, MEMORY_VERSION, SCHEDULER_VERSION};
use crate::liveness::Locks;
use gpufrac_policy::GpuUuid;
use memmap2::{Advice, MmapOptions, MmapRaw};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

const FILE_BYTES: u64 = size_of::<Layout>() as u64;

pub(crate) struct Mapping {
    memory: MmapRaw,
    path: PathBuf,
    file_id: (u64, u64),
}

/// The inode of this process's PID namespace, or 0 if `/proc` can't say.
pub(crate) fn pid_namespace() -> u64 {
    fs::metadata("/proc/self/ns/pid").map_or(0, |found| found.ino())
}

/// Processes that start together each stage a file, and may leave each other no room for a moment.
fn with_retries<T>(mut attempt: impl FnMut() -> Result<T, Error>) -> Result<T, Error> {
    for round in 1..=8 {
        match attempt() {
            Err(error) if error.may_pass() => {
                // Uneven, so that they don't meet again.
                let jitter_us = crate::now_ns() / 64 % 2000;
                std::thread::sleep(Duration::from_micros((500 + jitter_us) << round));
            }
            outcome => return outcome,
        }
    }
    attempt()
}

impl Mapping {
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
        with_retries(|| {
            folder.create()?;
            if let Some(mapping) = Self::open(folder, gpu, true)? {
                return Ok(mapping);
            }
            let path = folder.live_path(gpu);
            let header = [MAGIC, MEMORY_VERSION, SCHEDULER_VERSION].map(u64::to_ne_bytes);
            let mut contents = header.as_flattened().chain(io::repeat(0)).take(FILE_BYTES);
            // A link, unlike a rename, never replaces the file that a faster process has published.
            let linked = folder.stage(&mut contents, 0o666, |staged| fs::hard_link(staged, &path));
            let cause = linked.err().unwrap_or(ErrorKind::NotFound.into());
            Self::open(folder, gpu, true)?.ok_or_else(|| Cause::Io(cause).at(&path))
        })
    }

    fn map(file: &File, path: PathBuf, write: bool) -> Result<Self, Cause> {
        let found = file.metadata()?;
        if !found.is_file() || found.len() < FILE_BYTES {
            return Err(Cause::Damaged);
        }
        let mut options = MmapOptions::new();
        options.len(size_of::<Layout>());
        let memory = if write { options.map_raw(file) } else { options.map_raw_read_only(file) }?;
        if found.blocks().saturating_mul(512) < found.len() {
            fill_holes(file, &memory, write)?;
        }
        let mapping = Self { memory, path, file_id: file_id(&found) };
        let header = &mapping.layout().header;
        match (header.magic.load(Relaxed), header.memory_version.load(Relaxed)) {
            (MAGIC, MEMORY_VERSION) => Ok(mapping),
            (MAGIC, version) if version > MEMORY_VERSION => Err(Cause::Newer),
            _ => Err(Cause::Damaged),
        }
    }

    pub(crate) fn layout(&self) -> &Layout {
        // SAFETY: the mapping is page-aligned, as long as `Layout` and lives as long as `self`.
        // `Layout` is made of atomics only, so any bytes are valid and others may write them.
        unsafe { &*self.memory.as_ptr().cast() }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// False once the file has been deleted or replaced.
    pub(crate) fn is_current(&self) -> bool {
        match fs::symlink_metadata(&self.path) {
            Ok(found) => file_id(&found) == self.file_id,
            Err(error) => error.kind() != ErrorKind::NotFound,
        }
    }

    /// Locks the first of `slots` that nobody has, for as long as this process lives.
    pub(crate) fn lock_first(
        &self,
        slots: impl Iterator<Item = usize>,
    ) -> io::Result<Option<usize>> {
        Locks::open(&self.path, self.file_id, true)?.take_first(slots)
    }

    /// A test of whether a slot's owner is alive. `None` if the file can't be asked.
    pub(crate) fn life_test(&self) -> Option<impl Fn(usize) -> bool> {
        let locks = Locks::open(&self.path, self.file_id, false).ok()?;
        Some(move |slot| locks.is_held(slot))
    }
}

/// A copy of our file may have holes, and on a full file system touching one is a SIGBUS. Where the
/// kernel or the file system lacks these calls, nothing better can be done than to carry on.
fn fill_holes(file: &File, memory: &MmapRaw, write: bool) -> io::Result<()> {
    let filled = if write {
        // SAFETY: the descriptor is open, and the call takes integers.
        match unsafe { libc::fallocate(file.as_raw_fd(), 0, 0, FILE_BYTES.cast_signed()) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    } else {
        memory.advise(Advice::PopulateRead)
    };
    match filled.err().and_then(|error| error.raw_os_error()) {
        Some(libc::EFAULT) => Err(io::Error::from_raw_os_error(libc::ENOSPC)),
        Some(code @ (libc::ENOSPC | libc::EDQUOT)) => Err(io::Error::from_raw_os_error(code)),
        _ => Ok(()),
    }
}

impl Folder {
    /// Finds, without taking a slot, what would stop this process from joining any of `gpus`.
    pub fn check_joinable(&self, gpus: impl IntoIterator<Item = GpuUuid>) -> Result<(), Error> {
        self.create()?;
        self.check_grants()?;
        let gpus: Vec<_> = gpus.into_iter().collect();
        for &gpu in &gpus {
            if Mapping::open(self, gpu, true)?.is_none() {
                self.check_writable()?;
            }
        }
        self.check_room_unless(&|| gpus.iter().any(|&gpu| self.live_path(gpu).exists()))
    }

    /// Fails if no GPU has a live file here, and the file system has no room for one.
    pub fn check_room(&self) -> Result<(), Error> {
        self.check_room_unless(&|| self.gpus().is_ok_and(|gpus| !gpus.is_empty()))
    }

    fn check_room_unless(&self, has_file: &dyn Fn() -> bool) -> Result<(), Error> {
        with_retries(|| if has_file() { Ok(()) } else { self.check_room_for(FILE_BYTES) })
    }
}
