//! `gpufrac advise`: runs a job without the caller's limits, and sizes it by what it used.

mod advice;
mod job;
mod launch;
mod limit;
mod meter;
mod next;
mod render;

use crate::host;
use crate::run::cannot_run;
use crate::run::gpus::GpuFlag;
use crate::run::tenant::make_up_name;
use anyhow::{Result, ensure};
use gpufrac_policy::{Memory, PerGpu};
use job::Job;
use meter::Meter;
use next::Invocation;
use std::ffi::OsString;
use std::io::{self, ErrorKind, Write};
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

const POLL_PERIOD: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct Args {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    /// Stop the job after this long: 90, 90s or 5m
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    duration: Option<Duration>,
    /// Measure it with this quota, which the daemon grants within your allowance: 20GiB or 25%
    #[arg(long, value_name = "M")]
    memory: Option<PerGpu<Memory>>,
    /// Show it only these GPUs: nvidia-smi indices or UUIDs
    #[arg(long, value_name = "G", value_delimiter = ',')]
    gpu: Vec<GpuFlag>,
    /// Take --memory on each of N GPUs, which the daemon chooses
    #[arg(long, value_name = "N", conflicts_with = "gpu", requires = "memory")]
    gpus: Option<NonZeroUsize>,
    /// If --memory doesn't fit, queue until it does
    #[arg(long, requires = "memory")]
    wait: bool,
    /// Print JSON, and send the job's output to stderr
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    host: host::Choice,
}

/// A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let unit = if text.parse::<f64>().is_ok() { "s" } else { "" };
    (humantime::parse_duration(&format!("{text}{unit}")).ok().filter(|time| !time.is_zero()))
        .ok_or("expected a time above 0, such as 90s, 5m, 12h or 7d")
}

/// Returns the exit status.
pub fn run(args: &Args) -> Result<u8> {
    let signals = job::hold_signals();
    let mut settings = host::read_settings()?;
    let host = args.host.open(&settings)?;
    host.folder.create()?;
    // NVML only adds the cards' names and numbers.
    let cards = host.cards().unwrap_or_default();
    let name = make_up_name("advise".as_ref());
    let mut command = launch::prepare(args, &name, &host, &mut settings, signals)?;
    let mut meter = Meter::new(&host.folder, &settings, &cards)?;
    let mut job = match Job::start(&mut command, signals) {
        Ok(job) => job,
        Err(error) => return Ok(cannot_run(&command, &error)),
    };
    let began = Instant::now();
    while job.wait(POLL_PERIOD) && args.duration.is_none_or(|most| began.elapsed() < most) {
        meter.read();
    }
    meter.read();
    let seconds = began.elapsed().as_secs_f64();
    let ending = job.end();

    let measured = meter.finish();
    ensure!(
        !measured.is_empty(),
        "the job ({ending}) was not seen to use a GPU, so there is nothing to size; if it did use \
         one, check that it keeps LD_PRELOAD and its environment, and run `gpufrac doctor`"
    );
    let invocation = Invocation::new(args, &settings, &host.folder);
    let is_simulated = host.simulator.is_some();
    let advice = advice::Advice::new(measured, &cards, seconds, ending, is_simulated, &invocation);
    let text = match args.json {
        true => serde_json::to_string_pretty(&advice)?,
        false => render::lines(&advice).join("\n"),
    };
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ending.status()),
    }
}
