//! One GPU's live file as a file: creating it, checking it, repairing it, mapping it and locking its bytes.

use crate::error::{Cause, Error};
use crate::folder::{self, Folder, file_id};
use crate::layout::{Layout, MAGIC, MEMORY_VERSION, SCHEDULER_VERSION};
use crate::liveness::Locks;
use crate::sigbus::{self, Guard};
use gpufrac_policy::GpuUuid;
use memmap2::{Advice, MmapOptions, MmapRaw};
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

const FILE_BYTES: u64 = size_of::<Layout>() as u64;

pub(crate) struct Mapping {
    /// Only where another user could truncate the file. It comes first, so it is dropped first.
    guard: Option<Guard>,
    memory: MmapRaw,
    path: PathBuf,
    file_id: (u64, u64),
}

/// The inode of this process's PID namespace, or 0 if `/proc` can't say.
pub fn pid_namespace() -> u64 {
    fs::metadata("/proc/self/ns/pid").map_or(0, |found| found.ino())
}

/// Processes that start together each stage a file, and may leave each other no room for a moment.
fn with_retries<T>(mut attempt: impl FnMut() -> Result<T, Error>) -> Result<T, Error> {
    for round in 1..=8 {
        match attempt() {
            Err(error) if error.is_transient() => {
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
    /// `None` if nobody has used this GPU here. A file that is cut short or has lost its header is
    /// repaired by a writer, and is as good as none to a reader.
    pub(crate) fn open(folder: &Folder, gpu: GpuUuid, write: bool) -> Result<Option<Self>, Error> {
        let (mut path, exported) = (folder.live_path(gpu), folder.exported_live_path(gpu));
        let mut file = folder::open(&path, write);
        let is_read_only = || folder.check_writable().is_err_and(|error| error.is_read_only());
        if write && file.is_err() && exported.exists() && is_read_only() {
            (file, path) = (folder::open(&exported, write), exported);
        }
        let file = match file {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            file => file.map_err(|error| Cause::Io(error).at(&path))?,
        };
        Self::map(&file, &path, write).map_err(|cause| cause.at(&path))
    }

    pub(crate) fn open_or_create(folder: &Folder, gpu: GpuUuid) -> Result<Self, Error> {
        with_retries(|| {
            folder.create()?;
            if let Some(mapping) = Self::open(folder, gpu, true)? {
                return Ok(mapping);
            }
            let path = folder.live_path(gpu);
            folder::check_size_limit(FILE_BYTES).map_err(|error| Cause::Io(error).at(&path))?;
            let header = [MAGIC, MEMORY_VERSION, SCHEDULER_VERSION].map(u64::to_ne_bytes);
            let mut contents = header.as_flattened().chain(io::repeat(0)).take(FILE_BYTES);
            // A link, unlike a rename, never replaces the file that a faster process has published.
            let linked = folder.stage(&mut contents, 0o666, |staged| fs::hard_link(staged, &path));
            let cause = linked.err().unwrap_or(ErrorKind::NotFound.into());
            Self::open(folder, gpu, true)?.ok_or_else(|| Cause::Io(cause).at(&path))
        })
    }

    fn map(file: &File, path: &Path, write: bool) -> Result<Option<Self>, Cause> {
        let found = file.metadata()?;
        if !found.is_file() {
            return Err(Cause::Damaged);
        }
        // The program may have closed our descriptor, and opened a file of its own under that number.
        let is_ours = || path.symlink_metadata().is_ok_and(|it| file_id(&it) == file_id(&found));
        let may_repair = || match write {
            true if !is_ours() => Err(Cause::Io(ErrorKind::NotFound.into())),
            true if may_be_planted(path, &found) => Err(Cause::Damaged),
            _ => Ok(write),
        };
        let is_short = found.len() < FILE_BYTES;
        if is_short && !may_repair()? {
            return Ok(None);
        }
        let mut options = MmapOptions::new();
        options.len(size_of::<Layout>());
        let memory = if write { options.map_raw(file) } else { options.map_raw_read_only(file) }?;
        if is_short || found.blocks().saturating_mul(512) < found.len() {
            // A reader can fill the holes only by touching them.
            if write { allocate(file) } else { fail_if_full(memory.advise(Advice::PopulateRead)) }?;
        }
        let is_exposed = found.mode() & 0o022 != 0 || found.uid() != folder::current_uid();
        let guard = is_exposed.then(|| Guard::new(memory.as_ptr()));
        let mapping = Self { guard, memory, path: path.into(), file_id: file_id(&found) };
        let header = &mapping.layout().header;
        let words = [&header.magic, &header.memory_version, &header.scheduler_version];
        match words.map(|word| word.load(SeqCst)) {
            [MAGIC, MEMORY_VERSION, scheduler] if scheduler != 0 => {}
            [MAGIC, version, _] if version > MEMORY_VERSION => return Err(Cause::Newer),
            _ if !may_repair()? => return Ok(None),
            _ => {
                header.scheduler_version.store(SCHEDULER_VERSION, SeqCst);
                header.memory_version.store(MEMORY_VERSION, SeqCst);
                header.magic.store(MAGIC, SeqCst);
                mapping.announce_damage();
            }
        }
        Ok(Some(mapping))
    }

    #[inline]
    pub(crate) fn layout(&self) -> &Layout {
        self.guard.iter().for_each(Guard::enter);
        // SAFETY: the mapping is page-aligned, as long as `Layout` and lives as long as `self`.
        // `Layout` is made of atomics only, so any bytes are valid and others may write them.
        unsafe { &*self.memory.as_ptr().cast() }
    }

    /// Whether the file was cut short under this mapping, part of which is private memory since.
    pub(crate) fn has_lost_pages(&self) -> bool {
        self.guard.as_ref().is_some_and(Guard::has_lost_pages)
    }

    /// For a writer: gives a file that was cut short its length back, and maps it in the same place.
    /// Its locks were never lost, so every member still has its slot, and writes that again.
    pub(crate) fn repair(&self) -> Result<(), Error> {
        sigbus::recheck();
        let is_short = self.path.symlink_metadata().is_ok_and(|found| found.len() < FILE_BYTES);
        let is_cut = is_short || self.has_lost_pages();
        let repaired = if is_cut && self.is_current() { self.map_again() } else { Ok(()) };
        if is_cut || self.layout().header.magic.load(SeqCst) != MAGIC {
            self.announce_damage();
        }
        repaired.map_err(|error| Cause::Io(error).at(&self.path))
    }

    fn map_again(&self) -> io::Result<()> {
        let opened = Locks::open(&self.path, self.file_id, true)?;
        let file = || opened.file().ok_or(io::Error::from_raw_os_error(libc::EBADF));
        allocate(file()?)?;
        let Some(guard) = &self.guard else { return Ok(()) };
        let (start, descriptor) = (self.memory.as_mut_ptr().cast(), file()?.as_raw_fd());
        let (access, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_FIXED);
        // SAFETY: it replaces our own mapping, at one stroke, and any bytes are a valid table.
        guard.restore(|| unsafe {
            libc::mmap(start, self.memory.len(), access, flags, descriptor, 0) == start
        });
        Ok(())
    }

    fn announce_damage(&self) {
        let header = &self.layout().header;
        // An epoch that starts again from 0 could reach one that a member remembers as current.
        header.epoch.fetch_add(crate::now_ns(), SeqCst);
        header.wake_sleepers();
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
    pub(crate) fn liveness_test(&self) -> Option<impl Fn(usize) -> bool> {
        let locks = Locks::open(&self.path, self.file_id, false).ok()?;
        Some(move |slot| locks.is_held(slot))
    }
}

/// Another user may have left a hard link to a file that they can't write, for us to overwrite.
fn may_be_planted(path: &Path, found: &Metadata) -> bool {
    let is_open = |found: &Metadata| found.mode() & 0o022 != 0;
    let folder = path.with_file_name("").metadata();
    found.nlink() > 1 && !is_open(found) && folder.as_ref().map_or(true, is_open)
}

/// Gives the file its whole length, with no holes: on a full file system, touching one is a SIGBUS.
fn allocate(file: &File) -> io::Result<()> {
    folder::check_size_limit(FILE_BYTES)?;
    // SAFETY: the descriptor is open, and the call takes integers.
    if unsafe { libc::fallocate(file.as_raw_fd(), 0, 0, FILE_BYTES.cast_signed()) } == 0 {
        return Ok(());
    }
    fail_if_full(Err(io::Error::last_os_error()))?;
    if file.metadata()?.len() < FILE_BYTES { file.set_len(FILE_BYTES) } else { Ok(()) }
}

/// Where the kernel or the file system lacks a call, nothing better can be done than to carry on.
fn fail_if_full(filled: io::Result<()>) -> io::Result<()> {
    match filled.err().and_then(|error| error.raw_os_error()) {
        Some(libc::EFAULT) => Err(io::Error::from_raw_os_error(libc::ENOSPC)),
        Some(code @ (libc::ENOSPC | libc::EDQUOT)) => Err(io::Error::from_raw_os_error(code)),
        _ => Ok(()),
    }
}

impl Folder {
    /// Finds, without taking a slot, what would stop this process from using `gpus`.
    pub fn check_joinable(&self, gpus: impl IntoIterator<Item = GpuUuid>) -> Result<(), Error> {
        self.create()?;
        self.check_grants()?;
        let gpus: Vec<_> = gpus.into_iter().collect();
        let mut read_only = Vec::new();
        for &gpu in &gpus {
            let opened = Mapping::open(self, gpu, true);
            match opened.and_then(|found| found.map_or_else(|| self.check_writable(), |_| Ok(()))) {
                Err(error) if error.is_read_only() => read_only.push(error),
                checked => checked?,
            }
        }
        // A container may see more GPUs than those whose live files it can write.
        if read_only.len() == gpus.len() {
            return read_only.into_iter().next().map_or(Ok(()), Err);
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
