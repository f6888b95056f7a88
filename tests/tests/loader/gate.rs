//! The trampolines through which calls pass the gate. They are assembly, written for each architecture.

use super::*;

#[test]
fn arguments_on_the_stack_and_in_float_registers_pass_the_gate_whole() {
    let rig = Rig::default();
    let driver = library(&rig, "arguments", &["-DDRIVER"]);
    let program = rig.compile("loader/arguments", &[]);
    for settings in ["SWAP=on", QUOTA, ""] {
        let mut command = rig.tenant(&program, settings);
        command.env("LD_PRELOAD", std::env::join_paths([shim(), driver.clone()]).unwrap());
        let expected = "1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16\n17 0.5 0.25\n7 8\n".repeat(2);
        assert_eq!(Process::run(&mut command).succeeded().stdout, expected, "{settings}");
    }
}

#[test]
fn launches_pass_the_gate_with_their_stream_and_parameters() {
    let rig = Rig::default();
    let mut command = rig.tenant(rig.compile("loader/launches", &["-lcuda"]), "SWAP=on");
    let process = Process::start(&mut command);
    let pid = process.pid();
    process.finish().succeeded();
    let usage = rig.machine.record().process(pid, 0);
    assert_eq!(usage.kernels, 2000);
    assert!(usage.busy_ns >= 2000 * 20_000, "{usage:?}");
}
