//! The commands that check a machine, size a job and account for it.

mod doctor;
mod gpu_check;
mod manuals;
mod refusals;
mod sizing;
mod usage;

use gpufrac_tests::{Finished, Process, Rig, eventually, gpufrac};
use serde_json::Value;
use std::path::PathBuf;
use std::process::Command;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

fn cli(rig: &Rig, words: &str) -> Command {
    let mut command = rig.bare(gpufrac());
    command.args(words.split_whitespace());
    command
}

fn job(rig: &Rig) -> PathBuf {
    rig.compile("advise/job", &["-lcuda"])
}

#[track_caller]
fn json(finished: &Finished) -> Value {
    serde_json::from_str(&finished.stdout).unwrap_or_else(|error| panic!("{error}: {finished:?}"))
}

/// As one line, however it was wrapped.
fn unwrapped(text: &str) -> String {
    assert!(text.lines().all(|line| line.chars().count() <= 80), "too wide:\n{text}");
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn start_daemon(rig: &Rig, config: &str) -> Process {
    let path = rig.dir().join("daemon.toml");
    std::fs::write(&path, format!("{config}[metrics]\nlisten = \"off\"\n")).unwrap();
    let daemon = Process::start(cli(rig, "daemon --config").arg(path));
    eventually("the daemon to serve", || daemon.stderr().contains("serving").then_some(()));
    daemon
}
