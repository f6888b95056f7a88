//! `run` warns about programs that won't load the shim.

use super::*;
use gpufrac_tests::{Rig, gpufrac};
use std::path::Path;

/// `program` is given by name, to be found on the path.
fn warning(rig: &Rig, program: &Path) -> String {
    let mut command = rig.bare(gpufrac());
    command.args(["run", "--fraction", "0.2"]).arg(program.file_name().unwrap());
    Process::run(command.env("PATH", program.parent().unwrap())).stderr
}

#[test]
fn a_static_or_musl_program_gets_a_warning_and_an_ordinary_one_none() {
    let rig = Rig::default();
    let warning_for = |flags: &[&str]| warning(&rig, &rig.compile("nothing", flags));
    assert_eq!(warning_for(&[]), "");
    for flag in ["-static", "-static-pie"] {
        assert!(warning_for(&[flag]).contains("is statically linked"), "{flag}");
    }
    assert!(warning_for(&["-Wl,--dynamic-linker=/none/ld-musl-x86_64.so.1"]).contains("to musl"));
}
