//! Having a MIG device to oneself, and being the only one to change layouts.
//!
//! A claim is a lock on a byte of the table's folder itself, so it needs no file, every user of the
//! folder can take one, and the kernel drops it when its holders end. Each thing has a range of
//! bytes, and a holder locks the one at its PID, which tells others who it is.

use anyhow::{Context, Result, bail};
use gpufrac_api::ofd_lock;
use gpufrac_policy::GpuUuid;
use gpufrac_table::Folder;
use rustix::io::{FdFlags, fcntl_setfd};
use std::fs::File;
use std::io;
use std::time::{Duration, Instant};

/// No PID is as large.
const RANGE_BYTES: i64 = 1 << 22;
const LAYOUTS_RANGE: i64 = 0;
/// Several times what the slowest change takes.
const LAYOUTS_TIMEOUT: Duration = Duration::from_secs(60);

pub struct InstanceClaim(File);

impl InstanceClaim {
    /// `None` if another process has claimed the device with this UUID.
    pub fn take(folder: &Folder, id: &str) -> Result<Option<Self>> {
        let claim = try_claim(folder, range_of(id).context("it is no UUID")?);
        Ok(claim.with_context(|| format!("cannot lock {:?}", folder.path()))?.ok().map(Self))
    }

    /// Until this process, the program that it becomes, and their children have all ended.
    pub fn keep(self) {
        // It fails only for a descriptor that isn't open.
        let _ = fcntl_setfd(&self.0, FdFlags::empty());
        std::mem::forget(self);
    }
}

/// The process that claimed the device with this UUID.
pub fn claimant(folder: &Folder, id: &str) -> Option<u32> {
    other_holder(&File::open(folder.path()).ok()?, range_of(id)?).ok()?
}

/// Two changes at once would each undo the other's.
pub(super) fn lock_layouts(folder: &Folder) -> Result<File> {
    folder.create()?;
    let since = Instant::now();
    loop {
        let claim = try_claim(folder, LAYOUTS_RANGE);
        match claim.with_context(|| format!("cannot lock {:?}", folder.path()))? {
            Ok(file) => return Ok(file),
            Err(pid) if since.elapsed() > LAYOUTS_TIMEOUT => {
                bail!("process {pid} is changing the MIG layout; try again when it has ended")
            }
            Err(_) => std::thread::sleep(Duration::from_millis(50)),
        }
    }
}

fn range_of(id: &str) -> Option<i64> {
    let GpuUuid(bytes) = id.parse().ok()?;
    let number = u128::from_be_bytes(bytes) % ((1 << 40) - 87);
    Some(1 + i64::try_from(number).ok()?)
}

/// The open folder that holds the claim, or else the PID of who has it.
fn try_claim(folder: &Folder, range: i64) -> io::Result<Result<File, u32>> {
    let pid = std::process::id();
    loop {
        let file = File::open(folder.path())?;
        if let Some(holder) = other_holder(&file, range)? {
            return Ok(Err(holder));
        }
        // A folder opens for reading only, so its locks are shared: take one, then look again.
        ofd_lock(&file, libc::F_OFD_SETLK, libc::F_RDLCK, range * RANGE_BYTES + i64::from(pid), 1)?;
        if other_holder(&file, range)?.is_none() {
            return Ok(Ok(file));
        }
        drop(file);
        std::thread::sleep(Duration::from_micros(u64::from(pid % 31 + 1) * 300));
    }
}

fn other_holder(file: &File, range: i64) -> io::Result<Option<u32>> {
    let found = ofd_lock(file, libc::F_OFD_GETLK, libc::F_WRLCK, range * RANGE_BYTES, RANGE_BYTES)?;
    let is_held = i32::from(found.l_type) != libc::F_UNLCK;
    Ok(is_held.then(|| (found.l_start % RANGE_BYTES).try_into().unwrap_or(0)))
}
