//! `gpufrac run`: checks everything, then becomes the command, so that the PID, the signals and
//! the exit status are the command's own.

mod gpus;
mod limits;
mod tenant;

use crate::text::say;
use crate::{host, libraries};
use anyhow::{Context, Result};
use gpufrac_policy::settings::TenantSetting;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

/// As `env` and `timeout` use them, to tell our failures from the command's.
const NOT_STARTED: u8 = 125;
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;

#[derive(clap::Args)]
pub struct Args {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    /// Join this tenant, and get its grant if it has one
    #[arg(long, value_name = "NAME")]
    tenant: Option<TenantSetting>,
    /// Show it only these GPUs: nvidia-smi indices or UUIDs
    #[arg(long, value_name = "G", value_delimiter = ',')]
    gpu: Vec<gpus::GpuFlag>,
    #[command(flatten)]
    host: host::Choice,
    #[command(flatten)]
    limits: limits::LimitFlags,
}

/// Returns only if the command did not start.
pub fn run(args: Args) -> ExitCode {
    let mut command = match prepare(args) {
        Ok(command) => command,
        Err(error) => {
            say(format_args!("{error:#}"));
            return NOT_STARTED.into();
        }
    };
    let error = command.exec();
    say(format_args!("cannot run {:?}: {error}", command.get_program()));
    if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { NOT_EXECUTABLE }.into()
}

fn prepare(args: Args) -> Result<Command> {
    let (program, arguments) = args.command.split_first().context("there is no command")?;
    let mut settings = host::read_settings()?;
    args.limits.apply(&mut settings.environment);
    settings.environment.tenant = args.tenant.or(settings.environment.tenant);
    let preload = libraries::preload_with(&libraries::working_shim()?)?;
    let host = args.host.open(&settings)?;
    host.folder.create()?;
    let tenant = tenant::resolve(&settings, &host.folder, program)?;

    let mut command = Command::new(program);
    command.args(arguments).env("LD_PRELOAD", preload).env("GPUFRAC_TENANT", &tenant.variable);
    limits::export(&settings.environment, &mut command);
    host.enter(&mut command);
    if let Some(visible) = gpus::visible(&args.gpu, &host, &settings, &tenant)? {
        command.env(gpus::VISIBLE_DEVICES, visible);
    }
    if host.simulator.is_some() {
        say(format_args!(
            "running {} on a simulated GPU: kernels take time but compute nothing",
            tenant.name
        ));
    }
    Ok(command)
}
