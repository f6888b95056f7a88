//! A real table, sampled on a made-up clock.

use super::*;
use gpufrac_policy::{Declaration, Grant, Grants, Limits, Source, Sourced, TenantName};
use gpufrac_table::{Folder, Member, current_uid};

const GPU: GpuUuid = GpuUuid([7; 16]);
const GIB: u64 = 1 << 30;

/// One process that holds 1 GiB of its quota of 8.
struct Notebook {
    member: Member,
    folder: Folder,
    grants: Grants,
    tracker: Tracker,
    _dir: tempfile::TempDir,
}

impl Notebook {
    fn new(quota_source: Source) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let (folder, name) = (Folder::locate(Some(dir.path())), TenantName::lossy("notebook"));
        let memory_bytes = Some(Sourced::new(Bytes(8 * GIB), quota_source));
        let limits = Limits { memory_bytes, ..Limits::default() };
        let grant = Grant { name: name.clone(), gpu: GPU, owner_uid: None, limits };
        let entries = Vec::from_iter((quota_source == Source::Grant).then_some(grant));
        let process = Declaration::new(TenantKey(1), name, current_uid(), 7);
        let process = Declaration { is_named: true, limits, ..process };
        let member = Member::join(&folder, GPU, Bytes(80 * GIB), process).unwrap();
        member.reserve(Bytes(GIB)).unwrap();
        let grants = Grants { entries, ..Grants::default() };
        Self { member, folder, grants, tracker: Tracker::new(true), _dir: dir }
    }

    /// Takes a sample at that second, 2 s after the last. Returns the intervals that end.
    fn sample(&mut self, second: u64, idle_seconds: Option<u64>) -> Vec<Interval> {
        let mut table = self.folder.snapshot(GPU, None, &self.grants, None).unwrap();
        table.tenants[0].idle = idle_seconds.map(Duration::from_secs);
        let now = SampleTime { unix_ms: second * 1000, elapsed_seconds: 2.0 };
        self.tracker.record(
            GPU,
            Some(&table),
            self.folder.counters(GPU).unwrap(),
            &BTreeMap::new(),
            now,
        )
    }

    fn running(&self) -> Interval {
        self.tracker.running().next().unwrap().clone()
    }
}

#[test]
fn each_hour_of_a_stay_has_its_own_time_and_peak() {
    let mut notebook = Notebook::new(Source::Grant);
    notebook.member.reserve(Bytes(5 * GIB)).unwrap();
    notebook.member.release(Bytes(5 * GIB));
    let samples = (3590..7210).step_by(2);
    let mut hours: Vec<_> = samples.flat_map(|second| notebook.sample(second, None)).collect();
    hours.push(notebook.running());
    let summary = |it: &Interval| {
        (it.first_seen_ms / 1000, it.last_seen_ms / 1000, it.seconds, it.peak_bytes / GIB)
    };
    assert_eq!(
        hours.iter().map(summary).collect::<Vec<_>>(),
        [(3590, 3598, 10.0, 6), (3600, 7198, 3600.0, 1), (7200, 7208, 10.0, 1)]
    );
    assert!(hours.iter().all(|it| it.stay_began_ms() == 3_590_000 && it.idle_seconds.is_none()));
}

#[test]
fn a_resumed_stay_is_not_spread_over_the_hours_without_a_daemon() {
    let mut notebook = Notebook::new(Source::Grant);
    notebook.sample(10, None);
    let saved = notebook.running();
    notebook.tracker = Tracker::default();
    notebook.tracker.resume(saved.clone());
    assert_eq!(notebook.sample(100_000, None), [saved]);
    let next = notebook.running();
    assert_eq!((next.first_seen_ms, next.stay_began_ms()), (100_000_000, 10_000));
}

#[test]
fn only_a_long_pause_is_idle_and_it_costs_what_others_cannot_use() {
    for (source, gib) in [(Source::Grant, 8), (Source::Environment, 1)] {
        let mut notebook = Notebook::new(source);
        let pauses = [4, 4, IDLE_AFTER.as_secs(), IDLE_AFTER.as_secs() + 100, 4];
        let idle_times = pauses.into_iter().flat_map(|pause| (0..=pause).step_by(2));
        for (idle, second) in idle_times.zip((0..).step_by(2)) {
            notebook.sample(second, Some(idle));
        }
        let Interval { idle_seconds, idle_byte_seconds, .. } = notebook.running();
        assert_eq!((idle_seconds, idle_byte_seconds), (Some(100.0), (100 * gib * GIB) as f64));
    }
}
