//! Keeps gpu-check's sections on the operating commands working between visits to a real GPU.

use super::*;
use gpufrac_tests::{product_dir, repository};

#[test]
#[ignore = "needs Python 3.10 or later"]
fn the_operating_sections_run_on_the_simulator() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut check = Command::new(repository().join("scripts/gpu-check"));
    check.args(["--simulate", "--only", "doctor,advise,daemon,profile,hardware", "--built"]);
    let finished = Process::run(check.arg(product_dir()).arg("--report").arg(file.path()));
    let report = std::fs::read_to_string(file.path()).unwrap();
    // Verdicts on time need a quiet machine.
    for case in [
        "doctor, quota",
        "advise, peak",
        "run, admitted and placed",
        "run, refused",
        "set, quota",
        "watching, metrics",
        "1g.10gb, memory",
        "mig profiles",
        "gpufrac power",
    ] {
        assert!(report.contains(&format!("{case} | passed |")), "{case}\n{report}\n{finished:?}");
    }
    assert!(!report.contains("the check itself failed"), "{report}");
}
