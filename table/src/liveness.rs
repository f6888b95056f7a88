//! The kernel says who is alive: a slot's owner holds a lock on the byte with the slot's number.

use memmap2::{Advice, MmapOptions};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

/// Runs an open-file-description lock command, and returns the lock type that it leaves.
fn lock_command(file: &File, command: i32, slot: usize) -> io::Result<i32> {
    let mut lock = libc::flock {
        l_type: libc::F_WRLCK.try_into().unwrap_or_default(),
        l_whence: 0,
        l_start: slot.try_into().unwrap_or_default(),
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: the descriptor is open, and both commands take a pointer to a `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(lock.l_type.into()),
    }
}

/// False if another process has the slot.
pub(crate) fn try_lock(file: &File, slot: usize) -> io::Result<bool> {
    match lock_command(file, libc::F_OFD_SETLK, slot) {
        Ok(_) => Ok(true),
        Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => {
            Ok(false)
        }
        Err(error) => Err(error),
    }
}

/// When in doubt, alive: its memory may still be on the card.
pub(crate) fn is_locked(file: &File, slot: usize) -> bool {
    !matches!(lock_command(file, libc::F_OFD_GETLK, slot), Ok(libc::F_UNLCK))
}

/// Keeps `file`'s locks until this process exits or execs.
///
/// A mapping holds the open file in place of a descriptor, which the program could close and a
/// forked child would inherit. It is never unmapped: in a child, the address may be someone else's.
pub(crate) fn hold_for_life(file: File) -> io::Result<()> {
    let mapping = MmapOptions::new().len(1).map_raw_read_only(&file)?;
    mapping.advise(Advice::DontFork)?;
    std::mem::forget(mapping);
    Ok(())
}
