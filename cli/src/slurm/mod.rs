//! `gpufrac slurm`. The hidden commands are what `deploy/slurm/slurm-hook` runs.

mod advice;
mod output;
mod prolog;
mod report;
pub mod setup;
mod task;

use anyhow::{Context, Result};
use gpufrac_slurm::State;
use gpufrac_table::Folder;
use std::process::ExitCode;
use std::str::FromStr;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Print the lines for slurm.conf, and what a shard is on this node
    Setup(setup::Args),
    /// Show what a running job has used on this node, and what it should ask for
    Report(report::Args),
    #[command(hide = true)]
    Prolog {
        #[arg(long)]
        ceiling: bool,
    },
    #[command(hide = true)]
    TaskProlog,
    #[command(hide = true)]
    TaskEpilog,
    #[command(hide = true)]
    Epilog,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    match &args.action {
        Action::Setup(args) => setup::run(args)?,
        Action::Report(args) => report::run(args)?,
        Action::Prolog { ceiling } => prolog::run(*ceiling)?,
        Action::TaskProlog => return task::run(),
        Action::TaskEpilog => output::append_report()?,
        Action::Epilog => {
            let (folder, job) = (folder()?, job_id()?);
            if State::read(&folder)?.allocation(job).is_some() {
                State::change(&folder, |state| state.allocations.retain(|it| it.job != job))?;
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// The hooks that run as the job's user have the job's environment, so they take no setting from it.
pub fn folder() -> Result<Folder> {
    gpufrac_settings::machines_folder().map_err(anyhow::Error::msg)
}

/// `None` if it is unset or empty.
fn variable(name: &str) -> Option<String> {
    Some(std::env::var_os(name)?.to_string_lossy().into_owned()).filter(|value| !value.is_empty())
}

fn number<T: FromStr>(name: &str) -> Result<T> {
    let parsed = variable(name).and_then(|value| value.parse().ok());
    parsed.with_context(|| format!("{name} is not a number, as it is when Slurm runs this"))
}

fn job_id() -> Result<u32> {
    number("SLURM_JOB_ID")
}
