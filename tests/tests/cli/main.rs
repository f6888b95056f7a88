//! The `gpufrac` command, as its users meet it.

mod change_of_user;
mod control;
mod daemon;
mod demo;
mod run;
mod simulate;
mod status;
mod swap;
mod visible;

use gpufrac_sim::Spec;
use gpufrac_tests::{Finished, Process, Rig, eventually, gpufrac};
use serde_json::Value;
use std::path::PathBuf;
use std::process::Command;

const GIB: u64 = 1 << 30;
const GRANTED: &str = "0";
const OUT_OF_MEMORY: &str = "2";

/// Two GPUs of 40 GiB.
fn rig() -> Rig {
    Rig::new(&Spec { gpus: 2, memory_bytes: 40 * GIB, ..Spec::default() })
}

fn cli(rig: &Rig, words: &str) -> Command {
    let mut command = rig.bare(gpufrac());
    command.args(words.split_whitespace());
    command
}

fn program(rig: &Rig) -> PathBuf {
    rig.compile("cli_tenant", &["-lcuda"])
}

/// A running `cli_tenant.c`, and what it sees.
struct Job {
    process: Process,
    total_bytes: u64,
    uuid_hex: String,
}

impl Job {
    #[track_caller]
    fn start(command: &mut Command) -> Self {
        let mut process = Process::start(command);
        let line = process.line();
        let (total, uuid) = line.split_once(' ').unwrap();
        Self { total_bytes: total.parse().unwrap(), uuid_hex: uuid.into(), process }
    }

    #[track_caller]
    fn run(rig: &Rig, flags: &str) -> Self {
        Self::start(cli(rig, &format!("run {flags} --")).arg(program(rig)))
    }

    fn is_on(&self, rig: &Rig, gpu: usize) -> bool {
        rig.machine.record().gpus[gpu].uuid.replace('-', "").ends_with(&self.uuid_hex)
    }
}

fn with_config(rig: &Rig, words: &str, config: &str) -> Command {
    let path = tempfile::tempdir_in(rig.dir()).unwrap().keep().join("daemon.toml");
    std::fs::write(&path, config).unwrap();
    let mut command = cli(rig, words);
    command.arg("--config").arg(path);
    command
}

#[track_caller]
fn serving(command: &mut Command) -> Process {
    let daemon = Process::start(command);
    eventually("the daemon to serve", || daemon.stderr().contains("serving").then_some(()));
    daemon
}

#[track_caller]
fn start_daemon(rig: &Rig, config: &str) -> Process {
    serving(&mut with_config(rig, "daemon", config))
}

#[track_caller]
fn json(command: &mut Command) -> Value {
    serde_json::from_str(&Process::run(command).succeeded().stdout).unwrap()
}

#[track_caller]
fn status(rig: &Rig) -> Value {
    json(&mut cli(rig, "status --json --interval-ms 0"))
}

/// It ended with `code` and one line that says `wanted`, and printed nothing else.
#[track_caller]
fn assert_refused(finished: &Finished, code: i32, wanted: &str) {
    assert_eq!(finished.status.code(), Some(code), "{finished:?}");
    assert!(finished.stderr.contains(wanted), "{finished:?}");
    assert_eq!((finished.stderr.lines().count(), &*finished.stdout), (1, ""), "{finished:?}");
}
