//! Keeps scripts/gpu-check working between visits to a real GPU.

use gpufrac_tests::{Process, product_dir, repository};
use std::fs;
use std::path::Path;
use std::process::Command;

fn has_python() -> bool {
    let check = Command::new("python3")
        .args(["-c", "import sys; assert sys.version_info >= (3, 10)"])
        .output();
    let found = check.is_ok_and(|output| output.status.success());
    if !found {
        eprintln!("skipped: needs Python 3.10 or later");
    }
    found
}

fn gpu_check(built: &Path) -> Command {
    let mut command = Command::new(repository().join("scripts/gpu-check"));
    command.arg("--built").arg(built);
    command
}

/// Runs on the simulator with no site packages, so with no framework, and gives the report.
fn simulate(dir: &Path, arguments: &[&str]) -> String {
    simulate_with(Command::new("python3"), dir, arguments)
}

fn simulate_with(mut check: Command, dir: &Path, arguments: &[&str]) -> String {
    check.arg("-S").arg(repository().join("scripts/gpu-check")).arg("--built").arg(product_dir());
    let finished = Process::run(check.arg("--simulate").args(arguments).current_dir(dir));
    let report = fs::read_to_string(dir.join("gpu-check.md")).unwrap();
    assert!(!report.contains("the check itself failed"), "{report}");
    assert_eq!(finished.status.success(), !report.contains("| FAILED |"), "{finished:?}");
    report
}

/// Packs a bundle, runs it with `arguments`, and expects each of `rows` in its report.
fn assert_bundle_reports(arguments: &[&str], rows: &[&str]) {
    if !has_python() {
        return;
    }
    let dir = tempfile::tempdir().unwrap();
    let archive = dir.path().join("bundle.tar.gz");
    Process::run(gpu_check(product_dir()).arg("--pack").arg(&archive)).succeeded();
    assert!(archive.metadata().unwrap().len() < 40 << 20);
    Process::run(Command::new("tar").arg("xzf").arg(&archive).current_dir(&dir)).succeeded();

    let mut bundled = Command::new(dir.path().join("gpu-check/gpu-check"));
    let finished = Process::run(bundled.arg("--simulate").args(arguments).current_dir(&dir));
    let report = fs::read_to_string(dir.path().join("gpu-check.md")).unwrap();
    for expected in rows {
        assert!(report.contains(expected), "no {expected:?} in\n{report}\n{}", finished.stderr);
    }
    assert!(!report.contains("the check itself failed"), "{report}");
    assert_eq!(finished.status.success(), !report.contains("| FAILED |"));
}

#[test]
fn a_bundle_runs_on_its_own() {
    let rows = [
        "SIMULATED GPU",
        "| fill by plain | passed |",
        "| fill by vmm | passed |",
        "| kill -9 | passed |",
        "| torch | unproven | needs a real GPU |",
    ];
    assert_bundle_reports(&["--only", "memory,pytorch"], &rows);
}

#[test]
#[ignore = "these sections measure for 20 s, whatever --seconds says"]
fn a_bundle_measures_the_driver_a_framework_and_a_benchmark_row() {
    // Verdicts on speed need a quiet machine, so only their presence is checked.
    let rows = [
        "| memory of a context | measured | 526.81 MiB |",
        "| defaults, sees its quota | passed |",
        "| defaults, out of memory | passed | MemoryError",
        "| defaults, recovers | passed |",
        "of its speed with no shim |",
        "of their speed alone",
        "| borrow |",
    ];
    assert_bundle_reports(&["--only", "timings,ctypes,bench", "--rows", "borrow"], &rows);
}

/// Runs `section` with a shim that does nothing, and expects each of `cases` to fail.
fn assert_idle_shim_fails(section: &str, cases: &[&str]) {
    if !has_python() {
        return;
    }
    let rig = gpufrac_tests::Rig::default();
    let files = ["gpufrac", gpufrac_sim::CUDA_LIBRARY, gpufrac_sim::NVML_LIBRARY];
    let mut copy = Command::new("cp");
    Process::run(copy.args(files).arg(rig.dir()).current_dir(product_dir())).succeeded();
    let idle_shim = rig.compile("bench/idle_shim", &["-shared", "-fPIC"]);
    fs::rename(idle_shim, rig.dir().join("libgpufrac.so")).unwrap();
    let report = rig.dir().join("report.md");
    let mut check = gpu_check(rig.dir());
    check.args(["--simulate", "--only", section, "--seconds", "0.3", "--report"]);
    let finished = Process::run(check.arg(&report));
    assert_eq!(finished.status.code(), Some(1), "{finished:?}");
    let report = fs::read_to_string(report).unwrap();
    for case in cases {
        assert!(report.contains(&format!("{case} | FAILED |")), "{report}");
    }
}

#[test]
fn a_shim_that_does_nothing_is_found_out() {
    assert_idle_shim_fails("stand-in", &["a hog at 0.8", "limit holds"]);
}

#[test]
#[ignore = "this section measures for 12 s, whatever --seconds says"]
fn a_shim_that_does_nothing_is_found_out_by_a_framework() {
    assert_idle_shim_fails("ctypes", &["sees its quota", "out of memory", "three processes"]);
}

