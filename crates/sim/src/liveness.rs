//! Who is still there, decided by the kernel through locks on bytes of the machine's file.

use memmap2::{Advice, MmapOptions, MmapRaw};
use std::fs::{File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

fn fcntl(file: &File, command: i32, kind: i32, byte: usize) -> io::Result<libc::flock> {
    let mut lock = libc::flock {
        l_type: kind.try_into().map_err(io::Error::other)?,
        l_whence: 0,
        l_start: byte.try_into().map_err(io::Error::other)?,
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: the descriptor is open and `lock` is what both lock commands take.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &mut lock) } {
        0 => Ok(lock),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Holds `byte` for as long as any descriptor or mapping of this open file exists.
pub fn lock(file: &File, byte: usize) -> io::Result<()> {
    fcntl(file, libc::F_OFD_SETLK, libc::F_RDLCK, byte).map(drop)
}

/// Whether another open file holds `byte`. In doubt it does.
pub fn is_held(file: &File, byte: usize) -> bool {
    fcntl(file, libc::F_OFD_GETLK, libc::F_WRLCK, byte)
        .map_or(true, |lock| i32::from(lock.l_type) != libc::F_UNLCK)
}

/// Whether nobody holds `byte` of `file`, which was opened from `path`. Another thread of the program
/// may have closed the descriptor and opened something else, where nothing is ever held.
pub fn is_released(file: &File, path: &Path, byte: usize) -> bool {
    let id = |found: io::Result<Metadata>| found.ok().map(|found| (found.dev(), found.ino()));
    !is_held(file, byte) && id(file.metadata()) == id(path.metadata())
}

/// Keeps a file's locks until it is dropped or the process ends, reaped or not.
///
/// It is a mapping, so the program can't close it by accident and a forked child doesn't get it.
pub struct Hold {
    _mapping: MmapRaw,
}

impl Hold {
    pub(crate) fn new(file: File) -> io::Result<Self> {
        let mapping = MmapOptions::new().len(1).map_raw_read_only(&file)?;
        mapping.advise(Advice::DontFork)?;
        Ok(Self { _mapping: mapping })
    }
}
