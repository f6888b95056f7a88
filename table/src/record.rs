//! Text that a process leaves for others who can't read its environment. A record
//! is the PID, the start time and the text, with spaces between them, and counts while that
//! process lives.

use crate::folder::{self, user};
use crate::procfs;
use std::fs::{self, OpenOptions, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

const MAX_BYTES: u64 = 256 * 1024;

pub(crate) struct Record {
    pub pid: u32,
    pub text: String,
    /// Root or the reader wrote it. Otherwise the owner of the process did.
    pub is_trusted: bool,
}

/// Replaces the file whole.
pub(crate) fn write(path: &Path, pid: u32, text: &dyn std::fmt::Display) -> io::Result<()> {
    let started = procfs::start_time(pid).ok_or(io::ErrorKind::NotFound)?;
    let text = format!("{pid} {started} {text}");
    folder::check_size_limit(text.len() as u64)?;
    let staged = path.with_file_name(crate::staging::staged_name());
    let mut file = OpenOptions::new().write(true).create_new(true).open(&staged)?;
    (file.write_all(text.as_bytes()))
        .and_then(|()| file.set_permissions(Permissions::from_mode(0o644)))
        .and_then(|()| fs::rename(&staged, path))
        .or_else(|_| fs::remove_file(&staged))
}

/// `None` if its process has ended, or if another user wrote it: the folders are open to all.
pub(crate) fn read(path: &Path) -> Option<Record> {
    let file = folder::open(path, false).ok()?;
    let writer = file.metadata().ok()?.uid();
    let text = io::read_to_string(file.take(MAX_BYTES)).ok()?;
    let mut fields = text.splitn(3, ' ');
    let (pid, started) = (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
    let is_trusted = [0, user()].contains(&writer);
    let is_owners = fs::metadata(format!("/proc/{pid}")).ok()?.uid() == writer;
    let record = Record { pid, text: fields.next()?.into(), is_trusted };
    ((is_trusted || is_owners) && procfs::start_time(pid) == Some(started)).then_some(record)
}
