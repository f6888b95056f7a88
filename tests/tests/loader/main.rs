//! The shim gets between a program and its driver in every way, and disturbs nothing else.

mod coverage;
mod gate;
mod messages;
mod resolver;
mod side_effects;
mod ways;

use gpufrac_tests::{Finished, Process, Rig, shim};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

const QUOTA: &str = "MEMORY=2GiB";
/// What `reach.c` prints under that quota: a context and one of its two blocks fit.
const HELD: &str = "2048 0 2\n";

fn library(rig: &Rig, name: &str, flags: &[&str]) -> PathBuf {
    rig.compile(&format!("loader/{name}"), &[&["-shared", "-fPIC"], flags].concat())
}

fn linked_program(rig: &Rig) -> PathBuf {
    rig.compile("loader/reach", &["-DLINKED", "-lcuda"])
}

/// A copy of a simulated library in a folder of its own, with `odd` as its file name and soname.
fn renamed(rig: &Rig, soname: &str, odd: &str) -> PathBuf {
    let mut bytes = fs::read(rig.driver_dir().join(soname)).unwrap();
    let start = bytes.windows(soname.len()).position(|text| text == soname.as_bytes()).unwrap();
    bytes[start..][..=odd.len()].copy_from_slice(format!("{odd}\0").as_bytes());
    let path = tempfile::tempdir_in(rig.dir()).unwrap().keep().join(odd);
    fs::write(&path, bytes).unwrap();
    path
}

/// Compiles `name` against the library at `path`, which the result then finds by itself.
fn linked_to(rig: &Rig, name: &str, path: &Path, flags: &[&str]) -> PathBuf {
    let search = format!("-Wl,--no-as-needed,-rpath,{}", path.parent().unwrap().display());
    rig.compile(&format!("loader/{name}"), &[flags, &[&search, path.to_str().unwrap()]].concat())
}

/// Puts a library that changes a few of its functions in place of the simulated `soname`.
fn overlay(rig: &Rig, soname: &str, name: &str, flags: &[&str]) {
    let inner = renamed(rig, soname, "libinner.so");
    let named = format!("-Wl,-soname,{soname}");
    let outer = linked_to(rig, name, &inner, &[&["-shared", "-fPIC", &named], flags].concat());
    fs::rename(outer, rig.driver_dir().join(soname)).unwrap();
}

/// `LD_PRELOAD` with `library` on each side of the shim.
fn on_both_sides(library: &Path) -> [String; 2] {
    let (library, shim) = (library.display(), shim().display().to_string());
    [format!("{library} {shim}"), format!("{shim} {library}")]
}

/// Runs `reach.c`, and checks by the simulator's record that it got one block and no more.
#[track_caller]
fn assert_quota_holds(rig: &Rig, command: &mut Command) -> Finished {
    let process = Process::start(command);
    let pid = process.pid();
    let finished = process.finish().succeeded();
    assert!(finished.stdout.ends_with(HELD), "{finished:?}");
    let peak_bytes = rig.machine.record().process(pid, 0).peak_bytes;
    assert!((1 << 30..=2 << 30).contains(&peak_bytes), "it held {peak_bytes} bytes");
    finished
}
