//! Every setting, from the environment and the file to what a program sees.

mod api;
mod file;
mod table;
mod variables;

use gpufrac_sim::Spec;
use gpufrac_tests::{Process, Rig};
use std::path::PathBuf;
use std::process::Command;

/// A machine with two GPUs of 10,000 MiB and contexts of 500, and `programs/probe.c`.
struct Lab {
    rig: Rig,
    probe: PathBuf,
}

impl Lab {
    fn new() -> Self {
        let rig = Rig::new(&Spec {
            gpus: 2,
            memory_bytes: 10_000 << 20,
            context_bytes: 500 << 20,
            context_unlisted_bytes: 0,
            ..Spec::default()
        });
        Self { probe: rig.compile("probe", &["-lcuda"]), rig }
    }

    fn command(&self, settings: &str) -> Command {
        self.rig.tenant(&self.probe, settings)
    }

    #[track_caller]
    fn open(&self, settings: &str) -> Process {
        open(&mut self.command(settings))
    }

    /// What the card has lost to `process`, by the simulator's record.
    fn held_mib(&self, process: &Process, gpu: usize) -> u64 {
        self.rig.machine.record().process(process.pid(), gpu).bytes >> 20
    }
}

#[track_caller]
fn init(command: &mut Command) -> Process {
    let mut process = Process::start(command);
    expect(&mut process, &[("init", "0")]);
    process
}

/// A probe with a context on its first GPU.
#[track_caller]
fn open(command: &mut Command) -> Process {
    let mut process = init(command);
    expect(&mut process, &[("open 0", "0")]);
    process
}

#[track_caller]
fn expect(process: &mut Process, steps: &[(&str, &str)]) {
    for (request, answer) in steps {
        assert_eq!(process.ask(request), *answer, "{request}\n{}", process.stderr());
    }
}

/// Checks some of the `name=value` words in what `gpufrac_query` says about the first GPU.
#[track_caller]
fn expect_info(process: &mut Process, wanted: &str) {
    let info = process.ask("query 0");
    assert!(wanted.split(' ').all(|word| info.split(' ').any(|found| found == word)), "{info}");
}

#[track_caller]
fn assert_one_line(stderr: &str, parts: &[&str]) {
    assert!(stderr.starts_with("gpufrac: ") && stderr.lines().count() == 1, "{stderr:?}");
    assert!(parts.iter().all(|part| stderr.contains(part)), "{stderr:?} lacks one of {parts:?}");
}

/// `cuInit` fails every time, a program that carries on gets no memory, and one line says why.
#[track_caller]
fn assert_cannot_start(command: &mut Command, parts: &[&str]) {
    let mut process = Process::start(command);
    for request in ["init", "init", "open 0", "alloc 1"] {
        assert_ne!(process.ask(request), "0", "{request} worked despite {parts:?}");
    }
    assert_one_line(&process.finish().succeeded().stderr, parts);
}
