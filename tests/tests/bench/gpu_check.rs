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

#[test]
fn a_bundle_runs_on_its_own() {
    if !has_python() {
        return;
    }
    let dir = tempfile::tempdir().unwrap();
    let archive = dir.path().join("bundle.tar.gz");
    Process::run(gpu_check(product_dir()).arg("--pack").arg(&archive)).succeeded();
    assert!(archive.metadata().unwrap().len() < 40 << 20);
    Process::run(Command::new("tar").arg("xzf").arg(&archive).current_dir(&dir)).succeeded();

    let mut bundled = Command::new(dir.path().join("gpu-check/gpu-check"));
    bundled.args([
        "--simulate",
        "--only",
        "timings,memory,pytorch,ctypes,bench",
        "--rows",
        "borrow",
    ]);
    let finished = Process::run(bundled.current_dir(&dir));
    let report = fs::read_to_string(dir.path().join("gpu-check.md")).unwrap();
    // Verdicts on speed need a quiet machine, so only their presence is checked.
    for expected in [
        "SIMULATED GPU",
        "| memory of a context | measured | 526.81 MiB |",
        "| fill by plain | passed |",
        "| fill by vmm | passed |",
        "| kill -9 | passed |",
        "| torch | unproven | needs a real GPU |",
        "| defaults, sees its quota | passed |",
        "| defaults, out of memory | passed | MemoryError",
        "| defaults, recovers | passed |",
        "of its speed with no shim |",
        "of their speed alone",
        "| borrow |",
    ] {
        assert!(report.contains(expected), "no {expected:?} in\n{report}\n{}", finished.stderr);
    }
    assert!(!report.contains("the check itself failed"), "{report}");
    assert_eq!(finished.status.success(), !report.contains("| FAILED |"));
}

#[test]
fn a_shim_that_does_nothing_is_found_out() {
    if !has_python() {
        return;
    }
    let rig = gpufrac_tests::Rig::default();
    for name in ["gpufrac", gpufrac_sim::CUDA_LIBRARY, gpufrac_sim::NVML_LIBRARY] {
        fs::copy(product_dir().join(name), rig.dir().join(name)).unwrap();
    }
    let idle_shim = rig.compile("bench/idle_shim", &["-shared", "-fPIC"]);
    fs::copy(idle_shim, rig.dir().join("libgpufrac.so")).unwrap();
    let report = rig.dir().join("report.md");
    let mut check = gpu_check(rig.dir());
    let finished =
        Process::run(check.args(["--simulate", "--only", "ctypes", "--report"]).arg(&report));
    assert_eq!(finished.status.code(), Some(1), "{finished:?}");
    let report = fs::read_to_string(report).unwrap();
    for case in ["sees its quota", "out of memory", "three processes"] {
        assert!(report.contains(&format!("{case} | FAILED |")), "{report}");
    }
}