#[test]
fn a_model_is_judged_in_every_setting_and_leaves_an_anonymous_trace() {
    if !has_python() {
        return;
    }
    let dir = tempfile::tempdir().unwrap();
    let sections = "decoder,autotune,together,stand-in,stand-ins";
    let report = simulate(dir.path(), &["--only", sections, "--seconds", "0.2"]);
    // Verdicts on speed need a quiet machine, so only their presence is checked.
    for expected in [
        "| decoder | unproven | not installed: torch, transformers |",
        "| autotune | unproven | not installed: jax |",
        "| decoder + resnet + compile | unproven | not installed:",
        "| stand-in, trace | measured | gpu-check-stand-in.json.gz,",
        "| stand-in, alone with a share |",
        "| stand-in, beside a hog at 0.8 |",
        "| stand-in, the hog at 0.2 |",
        "(≥ 0.190); no shim: ",
        "| stand-in, GPU busy |",
        "| stand-in, warms up under a limit | passed |",
        "| stand-in, a 0.3 limit is reached |",
        "| stand-in, a 0.3 limit holds |",
        "| stand-in, quiet under a limit | passed |",
        "| stand-in + stand-in + stand-in, stand-in at 0.5 |",
    ] {
        assert!(report.contains(expected), "no {expected:?} in\n{report}");
    }

    let mut unzip = Command::new("gzip");
    unzip.arg("-dc").arg(dir.path().join("gpu-check-stand-in.json.gz"));
    let text = Process::run(&mut unzip).succeeded().stdout;
    assert!(!text.contains('/') && !text.contains("host_name"), "{text}");
    let trace: serde_json::Value = serde_json::from_str(&text).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    assert_eq!(events[0]["ts"], 0.0);
    let correlations = |key: &str, value: &str| -> Vec<_> {
        let matching = events.iter().filter(|event| event[key] == value);
        matching.map(|event| event["args"]["correlation"].as_u64().unwrap()).collect()
    };
    assert_eq!(correlations("cat", "kernel").len(), 40);
    assert_eq!(correlations("cat", "kernel"), correlations("name", "cuLaunchKernel"));
    assert_eq!(correlations("name", "cuCtxSynchronize").len(), 2);
}

#[test]
fn a_hog_is_measured_beside_each_kind_of_copy() {
    if !has_python() {
        return;
    }
    let dir = tempfile::tempdir().unwrap();
    let report = simulate(dir.path(), &["--only", "copies", "--seconds", "0.1"]);
    for kind in ["host-to-device", "device-to-host", "device-to-device", "memset"] {
        let rows = report.lines().filter(|row| row.contains(&format!("beside {kind} of")));
        assert_eq!(rows.filter(|row| row.contains("GiB/s were written")).count(), 2, "{report}");
    }
}

/// Runs the section `swap`, with a quirk from programs/bench/quirks, and expects each of `rows`.
fn assert_swap_reports(quirk: Option<&str>, rows: &[&str], failures: usize) {
    if !has_python() {
        return;
    }
    let (dir, mut python) = (tempfile::tempdir().unwrap(), Command::new("python3"));
    if let Some(quirk) = quirk {
        let quirks = repository().join("tests/programs/bench/quirks");
        python.env("PYTHONPATH", quirks).env("QUIRK", quirk);
    }
    let report = simulate_with(python, dir.path(), &["--only", "swap"]);
    let mut rest = report.as_str();
    for row in rows {
        rest = rest.split_once(row).unwrap_or_else(|| panic!("no {row:?} next in\n{report}")).1;
    }
    assert_eq!(report.matches("| FAILED |").count(), failures, "{report}");
}

#[test]
#[ignore = "swaps at the driver's speed take 20 s"]
fn swapping_is_checked_from_a_bare_round_trip_up_to_two_tenants() {
    let rows = [
        "| passed | out in ",
        "| 1 GiB | passed |",
        "data intact; on the card: 1552 MiB, then 0, then 1552 |",
        "| 2 GiB | passed |",
        "| torch | unproven | needs a real GPU |",
        "| ctypes, defaults, woken by matmul | passed |",
        "| ctypes, defaults, woken by an allocation | passed |",
        "| while swapped out, NVML and cuMemGetInfo | passed |",
        "| while swapped out, fork | passed |",
        "| while swapped out, exit | passed |",
        "| two tenants of 2 GiB, the first | passed |",
        "| two tenants of 2 GiB, the second | passed |",
    ];
    assert_swap_reports(None, &rows, 0);
}

#[test]
#[ignore = "the same, and it waits 9 s for the hang"]
fn a_job_whose_call_misses_the_gate_is_reported_and_rescued() {
    let rows = [
        "| ctypes, defaults, woken by matmul | FAILED | it hung for ",
        " s, swapped out; after gpufrac swap-in, it answered |",
        "| ctypes, defaults, woken by an allocation | passed |",
        "| two tenants of 2 GiB, the second | passed |",
    ];
    assert_swap_reports(Some("ungated_launch"), &rows, 1);
}

#[test]
fn swapping_is_skipped_on_a_driver_that_cannot_checkpoint() {
    let rows = ["can't checkpoint; that needs 570 or later |", "| the rest | unproven | skipped"];
    assert_swap_reports(Some("old_driver"), &rows, 0);
}

#[test]
fn every_section_has_a_budget_under_8_minutes() {
    if !has_python() {
        return;
    }
    let list = Process::run(gpu_check(product_dir()).arg("--list")).succeeded().stdout;
    assert!(list.contains("resnet"), "{list}");
    for line in list.lines() {
        let budget_s: u32 = line.split_whitespace().nth(1).unwrap().parse().unwrap();
        // The rest is for ending a run that is stuck.
        assert!(budget_s <= 450, "{line}");
    }
}

#[test]
fn a_section_that_outlasts_its_budget_is_stopped_and_unproven() {
    if !has_python() {
        return;
    }
    let dir = tempfile::tempdir().unwrap();
    let arguments = ["--only", "copies,stand-in", "--seconds", "600", "--minutes", "0.1"];
    let report = simulate(dir.path(), &arguments);
    // On a busy machine, even the first case may have too little time to start.
    assert!(report.contains("| a hog with no shim | unproven |"), "{report}");
    assert!(report.contains("| stand-in | unproven | no time was left |"), "{report}");
}
