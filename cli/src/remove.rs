//! `gpufrac remove`.

use crate::host;
use crate::text::say;
use anyhow::{Context, Result};
use gpufrac_policy::TenantName;

#[derive(clap::Args)]
pub struct Args {
    /// The tenant. Its processes keep running
    name: TenantName,
    #[command(flatten)]
    host: host::Choice,
}

pub fn run(args: &Args) -> Result<()> {
    let host = args.host.open_for_caller()?;
    let (name, folder) = (&args.name, &host.folder);
    let grants = folder.grants()?.unwrap_or_default();
    let gpus = grants.entries.iter().filter(|grant| grant.name == *name);
    let is_running = gpus
        .filter_map(|grant| folder.snapshot(grant.gpu, None, &grants, None).ok())
        .flat_map(|gpu| gpu.tenants)
        .any(|it| it.tenant.name == *name && !it.processes.is_empty());
    host.ask_daemon(|client| client.remove(name))?
        .with_context(|| format!("tenant {name} has no grant"))?;
    if folder.grants()?.is_some_and(|now| now.entries.iter().any(|grant| grant.name == *name)) {
        say(format_args!("tenant {name} has the config's amounts again"));
    } else if is_running {
        say(format_args!("the processes of {name} keep running, on their own settings"));
    }
    Ok(())
}
