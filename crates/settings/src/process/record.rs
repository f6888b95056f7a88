//! Text that a process leaves for others who can't read its environment. A record
//! is the PID, the start time and the text, with spaces between them, and counts while that
//! process lives.

use super::procfs;
use gpufrac_table::current_uid;
use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

const MAX_BYTES: u64 = 256 * 1024;

pub(super) struct Record {
    pub pid: u32,
    pub text: String,
    /// Root or the reader wrote it. Otherwise the owner of the process did.
    pub is_trusted: bool,
}

/// Replaces the file whole.
pub(super) fn write(path: &Path, pid: u32, text: &dyn std::fmt::Display) -> io::Result<()> {
    let started = procfs::start_time(pid).ok_or(io::ErrorKind::NotFound)?;
    gpufrac_table::replace_file(path, format!("{pid} {started} {text}").as_bytes())
}

/// `None` if its process has ended, or if another user wrote it: the folders are open to all.
pub(super) fn read(path: &Path) -> Option<Record> {
    let file = gpufrac_table::open_file(path, false).ok()?;
    let writer = file.metadata().ok()?.uid();
    let text = io::read_to_string(file.take(MAX_BYTES)).ok()?;
    let mut fields = text.splitn(3, ' ');
    let (pid, started) = (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
    let is_trusted = [0, current_uid()].contains(&writer);
    let is_owners = fs::metadata(format!("/proc/{pid}")).ok()?.uid() == writer;
    let record = Record { pid, text: fields.next()?.into(), is_trusted };
    ((is_trusted || is_owners) && procfs::start_time(pid) == Some(started)).then_some(record)
}
