//! `gpufrac swap-out` and `gpufrac swap-in`. Each process swaps itself, so these only ask and watch.

mod errand;
mod report;

use crate::advise::parse_duration;
use crate::host::{self, Host};
use crate::interrupt;
use crate::text::say;
use anyhow::{Result, ensure};
use gpufrac_host::snapshot::login;
use gpufrac_policy::swap::Residence;
use gpufrac_policy::{GpuUuid, Tenant, TenantName};
use gpufrac_table::{Folder, ProcessSnapshot, SwapRequest, TenantSnapshot, current_uid};
use report::Report;
use std::process::ExitCode;
use std::time::{Duration, Instant};

pub use errand::{Errand, Outcome, carry_out};

pub const OUT_HELP: &str = "A program's next CUDA call brings its memory back, so a busy program \
    comes straight back.\nThe tenant has to be swappable, and yours unless you are root.";
pub const IN_HELP: &str = "Like any CUDA call, this waits for room on the card. Idle swappable \
    tenants make way at once,\nand busy ones at the end of their turns.";

/// A shorter wait for room isn't worth a line.
const QUIET_WAIT: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    /// The tenant, as `gpufrac status` names it
    name: TenantName,
    /// Give up after this long, and take the request back
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = parse_duration)]
    timeout: Duration,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    host: host::Choice,
}

pub fn run(args: &Args, way: SwapRequest) -> Result<ExitCode> {
    let (host, name) = (args.host.open_for_caller()?, &args.name);
    let mut errands = Vec::new();
    for (gpu, entry) in find(&host, name)? {
        // One whose swap has since been turned off may still have memory to bring back.
        let is_out = entry.processes.iter().any(|it| it.swap.residence == Residence::SwappedOut);
        ensure!(
            entry.tenant.limits.is_swappable() || (way == SwapRequest::In && is_out),
            "tenant {name} is fixed, so it is never swapped; start it with `gpufrac run --swap`, \
             or give its grant `swap = true`"
        );
        errands.extend(entry.processes.iter().map(|process| Errand::new(gpu, process)));
    }
    let (began, mut has_said) = (Instant::now(), false);
    interrupt::deferred(|signals| {
        carry_out(&host.folder, way, &mut errands, |errands, pause| {
            if !has_said && began.elapsed() > QUIET_WAIT && errands.iter().any(|it| it.is_waiting) {
                say(format_args!("tenant {name} is waiting for room on the card"));
                has_said = true;
            }
            interrupt::sleep(signals, pause).map(|()| began.elapsed() < args.timeout)
        })
    })?;
    Report::new(name, way, &errands, began.elapsed()).print(args.json)
}

/// A child of ours, on the first GPU that it has joined.
pub fn find_process(folder: &Folder, pid: u32) -> Option<(GpuUuid, Tenant, ProcessSnapshot)> {
    let grants = folder.grants().ok()?.unwrap_or_default();
    folder.gpus().ok()?.into_iter().find_map(|gpu| {
        folder.snapshot(gpu, None, &grants, None).ok()?.tenants.into_iter().find_map(|entry| {
            let mut processes = entry.processes.into_iter();
            Some((
                gpu,
                entry.tenant,
                processes.find(|it| it.pid == pid && it.shares_pid_namespace)?,
            ))
        })
    })
}

/// The tenant on each GPU. Users may pick the same name, and root means all of theirs.
fn find(host: &Host, name: &TenantName) -> Result<Vec<(GpuUuid, TenantSnapshot)>> {
    let folder = &host.folder;
    let grants = folder.grants()?.unwrap_or_default();
    let mut gpus = folder.gpus()?;
    gpus.extend(grants.entries.iter().filter(|it| it.name == *name).map(|grant| grant.gpu));
    gpus.sort();
    gpus.dedup();
    let mut found = Vec::new();
    for gpu in gpus {
        let tenants = folder.snapshot(gpu, None, &grants, None)?.tenants.into_iter();
        found.extend(tenants.filter(|it| it.tenant.name == *name).map(|entry| (gpu, entry)));
    }
    ensure!(
        !found.is_empty(),
        "there is no tenant {name} in {:?}; `gpufrac status` lists the tenants{}",
        folder.path(),
        host.daemon_hint()
    );
    let caller = current_uid();
    let stranger = |(_, entry): &(_, TenantSnapshot)| {
        entry.processes.iter().map(|it| it.owner_uid).find(|uid| caller != 0 && *uid != caller)
    };
    if let Some(other) = found.iter().find_map(stranger) {
        found.retain(|it| stranger(it).is_none() && !it.1.processes.is_empty());
        ensure!(
            !found.is_empty(),
            "tenant {name} has processes of user {}, and only root may swap another user's tenant",
            login(other)
        );
    }
    Ok(found)
}
