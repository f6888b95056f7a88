//! What `/proc` says of other processes.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};

pub(super) fn read(pid: u32, file: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{file}")).ok()?).into())
}

/// Counting from the field after the command, which is in brackets and may hold any bytes.
fn stat_field(pid: u32, index: usize) -> Option<u64> {
    read(pid, "stat")?.rsplit_once(')')?.1.split_whitespace().nth(index)?.parse().ok()
}

/// `None` if it is outside this PID namespace.
pub(super) fn parent(pid: u32) -> Option<u32> {
    stat_field(pid, 1)?.try_into().ok().filter(|&parent| parent != 0)
}

/// This process's parent, and then each one's.
pub fn ancestors() -> impl Iterator<Item = u32> {
    /// A longer line is a loop of reused PIDs.
    const MAX_ANCESTORS: usize = 256;
    std::iter::successors(parent(std::process::id()), |&pid| parent(pid)).take(MAX_ANCESTORS)
}

/// In clock ticks since boot. Tells it from a later process with its PID.
pub(super) fn start_time(pid: u32) -> Option<u64> {
    stat_field(pid, 19)
}

/// As it was when the process last ran `exec`. Empty for another user's process.
pub(super) fn environment(pid: u32) -> Vec<(String, String)> {
    let text = read(pid, "environ").unwrap_or_default();
    let entries = text.split('\0').filter_map(|entry| entry.split_once('='));
    entries.map(|(name, value)| (name.into(), value.into())).collect()
}

/// Whether it is in this process's mount namespace. Its link to that is closed to other users, but
/// its list of mounts isn't, and each namespace's mounts have numbers of their own. `None` where
/// `/proc` hides the process.
pub(super) fn shares_our_mounts(pid: u32) -> Option<bool> {
    let first_mount = |process: &str| {
        let file = File::open(format!("/proc/{process}/mountinfo")).ok()?;
        BufReader::new(file).split(b' ').next()?.ok()
    };
    Some(first_mount("self")? == first_mount(&pid.to_string())?)
}
