//! The grants that were made through the API, on disk.
//!
//! Jobs have a file of their own: they end with the machine, so `run` need not wait for the disk.

use crate::GrantRecord;
use anyhow::{Context, Result, anyhow, ensure};
use gpufrac_api::{Kind, abbreviate};
use gpufrac_host::files::{self, Durability};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

/// Rises when an older daemon would misread the files.
const VERSION: u32 = 1;
const GRANTS: &str = "grants.json";
const JOBS: &str = "jobs.json";

#[derive(Serialize, Deserialize)]
struct Contents<T> {
    version: u32,
    grants: T,
}

pub struct Store {
    pub dir: PathBuf,
}

impl Store {
    pub fn load(&self, log: fn(&str)) -> Result<Vec<GrantRecord>> {
        let (grants, jobs) = (self.dir.join(GRANTS), self.dir.join(JOBS));
        let mut records = read(&grants).with_context(|| {
            format!("cannot read {grants:?} (repair it, or move it away to drop its grants)")
        })?;
        // A power cut may damage it, and leaves no job running.
        match read(&jobs) {
            Ok(jobs) => records.extend(jobs),
            Err(error) => log(&format!("cannot read {jobs:?}, so its jobs are dropped: {error:#}")),
        }
        Ok(records)
    }

    /// Saves those of `records` that are of `kind`.
    pub fn save(&self, records: &[GrantRecord], kind: Kind) -> Result<()> {
        let grants: Vec<_> = records.iter().filter(|record| record.kind == kind).collect();
        let contents = Contents { version: VERSION, grants };
        let (file, durability, json) = match kind {
            Kind::Job => (JOBS, Durability::Daemon, serde_json::to_vec(&contents)?),
            _ => (GRANTS, Durability::PowerCut, serde_json::to_vec_pretty(&contents)?),
        };
        let path = self.dir.join(file);
        files::replace(&path, &json, durability).with_context(|| format!("cannot write {path:?}"))
    }
}

fn read(path: &Path) -> Result<Vec<GrantRecord>> {
    let text = match fs::read_to_string(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        text => text?,
    };
    let text = text.trim_start_matches('\u{feff}');
    let unreadable = |error| anyhow!(abbreviate(error));
    let Contents::<Option<serde::de::IgnoredAny>> { version, .. } =
        serde_json::from_str(text).map_err(unreadable)?;
    ensure!(version == VERSION, "it is of version {version}, and this gpufrac reads {VERSION}");
    let Contents::<Vec<_>> { grants, .. } = serde_json::from_str(text).map_err(unreadable)?;
    check(&grants).map(|()| grants)
}

/// People repair the file by hand.
fn check(records: &[GrantRecord]) -> Result<()> {
    let mut names = BTreeSet::new();
    for GrantRecord { name, gpus, .. } in records {
        let (name, mut uuids) = (&name.0, BTreeSet::new());
        ensure!(names.insert(name), "tenant {name} is there twice");
        for grant in gpus {
            let gpu = grant.gpu.0;
            ensure!(uuids.insert(gpu), "tenant {name} has {gpu} twice");
            ensure!(grant.limits().has_amount(), "tenant {name} has no amount on {gpu}");
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpufrac_policy::{Bytes, Priority};

    /// Machines hold files like this one, so it must always read.
    const VERSION_1: &str = r#"{
  "version": 1,
  "grants": [
    {
      "name": "chat",
      "kind": "set",
      "owner_uid": null,
      "creator_uid": 1000,
      "labels": {
        "pod": "web-0"
      },
      "gpus": [
        {
          "gpu": "GPU-01010101-0101-0101-0101-010101010101",
          "memory": "4294967296",
          "compute": "0.333333333",
          "compute_limit": "0.5",
          "priority": "high",
          "mode": null
        }
      ]
    }
  ]
}"#;

    fn store_with(file: &str, text: &str) -> (Store, tempfile::TempDir) {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(file), text).unwrap();
        (Store { dir: dir.path().into() }, dir)
    }

    #[test]
    fn version_1_reads_and_is_written_back_the_same() {
        let (store, dir) = store_with(GRANTS, VERSION_1);
        let records = store.load(|_| {}).unwrap();
        let limits = records[0].gpus[0].limits();
        assert_eq!(limits.quota(Bytes(0)).unwrap().value, Bytes(4 << 30));
        assert_eq!((limits.share(), limits.priority()), ("1/3".parse().ok(), Priority::High));
        fs::remove_file(dir.path().join(GRANTS)).unwrap();
        store.save(&records, Kind::Set).unwrap();
        assert_eq!(fs::read_to_string(dir.path().join(GRANTS)).unwrap(), VERSION_1);
    }

    #[test]
    fn version_1_jobs_read() {
        let jobs = r#"{"version":1,"grants":[{"name":"j","kind":"job","owner_uid":7,"creator_uid":7,
            "labels":{},"gpus":[],"trees":[{"uid":7,"pid":8,"started":9,"mark":null}],
            "waiting":{"memory":"0.5","count":2,"wait":true}}]}"#;
        let job = store_with(JOBS, jobs).0.load(|_| {}).unwrap().remove(0);
        assert_eq!((job.trees[0].pid, job.waiting.unwrap().count), (8, Some(2)));
    }

    #[test]
    fn grants_that_cannot_be_read_are_never_dropped_in_silence() {
        let error = |text| format!("{:#}", store_with(GRANTS, text).0.load(|_| {}).unwrap_err());
        assert!(error(r#"{"version":2,"other":[]}"#).contains("of version 2"));
        assert!(error(&VERSION_1[..90]).contains("repair it"));
    }

    #[test]
    fn a_slip_in_a_repair_lifts_no_limit() {
        let error =
            |text: String| format!("{:#}", store_with(GRANTS, &text).0.load(|_| {}).unwrap_err());
        assert!(error(VERSION_1.replace("memory", "memroy")).contains("missing field `memory`"));
        assert!(
            error(VERSION_1.replace("owner_uid", "owner")).contains("missing field `owner_uid`")
        );
        let nulled = ["\"4294967296\"", "\"0.333333333\"", "\"0.5\""];
        let nulled = nulled.iter().fold(VERSION_1.to_owned(), |text, it| text.replace(it, "null"));
        assert!(error(nulled).contains("tenant chat has no amount on GPU-0101"));
    }
}
