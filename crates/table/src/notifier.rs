//! Hearing from the kernel that a live file has been written, truncated, deleted or moved.
//! Stores through a mapping, which are all that members make, go unheard.

use crate::folder::file_id;
use std::ffi::CString;
use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

/// An inotify instance. The program may close its descriptor, and open something else under that
/// number, so it is never read, and is closed only if it is still ours.
pub(crate) struct Notifier {
    file: ManuallyDrop<File>,
    identity: Option<((u64, u64), i32)>,
}

impl Notifier {
    /// `None` if the user has no inotify instance left, or the file has gone.
    pub(crate) fn new(path: &Path) -> Option<Self> {
        // SAFETY: the calls take integers, and the new descriptor has no other owner.
        let file = unsafe {
            let descriptor = Some(libc::inotify_init1(libc::IN_CLOEXEC)).filter(|&it| it >= 0)?;
            // It shares its inode with every epoll and eventfd, so a flag that none needs marks it.
            libc::fcntl(descriptor, libc::F_SETFL, libc::O_APPEND | libc::O_NONBLOCK);
            File::from_raw_fd(descriptor)
        };
        let notifier = Self { identity: identity(&file), file: ManuallyDrop::new(file) };
        // Deleting a file changes its count of links, which is an attribute.
        notifier.add(path, libc::IN_MODIFY | libc::IN_ATTRIB | libc::IN_MOVE_SELF)?;
        notifier.add(path.parent()?, libc::IN_MOVE_SELF)?;
        Some(notifier)
    }

    fn add(&self, path: &Path, events: u32) -> Option<()> {
        let path = CString::new(path.as_os_str().as_bytes()).ok()?;
        // SAFETY: the path is a C string.
        (unsafe { libc::inotify_add_watch(self.file.as_raw_fd(), path.as_ptr(), events) } >= 0)
            .then_some(())
    }

    /// Returns whether anything has happened since it was made.
    pub(crate) fn wait(self, timeout: Duration) -> bool {
        let mut wanted =
            libc::pollfd { fd: self.file.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: the call reads and writes one `pollfd`.
        unsafe { libc::poll(&raw mut wanted, 1, timeout.as_millis().try_into().unwrap_or(-1)) > 0 }
    }
}

fn identity(file: &File) -> Option<((u64, u64), i32)> {
    // SAFETY: the call takes integers.
    Some((file_id(&file.metadata().ok()?), unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GETFL) }))
}

impl Drop for Notifier {
    fn drop(&mut self) {
        if self.identity.is_some() && identity(&self.file) == self.identity {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.file) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_descriptor_that_the_program_has_reused_is_not_closed() {
        let table = tempfile::NamedTempFile::new().unwrap();
        let notifier = Notifier::new(table.path()).unwrap();
        // SAFETY: the calls take integers, and each descriptor gets one owner.
        let reused = unsafe {
            let programs = File::from_raw_fd(libc::eventfd(0, libc::EFD_NONBLOCK));
            File::from_raw_fd(libc::dup2(programs.as_raw_fd(), notifier.file.as_raw_fd()))
        };
        drop(notifier);
        std::io::Write::write_all(&mut &reused, &1_u64.to_ne_bytes()).unwrap();
    }
}
