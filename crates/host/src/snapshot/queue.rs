//! The waiting jobs, which the daemon keeps in the folder so that no report has to ask for them.

use super::processes::{Logins, command_line};
use super::recent::read_published;
use crate::files::{self, Durability};
use crate::process_tree::ProcessTree;
use anyhow::Result;
use gpufrac_api::{Request, Text, Wait};
use gpufrac_policy::{GpuUuid, Priority};
use gpufrac_table::{Folder, now_ms, pid_namespace};
use serde::{Deserialize, Serialize};

pub const FILE_NAME: &str = "queue.json";

/// A waiting job, as of the daemon's last attempt to place it. Everyone can read these, so a command
/// line is left for each reader to find.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Waiter {
    pub name: String,
    pub uid: u32,
    pub process: Option<ProcessTree>,
    pub priority: Text<Priority>,
    pub request: Request,
    /// On the table's clock.
    pub since_ms: u64,
    pub waiting_for: Wait,
    pub because: String,
    /// The GPUs that it keeps later jobs off.
    pub awaits: Vec<Text<GpuUuid>>,
}

#[derive(Serialize, Deserialize)]
struct Contents<T> {
    /// The one that the PIDs belong to.
    pid_namespace: u64,
    jobs: T,
}

#[derive(Clone, Debug, Serialize)]
pub struct QueuedJob {
    /// From 1.
    pub position: usize,
    pub name: String,
    pub uid: u32,
    pub user: String,
    /// Of the process that waits, if it is in the reader's namespace.
    pub pid: Option<u32>,
    /// That process's arguments, if the reader may see them in `/proc`.
    pub command_line: Option<Vec<String>>,
    pub priority: Text<Priority>,
    /// As the control API takes it.
    pub request: Request,
    pub waited_seconds: f64,
    pub waiting_for: Wait,
    pub waiting_because: String,
    #[serde(skip)]
    pub awaits: Vec<GpuUuid>,
}

pub fn publish(folder: &Folder, jobs: &[Waiter]) -> Result<()> {
    let json = serde_json::to_vec(&Contents { pid_namespace: pid_namespace(), jobs })?;
    Ok(files::replace(&folder.path().join(FILE_NAME), &json, Durability::Daemon)?)
}

/// In order. `None` unless the folder's daemon is running.
pub fn read(folder: &Folder) -> Option<Vec<QueuedJob>> {
    let contents: Contents<Vec<Waiter>> = read_published(folder, FILE_NAME)?;
    let (is_local, mut logins) = (contents.pid_namespace == pid_namespace(), Logins::default());
    let job = |(waiter, position): (Waiter, usize)| {
        let process = waiter.process.filter(|_| is_local);
        let arguments = process.and_then(|it| command_line(it.pid).filter(|_| it.is_alive()));
        QueuedJob {
            position,
            name: waiter.name,
            uid: waiter.uid,
            user: logins.of(waiter.uid),
            pid: process.map(|process| process.pid),
            command_line: arguments,
            priority: waiter.priority,
            request: waiter.request,
            waited_seconds: now_ms().saturating_sub(waiter.since_ms) as f64 / 1e3,
            waiting_for: waiter.waiting_for,
            waiting_because: waiter.because,
            awaits: waiter.awaits.into_iter().map(|gpu| gpu.0).collect(),
        }
    };
    Some(contents.jobs.into_iter().zip(1..).map(job).collect())
}
