//! Every setting, from the environment and the file to what a program sees.

mod api;
mod containers;
mod file;
mod foreign;
mod limits;
mod live;
mod lost_grants;
mod mig;
mod preload;
mod profiles;
mod table;
mod trees;
mod users;
mod variables;

use gpufrac_policy::{Gpu, Grant, Grants, Source};
use gpufrac_settings::Layer;
use gpufrac_sim::Spec;
use gpufrac_table::Folder;
use gpufrac_tests::{Process, Rig};
use std::path::{Path, PathBuf};
use std::process::Command;

/// A machine with two GPUs of 10,000 MiB and contexts of 500, and `programs/probe.c`.
struct Lab {
    rig: Rig,
    probe: PathBuf,
}

impl Lab {
    fn new() -> Self {
        Self::on(&Spec {
            gpus: 2,
            memory_bytes: 10_000 << 20,
            context_bytes: 500 << 20,
            context_unlisted_bytes: 0,
            ..Spec::default()
        })
    }

    fn on(spec: &Spec) -> Self {
        let rig = Rig::new(spec);
        Self { probe: rig.compile("probe", &["-lcuda"]), rig }
    }

    fn command(&self, settings: &str) -> Command {
        self.rig.tenant(&self.probe, settings)
    }

    #[track_caller]
    fn open(&self, settings: &str) -> Process {
        open(&mut self.command(settings))
    }

    /// A grant on the first GPU. `amounts` are words such as `MEMORY=1G COMPUTE=0.2`.
    fn grant_of(&self, name: &str, owner_uid: Option<u32>, amounts: &str) -> Grant {
        let uuid = self.rig.machine.record().gpus[0].uuid.parse().unwrap();
        let lines: String = amounts.split(' ').map(|word| format!("GPUFRAC_{word}\n")).collect();
        let limits =
            Layer::from_file(&lines).unwrap().limits_on(Gpu { uuid, index: None }, Source::Grant);
        Grant { name: name.parse().unwrap(), gpu: uuid, owner_uid, limits: limits.unwrap() }
    }

    /// What the card has lost to `process`, by the simulator's record.
    fn held_mib(&self, process: &Process, gpu: usize) -> u64 {
        self.rig.machine.record().process(process.pid(), gpu).bytes >> 20
    }
}

/// As the daemon would.
fn publish(dir: &Path, entries: impl IntoIterator<Item = Grant>) {
    let grants = Grants { entries: entries.into_iter().collect(), ..Grants::default() };
    Folder::locate(Some(dir)).publish_grants(&grants).unwrap();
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
