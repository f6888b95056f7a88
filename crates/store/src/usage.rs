//! The usage record: who held what, and how much of it they used. Each line is an [`Interval`].

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

const FINISHED: &str = "usage.jsonl";
/// What [`FINISHED`] becomes when it is full.
const OLDER: &str = "usage.old.jsonl";
const RUNNING: &str = "usage.running.jsonl";
/// About 75,000 intervals, which twelve tenants that never leave take eight months to write.
const FULL_BYTES: u64 = 32 << 20;

/// Fields may be added to an [`Interval`]; one that changes meaning raises this.
pub const VERSION: u32 = 1;

/// One hour, by the clock, of a *stay*: a tenant's time on one GPU, from its first process's arrival
/// to its last one's exit. The first release wrote a whole stay as one interval.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Interval {
    pub version: u32,
    /// As in the snapshot, it tells apart tenants that have the same name.
    pub id: String,
    pub name: String,
    /// The owner of its first process.
    pub uid: u32,
    pub gpu: String,
    /// In milliseconds since the Unix epoch.
    pub first_seen_ms: u64,
    pub last_seen_ms: u64,
    /// When its stay began, unless it is the stay's first interval.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub arrived_ms: Option<u64>,
    /// For how long a daemon watched it.
    pub seconds: f64,
    pub gpu_seconds: f64,
    /// The share that was set for it, times how long it had that.
    pub share_seconds: f64,
    /// The largest that was set for it.
    pub quota_bytes: Option<u64>,
    pub peak_bytes: u64,
    /// Its quota, or its use where it had none or was swappable, times how long it had that.
    pub held_byte_seconds: f64,
    /// Memory that was swapped out doesn't count.
    pub used_byte_seconds: f64,
    /// For how long it kept memory from others while it was idle. `None` if that couldn't be told.
    pub idle_seconds: Option<f64>,
    /// That memory, which is its grant or else its use, times that time.
    pub idle_byte_seconds: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slurm: Option<SlurmJob>,
    /// For how long a Slurm job's whole GPU had work that gpufrac couldn't time.
    #[serde(skip_serializing_if = "is_zero")]
    pub untimed_seconds: f64,
}

/// Its stay lasts as long as its allocation, whether or not it has a process on the GPU.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SlurmJob {
    pub id: u32,
    pub account: Option<String>,
    /// `None` if it had the whole GPU.
    pub shards: Option<u32>,
}

fn is_zero(seconds: &f64) -> bool {
    *seconds == 0.0
}

impl Interval {
    /// The same for all the intervals of a stay.
    pub fn stay_began_ms(&self) -> u64 {
        self.arrived_ms.unwrap_or(self.first_seen_ms)
    }
}

#[derive(Debug, Default)]
pub struct History {
    /// The oldest first. Those that go on are as of their last saving.
    pub intervals: Vec<Interval>,
    /// Lines that are damaged, or of another version.
    pub skipped_lines: usize,
    /// How far back it reaches. Anything earlier was never recorded, or may have been dropped.
    pub begins_ms: Option<u64>,
}

/// `None` if no daemon has kept a record in `dir`.
pub fn read(dir: &Path) -> Result<Option<History>> {
    let (mut intervals, mut skipped_lines, mut exists) = (BTreeMap::<_, Interval>::new(), 0, false);
    let mut kept_since_ms = None;
    // In the order in which an interval moves, so that one that moves meanwhile is seen.
    for name in [RUNNING, FINISHED, OLDER] {
        let Some(found) = read_file(&dir.join(name))? else { continue };
        (exists, skipped_lines) = (true, skipped_lines + found.skipped_lines);
        if name == OLDER {
            // Intervals are filed as they end, so all that were dropped had ended by then.
            kept_since_ms = found.intervals.first().map(|interval| interval.last_seen_ms);
        }
        for interval in found.intervals {
            // An interval can be in two files, or twice in one after a crash.
            let key = (interval.first_seen_ms, interval.gpu.clone(), interval.id.clone());
            if intervals.get(&key).is_none_or(|known| known.seconds < interval.seconds) {
                intervals.insert(key, interval);
            }
        }
    }
    let intervals: Vec<_> = intervals.into_values().collect();
    let begins_ms = kept_since_ms.or(intervals.first().map(|interval| interval.first_seen_ms));
    Ok(exists.then_some(History { intervals, skipped_lines, begins_ms }))
}

pub fn read_running(dir: &Path) -> Result<Vec<Interval>> {
    Ok(read_file(&dir.join(RUNNING))?.unwrap_or_default().intervals)
}

