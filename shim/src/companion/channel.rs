//! Messages between the shim and a child of its own, over a socket.

use gpufrac_table::file_id;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, OwnedFd};

/// The longest list that NVML is asked for fits.
const MAX_MESSAGE_BYTES: usize = 8 << 20;

/// Words and runs of bytes, to be taken in the order in which they were put.
#[derive(Default)]
pub struct Message {
    bytes: Vec<u8>,
    taken: usize,
}

impl Message {
    pub fn put_word(&mut self, word: u64) -> &mut Self {
        self.bytes.extend(word.to_ne_bytes());
        self
    }

    pub fn put_bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.put_word(bytes.len() as u64).bytes.extend(bytes);
        self
    }

    fn take(&mut self, count: usize) -> Option<&[u8]> {
        let bytes = self.bytes[self.taken..].get(..count)?;
        self.taken += count;
        Some(bytes)
    }

    pub fn word(&mut self) -> Option<u64> {
        self.take(size_of::<u64>())?.try_into().ok().map(u64::from_ne_bytes)
    }

    pub fn bytes(&mut self) -> Option<&[u8]> {
        let count = self.word()?.try_into().ok()?;
        self.take(count)
    }
}

/// The program may close our descriptor at any moment, and open something else under its number.
pub struct Channel {
    socket: ManuallyDrop<File>,
    id: (u64, u64),
}

impl Channel {
    pub fn new(socket: OwnedFd) -> io::Result<Self> {
        let socket = File::from(socket);
        Ok(Self { id: file_id(&socket.metadata()?), socket: ManuallyDrop::new(socket) })
    }

    fn socket(&self) -> io::Result<&File> {
        let is_ours = file_id(&self.socket.metadata()?) == self.id;
        is_ours.then_some(&*self.socket).ok_or(io::Error::from_raw_os_error(libc::EBADF))
    }

    /// A reader that has gone raises no SIGPIPE.
    pub fn send(&self, message: &Message) -> io::Result<()> {
        let framed = [&message.bytes.len().to_ne_bytes()[..], &message.bytes].concat();
        let mut rest = &framed[..];
        while !rest.is_empty() {
            let (socket, start) = (self.socket()?.as_raw_fd(), rest.as_ptr().cast());
            // SAFETY: the length is that of `rest`.
            let sent = unsafe { libc::send(socket, start, rest.len(), libc::MSG_NOSIGNAL) };
            match usize::try_from(sent).map_err(|_| io::Error::last_os_error()) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                sent => rest = &rest[sent?..],
            }
        }
        Ok(())
    }

    pub fn receive(&self) -> io::Result<Message> {
        let mut length = [0; size_of::<usize>()];
        self.socket()?.read_exact(&mut length)?;
        let length = Some(usize::from_ne_bytes(length)).filter(|&it| it <= MAX_MESSAGE_BYTES);
        let mut bytes = vec![0; length.ok_or(ErrorKind::InvalidData)?];
        self.socket()?.read_exact(&mut bytes)?;
        Ok(Message { bytes, taken: 0 })
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        if self.socket().is_ok() {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.socket) };
        }
    }
}
