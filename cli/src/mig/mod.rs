//! `gpufrac mig`.

mod edit;
pub mod hard;
mod layouts;
mod report;

use crate::host::{self, Host};
use crate::text::say;
use anyhow::{Context, Result};
use gpufrac_daemon::hardware::choose;
use gpufrac_daemon::hardware::mig::{self, Change, MigGpu};
use gpufrac_daemon::{Nvml, Signals};
use gpufrac_policy::GpuSelector;
use std::io::Write;
use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show each GPU's mode, its MIG devices and their processes
    List(report::ListArgs),
    /// Show the profiles that a GPU offers, and how many more of each fit
    Profiles(report::ProfilesArgs),
    /// Turn MIG on
    Enable(Target),
    /// Turn MIG off, destroying idle instances
    Disable(Target),
    /// Create instances, wherever they all fit
    Create(edit::CreateArgs),
    /// Destroy idle instances
    Destroy(edit::DestroyArgs),
    /// Show what apply would change, here or on a GPU model
    Plan(layouts::PlanArgs),
    /// Bring the GPUs to a layout in nvidia-mig-parted's format
    Apply(layouts::ApplyArgs),
    /// Exit with 0 if the GPUs are in a layout, else with 1
    Assert(layouts::AssertArgs),
    /// Print the present layout as a file
    Export(layouts::ExportArgs),
}

/// Some of a machine's GPUs.
#[derive(clap::Args)]
pub struct Target {
    /// Only these GPUs: nvidia-smi indices or UUIDs [default: all that have MIG]
    #[arg(long, short = 'i', value_name = "G", value_delimiter = ',')]
    gpu: Vec<GpuSelector>,
    #[command(flatten)]
    host: host::Choice,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    match &args.command {
        Command::List(args) => report::list(args),
        Command::Profiles(args) => report::profiles(args),
        Command::Enable(target) => edit::set_mode(target, true),
        Command::Disable(target) => edit::set_mode(target, false),
        Command::Create(args) => edit::create(args),
        Command::Destroy(args) => edit::destroy(args),
        Command::Plan(args) => layouts::plan(args),
        Command::Apply(args) => layouts::apply(args),
        Command::Assert(args) => layouts::assert(args),
        Command::Export(args) => layouts::export(args),
    }
    .map(|()| ExitCode::SUCCESS)
}

/// The machine's driver, with no limit of the caller's in the way.
pub fn open(choice: &host::Choice) -> Result<(Host, Nvml)> {
    host::drop_own_limits();
    let host = choice.open(&host::read_settings()?)?;
    let nvml =
        host.nvml().context("cannot reach the GPUs (without NVIDIA's driver, try --simulate)")?;
    Ok((host, nvml))
}

fn survey(choice: &host::Choice) -> Result<Vec<MigGpu>> {
    mig::survey(&open(choice)?.1)
}

/// Makes the changes that `plan` asks for, and prints their steps.
fn rearrange(
    choice: &host::Choice,
    plan: impl FnOnce(&[MigGpu]) -> Result<Vec<Change>>,
) -> Result<()> {
    // A signal half-way would leave neither layout.
    let signals = Signals::hold(&[libc::SIGINT, libc::SIGTERM, libc::SIGHUP]);
    let (host, nvml) = open(choice)?;
    let outcome = mig::rearrange(&nvml, &host.folder, plan);
    signals.release();
    let steps = outcome?;
    if steps.is_empty() {
        say("nothing to change");
    }
    print(&steps)
}

impl Target {
    fn among<'a>(&self, gpus: &'a [MigGpu]) -> Result<Vec<&'a MigGpu>> {
        choose(gpus, &self.gpu, MigGpu::identify)
    }

    /// Without a choice, those that have MIG. If none has, all, so that an error can name one.
    fn capable<'a>(&self, gpus: &'a [MigGpu]) -> Result<Vec<&'a MigGpu>> {
        let mut chosen = self.among(gpus)?;
        if self.gpu.is_empty() && gpus.iter().any(|gpu| gpu.mode.is_some()) {
            chosen.retain(|gpu| gpu.mode.is_some());
        }
        Ok(chosen)
    }
}

pub fn print(lines: &[String]) -> Result<()> {
    Ok(lines.iter().try_for_each(|line| writeln!(std::io::stdout(), "{}", line.trim_end()))?)
}

pub fn print_json(value: &serde_json::Value) -> Result<()> {
    print(&[serde_json::to_string_pretty(value)?])
}

fn indented(lines: Vec<String>) -> impl Iterator<Item = String> {
    lines.into_iter().map(|line| format!("  {line}"))
}
