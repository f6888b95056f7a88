//! The shim's lines on stderr never harm the program.

use super::*;

#[test]
fn a_message_raises_no_signal_and_leaves_the_programs_own_alone() {
    let rig = Rig::default();
    let program = rig.compile("loader/bad_stderr", &["-lcuda"]);
    for fault in ["pipe", "file", "terminal"] {
        for pending in ["none", "thread", "process"] {
            let finished = Process::run(rig.tenant(&program, QUOTA).args([fault, pending]));
            assert!(finished.status.success(), "{fault}, {pending}: {finished:?}");
        }
    }
}
