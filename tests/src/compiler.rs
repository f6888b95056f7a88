//! Compiles the tests' C programs, each once for all the tests of a suite.

use crate::repository;
use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex, OnceLock};

/// By name and flags. They are held open rather than by path, so they leave nothing on the disk.
static PROGRAMS: Mutex<BTreeMap<Vec<String>, Arc<OnceLock<File>>>> = Mutex::new(BTreeMap::new());

/// Writes a copy of `tests/programs/NAME.c`, compiled, to `output`.
pub fn compile(name: &str, flags: &[&str], driver_dir: &Path, output: &Path) {
    let key = [name].iter().chain(flags).map(ToString::to_string).collect();
    let program = Arc::clone(PROGRAMS.lock().unwrap().entry(key).or_default());
    let program = program.get_or_init(|| {
        let programs = repository().join("tests/programs");
        let compiled = Command::new(std::env::var_os("GPUFRAC_TEST_CC").unwrap_or("cc".into()))
            .args(["-std=gnu11", "-O1", "-Wall", "-Wextra", "-Werror", "-pthread", "-o"])
            .args([output, &programs.join(format!("{name}.c"))])
            .args([Path::new("-I"), &programs, Path::new("-I"), &repository().join("include")])
            .args([Path::new("-L"), driver_dir])
            .args(flags)
            .arg("-ldl")
            .output()
            .expect("the tests need a C compiler called cc");
        assert!(compiled.status.success(), "{}", String::from_utf8_lossy(&compiled.stderr));
        let program = File::open(output).unwrap();
        std::fs::remove_file(output).unwrap();
        program
    });
    // By a child, so that no other test's fork inherits the file while it is open for writing.
    let mut copy = Command::new("cp");
    copy.arg("/dev/stdin").arg(output).stdin(program.try_clone().unwrap());
    assert!(copy.status().unwrap().success(), "{copy:?}");
}
