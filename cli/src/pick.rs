//! `gpufrac pick`.

use crate::host::{self, Host};
use crate::run::gpus;
use crate::run::numbering::Numbering;
use crate::text::{print, print_json};
use anyhow::{Result, ensure};
use gpufrac_api::{Pick, Unreachable};
use gpufrac_policy::TenantName;
use std::cell::LazyCell;

#[derive(clap::Args)]
#[command(after_help = "Example: gpu=$(gpufrac pick) && export CUDA_VISIBLE_DEVICES=$gpu\n\n\
    It prints the GPU's number, or its UUID where CUDA doesn't count as nvidia-smi does.")]
pub struct Args {
    /// Print JSON, with what the GPU has free
    #[arg(long)]
    json: bool,
    /// Choose this GPU, as `pick` printed it, if it has room and you aren't on another
    #[arg(long, value_name = "G")]
    prefer: Option<String>,
    /// Fail unless the daemon gives you a tenant of your own
    #[arg(long)]
    need_tenant: bool,
    #[command(flatten)]
    host: host::Choice,
}

pub fn run(args: &Args) -> Result<()> {
    let settings = host::read_settings()?;
    let host = args.host.open(&settings)?;
    let own = settings.user.map(|user| user.name);
    let numbering = LazyCell::new(|| Numbering::of(&host));
    // The caller can't be given another order, so a number has to be right in theirs.
    let printed = |id: &str| numbering.index(id).unwrap_or_else(|| id.into());
    let preferred = (args.prefer.as_ref())
        .filter(|_| !own.as_ref().is_some_and(|own| has_a_place(&host, own)))
        .and_then(|gpu| numbering.cards.iter().find(|card| printed(&card.id) == *gpu));
    // The variable is not consulted: it most likely holds the last pick, or nothing if that failed.
    let among = gpus::own_ids(&host);
    let gpu = host.ask_daemon(|client| {
        match preferred.map(|card| client.pick(&Pick { among: Some(vec![card.id.clone()]) })) {
            Some(Ok(gpu)) => Ok(gpu),
            Some(Err(error)) if error.is::<Unreachable>() => Err(error),
            _ => client.pick(&Pick { among }),
        }
    })?;
    ensure!(
        own.is_some() || !args.need_tenant,
        "you have no tenant of your own: no group of yours has a quota in the daemon's config"
    );
    if args.json { print_json(&gpu) } else { print(&[printed(&gpu.uuid)]) }
}

/// Whether the amounts of the user's `own` tenant are set aside on any GPU.
fn has_a_place(host: &Host, own: &TenantName) -> bool {
    host.tenants_on_granted_gpus(own).iter().any(|entry| entry.tenant.reserved().is_some())
}
