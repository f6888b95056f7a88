//! `gpufrac run`: checks everything, then becomes the command, so that the PID, the signals and
//! the exit status are the command's own.

pub mod admission;
pub mod gpus;
pub mod limits;
pub mod nesting;
pub mod numbering;
mod swap;
pub mod tenant;

use crate::mig::hard;
use crate::text::say;
use crate::{host, libraries};
use anyhow::{Context, Result};
use gpufrac_settings::TenantSetting;
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::process::Command;

/// As `env` and `timeout` use them, to tell our failures from the command's.
pub const NOT_STARTED: u8 = 125;
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;

#[derive(clap::Args)]
pub struct Args {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
    /// Join this tenant, and get its grant if it has one
    #[arg(long, value_name = "NAME")]
    tenant: Option<TenantSetting>,
    #[command(flatten)]
    place: admission::Flags,
    #[command(flatten)]
    host: host::Choice,
    #[command(flatten)]
    limits: limits::LimitFlags,
}

/// Returns only if the command did not start.
pub fn run(args: Args) -> Result<u8> {
    let mut command = prepare(args)?;
    let error = command.exec();
    Ok(cannot_run(&command, &error))
}

/// Says why `command` did not start, and returns the exit status for that.
pub fn cannot_run(command: &Command, error: &io::Error) -> u8 {
    say(format_args!("cannot run {:?}: {error}", command.get_program()));
    if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { NOT_EXECUTABLE }
}

fn prepare(mut args: Args) -> Result<Command> {
    let (program, arguments) = args.command.split_first().context("there is no command")?;
    let mut settings = host::read_settings()?;
    let (callers, swap_flag) = (settings.environment.swap, args.limits.swap);
    args.limits.apply(&mut settings.environment);
    let preload = libraries::preload_for_job()?;
    let host = args.host.open(&settings)?;
    let is_nested =
        nesting::choose_tenant(&mut settings, args.tenant, &host) && !args.place.is_hard();
    settings.environment.swap = swap::choose(swap_flag, callers, &settings.file, is_nested);
    host.folder.create()?;
    host.folder.check_room()?;
    args.place.isolate(&host, &mut settings)?;
    let tenant = tenant::resolve(&settings, &host.folder, program, is_nested)?;

    let mut command = Command::new(program);
    command.args(arguments).env("LD_PRELOAD", preload).env("GPUFRAC_TENANT", &tenant.variable);
    host.enter(&mut command);
    let admitted = admission::admit(&args.place, &host, &settings, &tenant)?.unwrap_or_default();
    let mut own = settings.environment.clone();
    let inherited = own.fallback.take().map(|fallback| *fallback);
    let asked = admitted.holds_amounts.then(|| std::mem::take(&mut own));
    own.swap = settings.environment.swap;
    let granted = tenant.granted_amounts(&host.folder);
    swap::say_if_overruled(swap_flag, own.swap, granted.as_ref(), &tenant);
    let fallback = granted.or(asked).or(inherited);
    limits::export(&own, fallback.as_ref(), &mut command);
    gpufrac_settings::record_job(&host.folder, &nesting::hand_down(is_nested, &mut command));
    let visible = match admitted.visible {
        None => gpus::visible(&args.place.gpu, &host, &settings, &tenant)?,
        placed => placed,
    };
    if !args.place.is_hard() {
        let seen = visible.clone().or_else(|| std::env::var(numbering::VISIBLE_DEVICES).ok());
        hard::check_unclaimed(&host, &seen.unwrap_or_default())?;
    }
    command.envs(visible.iter().flat_map(|ids| gpus::variables(ids, &args.place, &host)));
    gpus::keep_on_cuda(&mut command);
    libraries::warn_if_out_of_reach(program);
    if host.simulator.is_some() {
        say(format_args!(
            "running {} on a simulated GPU: kernels take time but compute nothing",
            tenant.name
        ));
    }
    Ok(command)
}
