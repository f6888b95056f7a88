//! What a tenant is told when others on the card are in its way.

use crate::{GIB, MIB, OUT_OF_MEMORY};
use gpufrac_sim::{Fault, Spec};
use gpufrac_tests::shell::Lab;
use gpufrac_tests::{PrivateRoot, eventually};

#[test]
fn when_the_card_is_full_one_line_says_who_holds_it() {
    let lab = Lab::default();
    let (mut neighbour, mut unmanaged) = (lab.tenant("MEMORY=50GiB TENANT=chat"), lab.bare());
    neighbour.hold("plain", 40 * GIB);
    unmanaged.hold("plain", 36 * GIB);
    let holders = format!(
        "free; tenant chat holds 40.51 GiB, process {} (memory_shell) outside gpufrac holds \
         36.51 GiB, tenant mine holds 5",
        unmanaged.pid
    );
    let paths =
        ["plain", "pitched", "array", "pool-default", "vmm", "graph", "module", "library", "stack"];
    let requests = paths.map(|path| format!("take {path} {}", 4 * GIB));
    for request in requests.iter().map(String::as_str).chain(["deep 16384"]) {
        let mut shell = lab.tenant("MEMORY=20GiB TENANT=mine");
        assert_eq!(shell.status(&format!("repeat 3 {request}")), OUT_OF_MEMORY, "{request}");
        let stderr = shell.process.stderr();
        assert!(stderr.lines().count() == 1 && stderr.contains(&holders), "{request}: {stderr}");
    }

    let free = unmanaged.free();
    unmanaged.hold("plain", free - 100 * MIB);
    let mut late = lab.start("MEMORY=20GiB");
    late.ok("cuInit 0");
    assert_eq!(late.status("cuDevicePrimaryCtxRetain [0] 0"), OUT_OF_MEMORY);
    assert!(late.process.stderr().contains("tenant chat holds"), "{}", late.process.stderr());
}

#[test]
fn the_line_sums_small_holders_and_those_that_nvml_cannot_name() {
    let lab = Lab::new(&Spec { nvml_foreign_pids: true, ..Spec::default() });
    let _crowd = [(); 8].map(|()| lab.tenant("MEMORY=1GiB"));
    let mut unmanaged = lab.bare();
    unmanaged.hold("plain", 70 * GIB);
    let mut shell = lab.tenant("MEMORY=20GiB");
    assert_eq!(shell.refusal("plain", 10 * GIB), OUT_OF_MEMORY);
    let line = shell.process.stderr();
    assert!(line.contains("was refused 10 GiB"), "{line}");
    assert!(line.contains("free; processes outside gpufrac hold 70.5"), "{line}");
    assert!(line.ends_with(", and 6 more hold 3.09 GiB\n"), "{line}");
}

#[test]
fn a_card_with_room_is_not_called_full() {
    let lab = Lab::default();
    let mut neighbour = lab.bare();
    neighbour.hold("plain", 70 * GIB);
    let mut shell = lab.tenant("MEMORY=20GiB");
    lab.rig.machine.inject(Fault::calls("cuMemAlloc", 2, 1));
    assert_eq!(shell.refusal("plain", GIB), OUT_OF_MEMORY);
    assert_eq!(shell.process.stderr(), "");
}

#[test]
fn users_with_private_folders_are_given_the_command_that_makes_their_shares_hold() {
    const FIX: &str = "run `sudo install -d -m 1777 /run/gpufrac`, and restart the jobs";
    // The users of a test's namespaces all own their processes as one, so PIDs must say nothing.
    let lab = Lab::new(&Spec { nvml_foreign_pids: true, ..Spec::default() });
    let Some(root) = PrivateRoot::new(&lab.rig) else { return };
    let start = |uid| {
        let command = lab.rig.tenant(&lab.program, "DIR= FRACTION=0.3");
        let mut shell = lab.spawn(&mut root.enter_as(uid, &command));
        shell.open(0);
        shell
    };
    let warning_of = |shell: &gpufrac_tests::shell::Shell| {
        eventually("a warning", || Some(shell.process.stderr()).filter(|it| !it.is_empty()))
    };
    let (unmanaged, alone) = (lab.bare(), start(1001));
    assert!(warning_of(&alone).ends_with("outside gpufrac, or with another GPUFRAC_DIR\n"));
    drop((unmanaged, alone));

    for shell in &[1001, 1002].map(start) {
        let warning = warning_of(shell);
        assert!(warning.lines().count() == 1 && warning.contains(FIX), "{warning}");
    }
}
