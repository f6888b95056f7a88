//! The `gpufrac` command.

mod libraries;

use clap::{Parser, Subcommand};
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
    /// Print the file to put in LD_PRELOAD
    LibraryPath,
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::LibraryPath => libraries::print_shim_path(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("gpufrac: {error:#}");
            ExitCode::FAILURE
        }
    }
}
