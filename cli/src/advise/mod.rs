//! `gpufrac advise`: runs a job as a tenant with no limits, and sizes it by what it used.

mod advice;
mod job;
mod meter;
mod render;

use crate::run::tenant::make_up_name;
use crate::run::{cannot_run, gpus};
use crate::{host, libraries};
use anyhow::{Result, ensure};
use gpufrac_settings::{Layer, Settings, TenantSetting, VARIABLES};
use job::Job;
use meter::Meter;
use std::ffi::OsString;
use std::io::{self, ErrorKind, Write};
use std::process::Command;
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
    let name = make_up_name("advise".as_ref());
    settings.environment.tenant = Some(TenantSetting::Named(name.clone()));
    let preload = libraries::preload_for_job()?;
    let host = args.host.open(&settings)?;
    host.folder.create()?;
    // NVML only adds the cards' names.
    let cards = host.cards().unwrap_or_default();

    libraries::warn_if_out_of_reach(&args.command[0]);
    let mut command = Command::new(&args.command[0]);
    let kept = ["GPUFRAC_LOG", "GPUFRAC_SYSROOT"];
    for variable in VARIABLES.into_iter().filter(|variable| !kept.contains(variable)) {
        command.env_remove(variable);
    }
    command.args(&args.command[1..]).env("LD_PRELOAD", preload);
    // A tenant with no limit is only sampled. The whole card as its limit has all its work timed.
    command.env("GPUFRAC_TENANT", name.as_str()).env("GPUFRAC_COMPUTE_LIMIT", "1");
    // This outranks other tools' variables. It also keeps swappable tenants off the card.
    if settings.has_foreign_variables {
        command.env("GPUFRAC_MEMORY", "100%");
    }
    host.enter(&mut command);
    gpus::keep_on_cuda(&mut command);
    if args.json {
        command.stdout(io::stderr());
    }

    let tree = crate::run::nesting::hand_down(false, &mut command);
    if !settings.is_contained {
        settings.levels = Settings::new(Layer::default(), tree, |_| None)?.levels;
    }
    let mut meter = Meter::new(&host.folder, &settings)?;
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
    let advice = advice::Advice::new(measured, &cards, seconds, ending, host.simulator.is_some());
    let text = match args.json {
        true => serde_json::to_string_pretty(&advice)?,
        false => render::lines(&advice).join("\n"),
    };
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ending.status()),
    }
}
