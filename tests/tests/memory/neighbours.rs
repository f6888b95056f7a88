//! A neighbour frees memory during a call that is measured by what the card loses.

use crate::{GIB, MIB};
use gpufrac_sim::Fault;
use gpufrac_tests::Process;
use gpufrac_tests::shell::{Lab, Shell, assert_close, numbers};
use std::io::Write;
use std::process::Command;

const PAGE: u64 = 2 * MIB;
const SETTINGS: &str = "MEMORY=2GiB TENANT=a";

/// The module is read from a pipe, which keeps the driver inside the call while `meanwhile` runs.
fn load_module(lab: &Lab, shell: &mut Shell, meanwhile: impl FnOnce()) {
    let folder = tempfile::tempdir_in(lab.rig.dir()).unwrap();
    let path = folder.path().join("module.ptx");
    Process::run(Command::new("mkfifo").arg(&path)).succeeded();
    shell.process.send(&format!("cuModuleLoad [0] '{}", path.display()));
    let mut pipe = std::fs::File::options().write(true).open(path).unwrap();
    meanwhile();
    pipe.write_all(b".version 7.0 .entry idle{}").unwrap();
    drop(pipe);
    assert_eq!(numbers(&shell.process.line())[0], 0);
}

fn fill(shell: &mut Shell) {
    for pages in (0..10).rev().map(|power| 1 << power) {
        while shell.take("plain", pages * PAGE).is_ok() {}
    }
}

#[test]
fn a_page_that_a_neighbours_free_hides_is_kept_from_siblings() {
    for (freed_bytes, nvml_failures) in [(PAGE, 0), (100 * MIB, 1)] {
        let lab = Lab::default();
        let mut neighbour = lab.tenant("MEMORY=1GiB");
        let piece = neighbour.hold("plain", freed_bytes);
        let [mut sibling, mut shell] = [(); 2].map(|()| lab.tenant(SETTINGS));
        let before_bytes = shell.true_use();
        load_module(&lab, &mut shell, || {
            neighbour.give(&piece);
            let function = "nvmlDeviceGetComputeRunningProcesses";
            lab.rig.machine.inject(Fault::calls(function, 999, nvml_failures));
        });
        assert_eq!(shell.true_use(), before_bytes + PAGE);
        fill(&mut sibling);
        let true_use = shell.true_use() + sibling.true_use();
        assert!((2 * GIB - 2 * PAGE..=2 * GIB).contains(&true_use), "{freed_bytes}: {true_use}");
    }
}

#[test]
fn a_page_kept_in_doubt_is_neither_shown_to_its_process_nor_refused_to_it() {
    let lab = Lab::default();
    let _neighbour = lab.tenant("MEMORY=1GiB");
    let mut shell = lab.tenant(SETTINGS);
    load_module(&lab, &mut shell, || ());
    // These fit in the first one's page, so the card loses nothing to them.
    load_module(&lab, &mut shell, || ());
    assert_close(shell.charged(), shell.true_use());
    load_module(&lab, &mut shell, || ());
    fill(&mut shell);
    assert!(2 * GIB - shell.true_use() < PAGE, "{}", shell.true_use());
}
