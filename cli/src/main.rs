//! The `gpufrac` command.

mod advise;
mod cancel;
mod cdi;
mod completions;
mod daemon;
mod demo;
mod doctor;
mod evict;
mod host;
mod interrupt;
mod libraries;
mod man;
mod mig;
mod pick;
mod power;
mod preload;
mod queue;
mod remove;
mod run;
mod set;
mod sizing;
mod slurm;
mod status;
mod swap;
mod text;
mod top;
mod usage;

use clap::{Parser, Subcommand};
use gpufrac_table::SwapRequest;
use std::io::{self, ErrorKind};
use std::process::ExitCode;

gpufrac_settings::mark_own_command!();

/// Share one NVIDIA GPU between unmodified CUDA programs.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Watch three tenants share a GPU, real or simulated
    Demo(demo::Args),
    /// Run a command and its children as one tenant
    Run(run::Args),
    /// Show what each tenant was promised and what it gets
    Status(status::Args),
    /// Watch shares and memory, live
    Top(top::Args),
    /// List the jobs that wait, and what each waits for
    Queue(queue::Args),
    /// Take a waiting job out of the queue
    Cancel(cancel::Args),
    /// End a tenant's processes: SIGTERM, and then SIGKILL
    #[command(after_help = evict::HELP)]
    Evict(evict::Args),
    /// Prove that limits hold on this machine, or say why not
    Doctor(doctor::Args),
    /// Run a job unthrottled and recommend its fraction
    Advise(advise::Args),
    /// Admit and place tenants, keep their grants, and serve metrics
    Daemon(daemon::Args),
    /// Create or resize a tenant's grant, live
    Set(set::Args),
    /// Drop a grant that `set` made
    Remove(remove::Args),
    /// Move a swappable tenant's memory to the host now
    #[command(after_help = swap::OUT_HELP)]
    SwapOut(swap::Args),
    /// Bring a swappable tenant's memory back to the GPU now
    #[command(after_help = swap::IN_HELP)]
    SwapIn(swap::Args),
    /// Print the GPU with the most room for you
    Pick(pick::Args),
    /// Total GPU-hours and memory per user or group
    Usage(usage::Args),
    /// Load the shim into every program on this machine, or stop doing so
    Preload(preload::Args),
    /// Write a Container Device Interface spec for the daemon's tenants
    Cdi(cdi::Args),
    /// Enforce Slurm's shards, and report on its jobs
    Slurm(slurm::Args),
    /// Manage hardware MIG instances
    Mig(mig::Args),
    /// Show or set power limits
    Power(power::Args),
    /// Measure shares, limits and overhead, with no shim and with gpufrac
    Bench(gpufrac_bench::Options),
    /// Print the file to put in LD_PRELOAD
    LibraryPath,
    /// Print a completion script for a shell
    Completions {
        /// The shell to complete for
        shell: clap_complete::Shell,
    },
    /// Print the manual page
    Man,
    /// Keep a GPU busy, driven over stdin and stdout
    #[command(hide = true)]
    Load {
        /// What to launch, as JSON
        #[arg(default_value = "{}")]
        shape: String,
    },
    #[command(name = libraries::PROBE_COMMAND, hide = true)]
    ProbeLibrary,
}

fn parse() -> Cli {
    Cli::try_parse().unwrap_or_else(|error| {
        // Scripts written for nvidia-mig-parted expect 1 from every failure.
        if error.use_stderr() && std::env::args_os().nth(1).is_some_and(|verb| verb == "mig") {
            let _ = error.print();
            std::process::exit(1);
        }
        error.exit()
    })
}

fn execute(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Demo(args) => demo::run(&args)?,
        Command::Status(args) => status::run(&args)?,
        Command::Queue(args) => queue::run(&args)?,
        Command::Cancel(args) => cancel::run(&args)?,
        Command::Evict(args) => evict::run(&args)?,
        Command::Daemon(args) => daemon::run(&args)?,
        Command::Set(args) => set::run(&args)?,
        Command::Remove(args) => remove::run(&args)?,
        Command::Pick(args) => pick::run(&args)?,
        Command::Usage(args) => usage::run(&args)?,
        Command::Cdi(args) => cdi::run(&args)?,
        Command::Mig(args) => mig::run(&args)?,
        Command::Power(args) => power::run(&args)?,
        Command::Bench(options) => gpufrac_bench::bench(&options, &libraries::product()?)?,
        Command::LibraryPath => libraries::print_shim_path()?,
        Command::Completions { shell } => completions::run(shell)?,
        Command::Man => man::run()?,
        Command::ProbeLibrary => libraries::probe()?,
        // These have more to say with their exit status.
        Command::Run(args) => return Ok(run::run(args).unwrap_or_else(not_started).into()),
        Command::Advise(args) => return Ok(advise::run(&args).unwrap_or_else(not_started).into()),
        Command::Top(args) => return top::run(&args),
        Command::SwapOut(args) => return swap::run(&args, SwapRequest::Out),
        Command::SwapIn(args) => return swap::run(&args, SwapRequest::In),
        Command::Doctor(args) => return doctor::run(&args),
        Command::Slurm(args) => return slurm::run(&args),
        Command::Preload(args) => return preload::run(&args),
        Command::Load { shape } => gpufrac_bench::load::serve(&shape),
    }
    Ok(ExitCode::SUCCESS)
}

fn not_started(error: anyhow::Error) -> u8 {
    text::say(format_args!("{error:#}"));
    run::NOT_STARTED
}

fn main() -> ExitCode {
    match execute(parse().command) {
        Ok(status) => status,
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
