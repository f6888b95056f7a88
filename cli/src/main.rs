//! The `gpufrac` command.

mod bench;
mod daemon;
mod demo;
mod host;
mod libraries;
mod run;
mod status;
mod text;

use clap::{Parser, Subcommand};
use std::io::{self, ErrorKind};
use std::process::ExitCode;

/// Share one NVIDIA GPU between unmodified CUDA programs.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a command and its children as one tenant
    Run(run::Args),
    /// Show what each tenant was promised and what it gets
    Status(status::Args),
    /// Grant tenants the fractions that a config file gives them
    Daemon(daemon::Args),
    /// Measure shares, limits and overhead, with no shim and with gpufrac
    Bench(gpufrac_bench::Options),
    /// Keep a GPU busy, driven over stdin and stdout
    #[command(hide = true)]
    Load {
        /// What to launch, as JSON
        #[arg(default_value = "{}")]
        shape: String,
    },
    /// Watch three tenants share a GPU, real or simulated
    Demo(demo::Args),
    /// Print the file to put in LD_PRELOAD
    LibraryPath,
    #[command(name = libraries::PROBE_COMMAND, hide = true)]
    ProbeLibrary,
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Run(args) => return run::run(args),
        Command::Status(args) => status::run(&args),
        Command::Daemon(args) => daemon::run(&args),
        Command::Demo(args) => demo::run(&args),
        Command::Bench(options) => bench::run(&options),
        Command::Load { shape } => gpufrac_bench::load::serve(&shape),
        Command::LibraryPath => libraries::print_shim_path(),
        Command::ProbeLibrary => libraries::probe(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever reads our output, such as `head`, has seen enough.
        Err(error) if error.downcast_ref().map(io::Error::kind) == Some(ErrorKind::BrokenPipe) => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            text::say(format_args!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}
