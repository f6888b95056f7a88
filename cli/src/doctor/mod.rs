//! `gpufrac doctor`: checks each thing that limits depend on, meets a quota and a limit, and swaps.

mod driver;
mod finding;
mod folder;
mod room;
mod round_trip;
mod shell;
mod slurm;
mod trial;

pub use driver::first_gpu;

use crate::host::{self, Host};
use crate::libraries;
use crate::preload::State;
use crate::run::numbering::{Numbering, VISIBLE_DEVICES};
use anyhow::{Result, anyhow};
use finding::{Finding, Report};
use gpufrac_host::{Card, Nvml};
use gpufrac_settings::{Settings, VARIABLES};
use room::Target;
use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, ExitCode};

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    host: host::Choice,
    /// Makes this process a child of another doctor.
    #[arg(hide = true, value_parser = probe)]
    probe: Option<String>,
}

/// Not a list of values, which shell completions would offer.
fn probe(word: &str) -> Result<String, &'static str> {
    let is_probe = [driver::BARE_PROBE, driver::HELD_PROBE].contains(&word);
    is_probe.then(|| word.into()).ok_or("doctor takes only flags")
}

type Trial = fn(&Lab, &Target) -> Result<Finding>;

pub fn run(args: &Args) -> Result<ExitCode> {
    if args.probe.is_some() {
        return driver::probe().map(|()| ExitCode::SUCCESS);
    }
    let read = host::read_settings();
    let settings = read.as_ref().cloned().unwrap_or_default();
    let host = args.host.open(&settings)?;
    let mut report = Report::new(host.simulator.is_some(), args.json);

    let (nvml, numbering) = (host.nvml(), Numbering::of(&host));
    let cards = nvml.as_ref().map_err(|error| anyhow!("{error:#}")).and_then(Nvml::cards);
    let gpus: Vec<_> = cards.iter().flatten().map(Card::gpu).collect();
    report.add("shell", shell::check(&read, &host.folder, &gpus));
    let folder = folder::check(&host.folder, cards.as_deref().unwrap_or_default());
    let has_folder = report.add("folder", folder.unwrap_or_else(Finding::explained));
    report.add("daemon", folder::check_daemon(&host));
    let preload =
        libraries::working_shim().and_then(|path| Ok((libraries::preload_with(&path)?, path)));
    report.add("library", check_library(preload.as_ref().map(|(_, path)| path.as_path())));
    let (driver, sizes) = driver::check(&host);
    let has_driver = report.add("driver", driver);
    if let Some(sizes) = sizes {
        report.add("sizes", sizes);
    }
    report.add("nvml", driver::check_nvml(&cards));
    for (name, finding) in host.simulator.is_none().then(slurm::check).unwrap_or_default() {
        report.add(name, finding);
    }

    let can_try = has_driver && read.is_ok() && (has_folder || is_apart(&settings));
    let lab = preload
        .ok()
        .filter(|_| can_try)
        .map(|(preload, _)| Lab::new(&host, nvml.as_ref().ok(), &settings, preload));
    let blocked = || Finding::skipped("needs what failed above", None);
    let (hooks, (gpu, target)) = match &lab {
        None => (blocked(), (blocked(), None)),
        Some(Err(error)) => (Finding::explained(error), (blocked(), None)),
        Some(Ok(lab)) => (
            driver::check_hooks(lab).unwrap_or_else(trial::broke),
            room::choose(lab, &numbering).unwrap_or_else(|error| (trial::broke(error), None)),
        ),
    };
    report.add("hooks", hooks);
    report.add("gpu", gpu);
    let place = lab.and_then(Result::ok).zip(target);
    let trials: [(_, Trial); 3] =
        [("quota", trial::quota), ("limit", trial::limit), ("swap", round_trip::check)];
    for (name, trial) in trials {
        let finding = match &place {
            None => Finding::skipped("needs a GPU to run on", None),
            Some((lab, target)) => trial(lab, target).unwrap_or_else(trial::broke),
        };
        report.add(name, finding);
    }
    report.finish()
}

fn check_library(path: Result<&Path, &anyhow::Error>) -> Finding {
    match (path, crate::preload::state()) {
        (Err(error), _) => Finding::explained(error),
        (_, Err(error)) => Finding::explained(error),
        (_, Ok(State { problem: Some(problem), .. })) => Finding::failed(
            format!("its entry in /etc/ld.so.preload is broken: {problem}"),
            "as root, run `gpufrac preload enable` again, or `gpufrac preload disable`",
        ),
        (Ok(path), Ok(state)) => {
            let everywhere = if state.enabled { ", and the whole machine preloads it" } else { "" };
            Finding::ok(format!("{path:?} loads{everywhere}"))
        }
    }
}

/// Whether children can be given a table of their own.
fn is_apart(settings: &Settings) -> bool {
    settings.file.dir.is_none() && settings.user.is_none() && settings.job.is_none()
}

/// Where children run. A private table keeps full grants from starving them.
struct Lab<'a> {
    host: &'a Host,
    nvml: Option<&'a Nvml>,
    settings: &'a Settings,
    preload: OsString,
    table: tempfile::TempDir,
}

impl<'a> Lab<'a> {
    fn new(
        host: &'a Host,
        nvml: Option<&'a Nvml>,
        settings: &'a Settings,
        preload: OsString,
    ) -> Result<Self> {
        let table = tempfile::TempDir::with_prefix("gpufrac-doctor-").map_err(|error| {
            anyhow!("cannot make a private folder: {error}; set TMPDIR to a writable one")
        })?;
        Ok(Self { host, nvml, settings, preload, table })
    }

    /// This program again, with none of the caller's settings.
    fn child(&self) -> Result<Command> {
        let mut command = Command::new(libraries::this_program()?);
        for name in VARIABLES {
            command.env_remove(name);
        }
        self.host.enter(&mut command);
        command.env("GPUFRAC_DIR", self.table.path());
        command.env("LD_PRELOAD", &self.preload);
        Ok(command)
    }

    fn child_on(&self, target: &Target) -> Result<Command> {
        let mut command = self.child()?;
        command.envs(target.id.iter().map(|id| (VISIBLE_DEVICES, id)));
        Ok(command)
    }
}
