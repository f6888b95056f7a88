//! The kernel says who is alive: a slot's owner holds a lock on the byte with the slot's number.

use crate::folder::{self, file_id};
use libc::{EACCES, EAGAIN};
use memmap2::{Advice, MmapOptions};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::mem::ManuallyDrop;
use std::os::fd::AsRawFd;
use std::path::Path;

/// A descriptor for a live file's locks. None is kept for long, and none is trusted: the program
/// may close it at any moment, and open something else under its number.
pub(crate) struct Locks {
    file: ManuallyDrop<File>,
    file_id: (u64, u64),
}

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
        Err(error) if matches!(error.raw_os_error(), Some(EAGAIN | EACCES)) => Ok(false),
        Err(error) => Err(error),
    }
}

impl Locks {
    /// Fails unless `path` is still the file with `expected_id`.
    pub(crate) fn open(path: &Path, expected_id: (u64, u64), write: bool) -> io::Result<Self> {
        let mut locks =
            Self { file: ManuallyDrop::new(folder::open(path, write)?), file_id: expected_id };
        if locks.is_ours() {
            return Ok(locks);
        }
        // If it is the file that has replaced ours, it has to be closed all the same.
        locks.file_id = file_id(&path.symlink_metadata()?);
        Err(ErrorKind::NotFound.into())
    }

    /// `None` if the program has closed the descriptor.
    pub(crate) fn file(&self) -> Option<&File> {
        self.is_ours().then_some(&self.file)
    }

    fn is_ours(&self) -> bool {
        self.file.metadata().is_ok_and(|found| file_id(&found) == self.file_id)
    }

    /// When in doubt, alive: its memory may still be on the card.
    pub(crate) fn is_held(&self, slot: usize) -> bool {
        let found = lock_command(&self.file, libc::F_OFD_GETLK, slot);
        !(matches!(found, Ok(libc::F_UNLCK)) && self.is_ours())
    }

    /// Locks the first of `slots` that is free, until this process exits or execs.
    ///
    /// A mapping holds the open file in place of a descriptor, which the program could close and a
    /// forked child would inherit. It is never unmapped: in a child, the address may be another's.
    pub(crate) fn take_first(
        self,
        slots: impl Iterator<Item = usize>,
    ) -> io::Result<Option<usize>> {
        for slot in slots {
            if try_lock(&self.file, slot)? {
                let mapping = MmapOptions::new().len(1).map_raw_read_only(&*self.file)?;
                mapping.advise(Advice::DontFork)?;
                if !self.is_ours() {
                    return Err(io::Error::from_raw_os_error(libc::EBADF));
                }
                std::mem::forget(mapping);
                return Ok(Some(slot));
            }
        }
        Ok(None)
    }
}

impl Drop for Locks {
    fn drop(&mut self) {
        if self.is_ours() {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.file) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;
    use std::os::fd::FromRawFd;

    #[test]
    fn a_descriptor_that_the_program_has_reused_is_neither_believed_nor_closed() {
        let (table, programs) = (tempfile::NamedTempFile::new().unwrap(), tempfile::tempfile());
        let id = file_id(&table.path().metadata().unwrap());
        let locks = Locks::open(table.path(), id, false).unwrap();
        assert!(!locks.is_held(0));
        // SAFETY: both descriptors are open, and the copy has no other owner.
        let mut reused = unsafe {
            File::from_raw_fd(libc::dup2(
                programs.as_ref().unwrap().as_raw_fd(),
                locks.file.as_raw_fd(),
            ))
        };
        assert!(locks.is_held(0));
        drop(locks);
        reused.write_all(b"kept").unwrap();
        assert_eq!(programs.unwrap().metadata().unwrap().len(), 4);
    }

    #[test]
    fn what_the_program_prints_to_our_descriptor_overwrites_nothing() {
        let table = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&table, "header").unwrap();
        folder::open(table.path(), true).unwrap().write_all(b"hello").unwrap();
        assert!(std::fs::read(&table).unwrap().starts_with(b"header"));
    }
}
