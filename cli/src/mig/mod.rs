//! `gpufrac mig`.

mod edit;
pub mod hard;
mod layouts;
mod report;

use crate::host;
use crate::text::{print, say};
use anyhow::{Context, Result};
use gpufrac_host::mig::{self, Change, MigGpu, OnLostGrant};
use gpufrac_host::{Signals, choose};
use gpufrac_policy::GpuSelector;

const UNKNOWN_GRANTS: &str = "cannot tell which tenants have grants (--force goes ahead anyway)";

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
    Enable(edit::ModeArgs),
    /// Turn MIG off, destroying idle instances
    Disable(edit::ModeArgs),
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

#[derive(clap::Args)]
struct Force {
    /// Go ahead even if a tenant loses the GPU or MIG device that it is granted
    #[arg(long)]
    force: bool,
}

pub fn run(args: &Args) -> Result<()> {
    match &args.command {
        Command::List(args) => report::list(args),
        Command::Profiles(args) => report::profiles(args),
        Command::Enable(args) => edit::set_mode(args, true),
        Command::Disable(args) => edit::set_mode(args, false),
        Command::Create(args) => edit::create(args),
        Command::Destroy(args) => edit::destroy(args),
        Command::Plan(args) => layouts::plan(args),
        Command::Apply(args) => layouts::apply(args),
        Command::Assert(args) => layouts::assert(args),
        Command::Export(args) => layouts::export(args),
    }
}

fn survey(choice: &host::Choice) -> Result<Vec<MigGpu>> {
    mig::survey(&choice.open_hardware()?.1)
}

/// Makes the changes that `plan` asks for, and prints their steps.
fn reconfigure(
    choice: &host::Choice,
    &Force { force }: &Force,
    plan: impl FnOnce(&[MigGpu]) -> Result<Vec<Change>>,
) -> Result<()> {
    // A signal half-way would leave neither layout.
    let signals = Signals::block(&[libc::SIGINT, libc::SIGTERM, libc::SIGHUP]);
    let (host, nvml) = choice.open_hardware()?;
    let granted = gpufrac_store::all_granted(&host.folder);
    let (granted, on_lost_grant) = match force {
        true => (granted.unwrap_or_default(), OnLostGrant::Report(|line| say(line))),
        false => (granted.context(UNKNOWN_GRANTS)?, OnLostGrant::Refuse),
    };
    let outcome = mig::reconfigure(&nvml, &host.folder, &granted, on_lost_grant, plan);
    signals.unblock();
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

fn indented(lines: Vec<String>) -> impl Iterator<Item = String> {
    lines.into_iter().map(|line| format!("  {line}"))
}
