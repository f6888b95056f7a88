//! Admission, live changes and the control API, as users and programs meet them.

mod api;
mod evict;
mod grants;
mod jobs;
mod lab;
mod limits;
mod placement;
mod queue;
mod reclaim;
mod suspended;
mod swap;
mod upgrade;

use super::*;
use serde_json::json;
use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;

const NO_TENANTS: &str = "[tenants]";

#[track_caller]
fn ok(rig: &Rig, words: &str) -> String {
    Process::run(&mut cli(rig, words)).succeeded().stdout
}

/// Sends `request` as it is, and returns the status and the body.
fn exchange(rig: &Rig, request: &str) -> (u16, Value) {
    let mut stream = UnixStream::connect(rig.table_dir().join("control.sock")).unwrap();
    stream.write_all(request.as_bytes()).unwrap();
    let mut answer = String::new();
    // A refusal may leave some of the request unread, which resets the connection.
    let _ = stream.read_to_string(&mut answer);
    let (head, body) = answer.split_once("\r\n\r\n").unwrap();
    (head.split(' ').nth(1).unwrap().parse().unwrap(), body.parse().unwrap_or_default())
}

fn http(rig: &Rig, method_and_path: &str, body: &str) -> (u16, Value) {
    let length = body.len();
    exchange(rig, &format!("{method_and_path} HTTP/1.1\r\ncontent-length: {length}\r\n\r\n{body}"))
}

/// Read from the shims' own file, so that asking doesn't prompt the daemon to look.
fn granted(rig: &Rig) -> Vec<String> {
    let grants = gpufrac_table::Folder::locate(Some(&rig.table_dir())).grants().unwrap().unwrap();
    grants.entries.iter().map(|grant| grant.name.to_string()).collect()
}

fn one_gpu() -> Rig {
    Rig::new(&Spec { gpus: 1, memory_bytes: 40 * GIB, ..Spec::default() })
}

fn waiting(rig: &Rig, flags: &str, position: usize) -> Process {
    let job = Process::start(cli(rig, &format!("run --wait {flags} --")).arg(program(rig)));
    hear(&job, &format!("number {position} in the queue"));
    job
}

/// Each waiting job's name, and what it waits for.
fn queue(rig: &Rig) -> Vec<String> {
    let jobs = json(&mut cli(rig, "queue --json"));
    let job = |job: &Value| format!("{} {}", job["name"], job["waiting_for"]).replace('"', "");
    jobs.as_array().unwrap().iter().map(job).collect()
}

/// The signal that ended it.
#[track_caller]
fn signal_of(process: &mut Process) -> Option<i32> {
    eventually("a process to end", || process.ending()).signal()
}

#[track_caller]
fn hear(process: &Process, words: &str) {
    eventually(words, || {
        let stat = fs::read_to_string(format!("/proc/{}/stat", process.pid())).unwrap();
        let said = process.stderr();
        assert!(said.contains(words) || !stat.contains(") Z "), "it ended with: {said}");
        said.contains(words).then_some(())
    });
}
