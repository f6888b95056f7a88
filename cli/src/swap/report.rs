//! What came of a swap by hand. The JSON form is public.

use super::errand::{Errand, Outcome};
use crate::status::words;
use crate::text::{print, print_json, say};
use anyhow::Result;
use gpufrac_policy::{Bytes, TenantName};
use gpufrac_table::SwapRequest;
use serde::Serialize;
use std::collections::BTreeSet;
use std::process::ExitCode;
use std::time::Duration;

const VERSION: u32 = 1;

#[derive(Serialize)]
pub struct Report {
    version: u32,
    tenant: String,
    /// Every process got there, or has ended.
    is_done: bool,
    /// What was moved.
    bytes: u64,
    /// With any wait for room.
    seconds: f64,
    processes: Vec<Process>,
    /// `out` or `in`.
    #[serde(skip)]
    way: &'static str,
}

#[derive(Serialize)]
struct Process {
    /// In its own PID namespace.
    pid: u32,
    gpu: String,
    used_bytes: u64,
    outcome: &'static str,
    obstacle: Option<&'static str>,
    /// What follows "process 123", where there is more to say than that it got there.
    #[serde(skip)]
    remark: Option<String>,
}

impl Process {
    fn new(errand: &Errand, way: SwapRequest) -> Self {
        let is_out = way == SwapRequest::Out;
        let stays = if is_out { "stays resident" } else { "stays swapped out" };
        let (mut obstacle, because) = (None, |why: &str| Some(format!("{stays} because {why}")));
        let (outcome, remark) = match errand.outcome() {
            Outcome::AlreadyThere => ("already_there", None),
            Outcome::Swapped => ("swapped", None),
            Outcome::CameBack if is_out => ("swapped", Some("is busy, and came back".into())),
            Outcome::CameBack => ("swapped", Some("has had to make way again".into())),
            Outcome::Ended => ("ended", Some("has ended".into())),
            Outcome::Obstacle(it) => {
                obstacle = Some(it.word());
                ("obstacle", Some(words::obstacle(it)))
            }
            Outcome::Stopped => ("stopped", because("it is stopped")),
            Outcome::Overruled => ("overruled", because("another command changed the request")),
            Outcome::TimedOut if errand.is_waiting && !is_out => {
                ("timed_out", because("the card had no room for it in time"))
            }
            Outcome::TimedOut => (
                "timed_out",
                Some("didn't finish in time, but a swap that has begun goes on".into()),
            ),
        };
        let Errand { pid, gpu, held, .. } = *errand;
        Self { pid, gpu: gpu.to_string(), used_bytes: held.0, outcome, obstacle, remark }
    }
}

impl Report {
    pub fn new(name: &TenantName, way: SwapRequest, errands: &[Errand], took: Duration) -> Self {
        use Outcome::{AlreadyThere, CameBack, Ended, Swapped};
        let moved = errands.iter().filter(|it| matches!(it.outcome(), Swapped | CameBack));
        let is_done =
            |it: &Errand| matches!(it.outcome(), AlreadyThere | Swapped | CameBack | Ended);
        Self {
            version: VERSION,
            tenant: name.to_string(),
            is_done: errands.iter().all(is_done),
            bytes: moved.map(|it| it.held).sum::<Bytes>().0,
            seconds: took.as_secs_f64(),
            processes: errands.iter().map(|errand| Process::new(errand, way)).collect(),
            way: if way == SwapRequest::Out { "out" } else { "in" },
        }
    }

    pub fn print(&self, is_json: bool) -> Result<ExitCode> {
        let Self { tenant, seconds, way, .. } = self;
        // A process that uses several GPUs is listed for each.
        let remarks = self.processes.iter().filter_map(|it| Some((it.pid, it.remark.as_ref()?)));
        for (pid, remark) in BTreeSet::from_iter(remarks) {
            say(format_args!("process {pid} of tenant {tenant} {remark}"));
        }
        if is_json {
            print_json(self)?;
        } else if self.bytes > 0 {
            print(&[format!("{tenant}: swapped {way} {} in {seconds:.1} s", Bytes(self.bytes))])?;
        } else if self.is_done {
            print(&[format!("{tenant}: nothing to swap {way}")])?;
        }
        Ok(if self.is_done { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}
