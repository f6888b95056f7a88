//! Finding the job a place as `run` does, with none of the caller's amounts.

use super::Args;
use super::job::interruptibly;
use crate::host::Host;
use crate::libraries;
use crate::run::tenant::{self, Tenant};
use crate::run::{admission, gpus, limits, nesting};
use anyhow::Result;
use gpufrac_host::Signals;
use gpufrac_policy::TenantName;
use gpufrac_settings::{Layer, Settings, TenantSetting, VARIABLES};
use std::io;
use std::process::Command;

/// Returns the job's command, and turns the caller's `settings` into the job's. `name` is the
/// tenant that the job declares.
pub fn prepare(
    args: &Args,
    name: &TenantName,
    host: &Host,
    settings: &mut Settings,
    signals: Signals,
) -> Result<Command> {
    let program = &args.command[0];
    let mut command = Command::new(program);
    let kept = ["GPUFRAC_LOG", "GPUFRAC_SYSROOT"];
    for variable in VARIABLES.into_iter().filter(|variable| !kept.contains(variable)) {
        command.env_remove(variable);
    }
    command.args(&args.command[1..]).env("LD_PRELOAD", libraries::preload_for_job()?);
    libraries::warn_if_out_of_reach(program);

    // Naming a tenant takes the job out of every level, but for a container's that the file fixes.
    settings.is_contained &= settings.file.tenant.is_some();
    settings.inherited_levels = settings.is_contained.into();
    settings.levels.truncate(settings.inherited_levels);
    settings.environment = Layer { memory: args.memory.clone(), ..Layer::default() };
    let visible = interruptibly(signals, || place(args, name, host, settings))?;
    command.envs(visible);
    settings.environment.tenant = Some(TenantSetting::Named(name.clone()));

    limits::export(&settings.environment, None, &mut command);
    // A tenant with no limit is only sampled. The whole card as its limit has all its work timed.
    command.env("GPUFRAC_TENANT", name.as_str()).env("GPUFRAC_COMPUTE_LIMIT", "1");
    // This outranks other tools' variables. It also keeps swappable tenants off the card.
    if settings.has_foreign_variables && args.memory.is_none() {
        command.env("GPUFRAC_MEMORY", "100%");
    }
    host.enter(&mut command);
    gpus::keep_on_cuda(&mut command);
    if args.json {
        command.stdout(io::stderr());
    }
    let tree = nesting::hand_down(false, &mut command);
    settings.levels.extend(Settings::new(Layer::default(), tree, |_| None)?.levels);
    Ok(command)
}

/// Returns the variables that show the job its GPUs.
fn place(
    args: &Args,
    name: &TenantName,
    host: &Host,
    settings: &Settings,
) -> Result<Vec<(&'static str, String)>> {
    let tenant = if settings.user.is_some() && args.memory.is_none() {
        tenant::resolve(settings, &host.folder, &args.command[0], false)?
    } else {
        let (name, variable) = (name.clone(), name.to_string());
        Tenant { name, variable, granted_gpus: Vec::new(), is_nested: false }
    };
    let mut flags = admission::Flags::default();
    (flags.gpu, flags.gpus, flags.wait) = (args.gpu.clone(), args.gpus, args.wait);
    let visible = match admission::admit(&flags, host, settings, &tenant)?.and_then(|it| it.visible)
    {
        None => gpus::visible(&flags.gpu, host, settings, &tenant)?,
        placed => placed,
    };
    Ok(visible.iter().flat_map(|ids| gpus::variables(ids, &flags, host)).collect())
}
