//! `gpufrac set`.

use crate::host::{self, Host};
use crate::run::limits::LimitFlags;
use crate::text::{print_json, say};
use anyhow::{Result, ensure};
use gpufrac_api::{Request, Text};
use gpufrac_host::users::parse_user;
use gpufrac_policy::swap::Obstacle;
use gpufrac_policy::{GpuSelector, Mode, Placement, Swap, TenantName};
use gpufrac_settings::Layer;
use std::io::Write;
use std::num::NonZeroUsize;

#[derive(clap::Args)]
pub struct Args {
    /// The tenant. What the flags leave out stays as it is
    name: TenantName,
    /// Grant it these GPUs: nvidia-smi indices, UUIDs or '*' [default: those it has, else the best fit]
    #[arg(long, value_name = "G", value_delimiter = ',')]
    gpu: Vec<GpuSelector>,
    /// Grant its amounts on each of the N GPUs that fit best
    #[arg(long, value_name = "N", conflicts_with = "gpu")]
    gpus: Option<NonZeroUsize>,
    /// spread for the least busy GPU, or pack for the fullest [default: pack]
    #[arg(long, value_name = "HOW", conflicts_with = "gpu")]
    placement: Option<Placement>,
    /// Grant memory that processes with no grant still hold. The tenant gets it as they free it
    #[arg(long)]
    force: bool,
    /// Only this user's processes get the grant
    #[arg(long, value_name = "USER", value_parser = parse_user)]
    owner: Option<u32>,
    /// enforce, or observe to count what would be refused or delayed
    #[arg(long)]
    mode: Option<Mode>,
    /// A label for its metrics; those given replace those it has
    #[arg(long, value_name = "KEY=VALUE", value_parser = label)]
    label: Vec<(String, String)>,
    /// Print the grant as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    host: host::Choice,
    #[command(flatten)]
    limits: LimitFlags,
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    Ok((key.into(), value.into()))
}

pub fn run(args: &Args) -> Result<()> {
    let host = args.host.open_for_caller()?;
    let mut amounts = Layer { mode: args.mode, ..Layer::default() };
    args.limits.clone().apply(&mut amounts);
    let request = Request {
        gpu: args.gpu.iter().copied().map(Text).collect(),
        count: args.gpus.map(NonZeroUsize::get),
        owner_uid: args.owner,
        labels: (!args.label.is_empty()).then(|| args.label.iter().cloned().collect()),
        ..Request::for_amounts(&amounts)
    };
    ensure!(request != Request::default(), "nothing to set; give a flag such as --fraction 0.2");
    let placement = args.placement.map(Text);
    let request = Request { placement, must_be_free: !args.force, ..request };
    let grant = host.ask_daemon(|client| client.patch(&args.name, &request))?;
    if args.limits.swap == Some(Swap::On) && has_fixed_processes(&host, &args.name) {
        say(format_args!(
            "the processes that tenant {} is running stay resident until they are restarted",
            args.name
        ));
    }
    if args.json { print_json(&grant) } else { Ok(write!(std::io::stdout(), "{grant}")?) }
}

/// Whether the tenant is swappable, and has processes that started before it was.
fn has_fixed_processes(host: &Host, name: &TenantName) -> bool {
    let tenants = host.tenants_on_granted_gpus(name).into_iter();
    let ours = tenants.filter(|it| it.tenant.grant.is_some_and(|grant| grant.is_swappable()));
    ours.flat_map(|it| it.processes).any(|it| it.swap.obstacle == Some(Obstacle::StartedFixed))
}
