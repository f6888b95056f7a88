//! Filling a quota by every path.

use crate::{GIB, MIB, OUT_OF_MEMORY};
use gpufrac_sim::Spec;
use gpufrac_tests::shell::Lab;
use gpufrac_tests::{Process, Rig};
use std::path::Path;

const QUOTA: u64 = 4 * GIB;
/// Pools and the graph cache grow by this much at a time.
const STEP: u64 = 32 * MIB;
const PAGE: u64 = 2 * MIB;

fn paths(rig: &Rig, program: &Path) -> Vec<String> {
    let listed = Process::run(&mut rig.bare(program)).succeeded().stdout;
    let paths: Vec<_> = listed.lines().map(String::from).collect();
    assert!(paths.len() >= 17, "{listed}");
    paths
}

/// `slack` is how much more than one request may be left unused.
fn fill_by_every_path(spec: &Spec, sizes: &[u64], slack: u64) {
    let rig = Rig::new(spec);
    let program = rig.compile("fill_quota", &["-lcuda"]);
    for path in paths(&rig, &program) {
        let mut command = rig.tenant(&program, "MEMORY=4GiB");
        let mut process = Process::start(command.arg(&path).args(sizes.iter().map(u64::to_string)));
        let line = process.line();
        let true_use = rig.machine.record().process(process.pid(), 0).bytes;
        let case = format!("{path} {sizes:?}: {line}, true use {} MiB", true_use / MIB);
        assert!(line.starts_with("status=2 "), "{case}");
        assert!(true_use <= QUOTA, "{case}");

        let refused: u64 = line.rsplit('=').next().unwrap().parse().unwrap();
        let cost = match path.as_str() {
            "graph" => refused.next_multiple_of(STEP),
            _ if path.starts_with("pool") => refused.next_multiple_of(STEP),
            // Sides are rounded up, and then padded to whole tiles.
            "array" | "array-3d" | "mipmap" => (refused + refused / 4).next_multiple_of(PAGE),
            _ => refused.next_multiple_of(PAGE),
        };
        assert!(true_use + cost + slack > QUOTA, "{case}");
        assert_eq!(process.finish().succeeded().stderr.lines().count(), 1, "{case}");
    }
}

#[test]
fn large_blocks() {
    fill_by_every_path(&Spec::default(), &[256 * MIB], MIB);
}

#[test]
fn blocks_just_over_a_whole_number_of_pages() {
    fill_by_every_path(&Spec::default(), &[8 * MIB + 1, 32 * MIB + 512], MIB);
}

#[test]
fn blocks_of_every_size() {
    let sizes = [700_000, 1, 100 * MIB + 12_345, MIB, 300_000, MIB + 1, 513, 9 * MIB];
    fill_by_every_path(&Spec::default(), &sizes, MIB);
}

#[test]
fn a_smaller_context_that_nvml_lists_in_full() {
    let spec = Spec { context_bytes: 300 * MIB, context_unlisted_bytes: 0, ..Spec::default() };
    fill_by_every_path(&spec, &[64 * MIB], 0);
}

#[test]
fn nvml_gives_the_hosts_pids() {
    let spec = Spec { nvml_foreign_pids: true, ..Spec::default() };
    fill_by_every_path(&spec, &[100 * MIB, 700_000], MIB);
}

#[test]
fn nvml_cannot_report_memory() {
    let spec = Spec { nvml_memory_unsupported: true, ..Spec::default() };
    fill_by_every_path(&spec, &[100 * MIB, 700_000], MIB);
}

#[test]
fn small_blocks_fill_every_page_that_the_quota_pays_for() {
    let rig = Rig::default();
    let program = rig.compile("fill_quota", &["-lcuda"]);
    for (bytes, per_page) in [(700_000_u64, 2), (300_000, 6), (MIB, 2), (65_536, 32)] {
        let mut command = rig.tenant(&program, "MEMORY=4GiB");
        let mut process = Process::start(command.args(["plain", &bytes.to_string()]));
        let pages = (QUOTA - Spec::default().context_bytes) / PAGE;
        let expected = format!("status=2 granted={} ", pages * per_page * bytes);
        let line = process.line();
        assert!(line.starts_with(&expected), "{line}, not {expected}");
        assert!(rig.machine.record().process(process.pid(), 0).peak_bytes <= QUOTA);
    }
}

#[test]
fn a_refusal_changes_nothing_and_a_retry_after_a_free_succeeds() {
    let lab = Lab::default();
    let paths = paths(&lab.rig, &lab.rig.compile("fill_quota", &["-lcuda"]));
    for path in paths {
        let mut shell = lab.tenant("MEMORY=2GiB");
        let ballast = shell.hold("plain", 1200 * MIB);
        let before = (shell.free(), shell.true_use());
        assert_eq!(shell.refusal(&path, 600 * MIB), OUT_OF_MEMORY, "{path}");
        assert_eq!((shell.free(), shell.true_use()), before, "{path}");

        shell.give(&ballast);
        let before = (shell.free(), shell.true_use());
        let piece = shell.hold(&path, 600 * MIB);
        shell.assert_exact();
        shell.give(&piece);
        assert_eq!((shell.free(), shell.true_use()), before, "{path}");
    }
}