fn read_file(path: &Path) -> Result<Option<History>> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        bytes => bytes.with_context(|| format!("cannot read {path:?}"))?,
    };
    let mut history = History::default();
    for line in bytes.split(|byte| *byte == b'\n').filter(|line| !line.trim_ascii().is_empty()) {
        match serde_json::from_slice::<Interval>(line) {
            Ok(interval) if interval.version == VERSION => history.intervals.push(interval),
            _ => history.skipped_lines += 1,
        }
    }
    Ok(Some(history))
}

/// Each line starts with its line break, so that one cut short by a crash spoils no other.
fn append<'a>(path: &Path, intervals: impl IntoIterator<Item = &'a Interval>) -> io::Result<File> {
    let mut text = Vec::new();
    for interval in intervals {
        text.push(b'\n');
        serde_json::to_writer(&mut text, interval)?;
    }
    let mut file =
        File::options().append(true).create(true).custom_flags(libc::O_NOFOLLOW).open(path)?;
    // Whatever the umask, every user's `gpufrac usage` has to open it.
    file.set_permissions(Permissions::from_mode(0o644))?;
    file.write_all(&text).map(|()| file)
}

pub fn add_finished(dir: &Path, intervals: &[Interval]) -> io::Result<()> {
    add_up_to(FULL_BYTES, dir, intervals)
}

fn add_up_to(full_bytes: u64, dir: &Path, intervals: &[Interval]) -> io::Result<()> {
    let path = dir.join(FINISHED);
    if append(&path, intervals)?.metadata()?.len() >= full_bytes {
        fs::rename(path, dir.join(OLDER))?;
    }
    Ok(())
}

pub fn save_running<'a>(
    dir: &Path,
    intervals: impl IntoIterator<Item = &'a Interval>,
) -> io::Result<()> {
    let draft = dir.join(".usage.draft");
    // A crash may have left one.
    let _ = fs::remove_file(&draft);
    append(&draft, intervals)?.sync_data()?;
    fs::rename(draft, dir.join(RUNNING))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn interval(first_seen_ms: u64, seconds: f64) -> Interval {
        Interval {
            version: VERSION,
            name: "n".repeat(128),
            first_seen_ms,
            last_seen_ms: first_seen_ms,
            seconds,
            ..Interval::default()
        }
    }

    #[test]
    fn the_record_is_bounded_keeps_the_newest_and_knows_how_far_back_it_is_whole() {
        const FULL: u64 = 1 << 16;
        let dir = tempfile::tempdir().unwrap();
        for ms in 1..1000 {
            add_up_to(FULL, dir.path(), &[interval(ms, 1.0)]).unwrap();
        }
        // A long stay that is kept says nothing of the short ones beside it.
        add_finished(dir.path(), &[Interval { last_seen_ms: 1000, ..interval(0, 1.0) }]).unwrap();
        let files = fs::read_dir(&dir).unwrap();
        let size: u64 = files.map(|file| file.unwrap().metadata().unwrap().len()).sum();
        assert!((FULL..2 * FULL + 1000).contains(&size), "{size}");
        let history = read(dir.path()).unwrap().unwrap();
        let kept = history.intervals.iter().map(|interval| interval.first_seen_ms);
        assert!(kept.eq([0].into_iter().chain(history.begins_ms.unwrap()..1000)));
    }

    #[test]
    fn a_torn_or_newer_line_spoils_no_other() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(FINISHED), "{\"version\":2}\n{\"version\":1,\"na").unwrap();
        add_finished(dir.path(), &[interval(1, 1.0)]).unwrap();
        let history = read(dir.path()).unwrap().unwrap();
        assert_eq!((history.intervals, history.skipped_lines), (vec![interval(1, 1.0)], 2));
    }

    #[test]
    fn an_interval_that_was_saved_several_times_counts_once() {
        let dir = tempfile::tempdir().unwrap();
        save_running(dir.path(), &[interval(1, 5.0)]).unwrap();
        add_finished(dir.path(), &[interval(1, 9.0), interval(1, 5.0)]).unwrap();
        assert_eq!(read(dir.path()).unwrap().unwrap().intervals, [interval(1, 9.0)]);
    }

    #[test]
    fn a_link_under_a_files_name_is_not_written_through() {
        let dir = tempfile::tempdir().unwrap();
        let target = dir.path().join("target");
        for name in [FINISHED, RUNNING, ".usage.draft"] {
            std::os::unix::fs::symlink(&target, dir.path().join(name)).unwrap();
        }
        assert!(add_finished(dir.path(), &[interval(1, 1.0)]).is_err());
        save_running(dir.path(), &[interval(1, 1.0)]).unwrap();
        assert!(!target.exists());
    }
}
