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
/// About 12,000 intervals.
const FULL_BYTES: u64 = 4 << 20;

/// Fields may be added to an [`Interval`]; one that changes meaning raises this.
pub const VERSION: u32 = 1;

/// One tenant on one GPU, from its first process's arrival to its last one's exit.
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
}

#[derive(Debug, Default)]
pub struct History {
    /// The oldest first. Those that go on are as of their last saving.
    pub intervals: Vec<Interval>,
    /// Lines that are damaged, or of another version.
    pub skipped_lines: usize,
}

/// `None` if no daemon has kept a record in `dir`.
pub fn read(dir: &Path) -> Result<Option<History>> {
    let (mut intervals, mut skipped_lines, mut exists) = (BTreeMap::<_, Interval>::new(), 0, false);
    // In the order in which an interval moves, so that one that moves meanwhile is seen.
    for name in [RUNNING, FINISHED, OLDER] {
        let Some(found) = read_file(&dir.join(name))? else { continue };
        (exists, skipped_lines) = (true, skipped_lines + found.skipped_lines);
        for interval in found.intervals {
            // An interval can be in two files, or twice in one after a crash.
            let key = (interval.first_seen_ms, interval.gpu.clone(), interval.id.clone());
            if intervals.get(&key).is_none_or(|known| known.seconds < interval.seconds) {
                intervals.insert(key, interval);
            }
        }
    }
    Ok(exists.then(|| History { intervals: intervals.into_values().collect(), skipped_lines }))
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
    let path = dir.join(FINISHED);
    if append(&path, intervals)?.metadata()?.len() >= FULL_BYTES {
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
            seconds,
            ..Interval::default()
        }
    }

    #[test]
    fn the_record_is_bounded_and_keeps_the_newest() {
        let dir = tempfile::tempdir().unwrap();
        for batch in 0..40 {
            let intervals: Vec<_> =
                (0..1000).map(|index| interval(batch * 1000 + index, 1.0)).collect();
            add_finished(dir.path(), &intervals).unwrap();
        }
        let files = fs::read_dir(&dir).unwrap();
        let size: u64 = files.map(|file| file.unwrap().metadata().unwrap().len()).sum();
        assert!((FULL_BYTES..2 * FULL_BYTES + (1 << 19)).contains(&size), "{size}");
        let kept = read(dir.path()).unwrap().unwrap().intervals;
        let newest = 40_000 - kept.len() as u64..40_000;
        assert!(
            kept.len() < 30_000 && kept.iter().map(|interval| interval.first_seen_ms).eq(newest)
        );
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
