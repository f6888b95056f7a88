//! Asking the daemon for a job's place.

use super::gpus::{self, GpuFlag};
use super::numbering::VISIBLE_DEVICES;
use super::tenant::Tenant;
use crate::host::Host;
use crate::mig::hard::{self, Isolation};
use crate::text::say;
use anyhow::{Result, bail, ensure};
use gpufrac_api::{ApiError, Client, Code, GrantView, Pick, Request, Text, Unreachable};
use gpufrac_policy::{GpuSelector, Placement, TenantName};
use gpufrac_settings::Settings;
use std::num::NonZeroUsize;
use std::time::Duration;

/// How often a waiting job looks for a daemon that has gone.
const RETRY_PERIOD: Duration = Duration::from_millis(250);

#[derive(clap::Args, Default)]
pub struct Flags {
    /// Show it only these GPUs: nvidia-smi indices or UUIDs [default: the daemon chooses]
    #[arg(long, value_name = "G", value_delimiter = ',')]
    pub gpu: Vec<GpuFlag>,
    /// Take its amounts on each of N GPUs, which the daemon chooses
    #[arg(long, value_name = "N", conflicts_with = "gpu")]
    pub gpus: Option<NonZeroUsize>,
    /// If nothing fits, queue until something does
    #[arg(long)]
    pub wait: bool,
    /// spread for the least busy GPU, or pack for the fullest [default: spread unless it has a share]
    #[arg(long, value_name = "HOW", conflicts_with = "gpu")]
    placement: Option<Placement>,
    /// What keeps the job apart from others
    #[arg(long, value_enum, default_value_t)]
    isolation: Isolation,
}

impl Flags {
    pub fn is_hard(&self) -> bool {
        self.isolation == Isolation::Hard
    }

    /// With hard isolation, claims a MIG instance and makes this a job that asks for all of it.
    pub fn isolate(&mut self, host: &Host, settings: &mut Settings) -> Result<()> {
        if self.is_hard() {
            ensure!(self.gpus.is_none(), "--isolation hard gives one instance; leave out --gpus");
            let gpus: Vec<_> = self.gpu.iter().map(|flag| flag.selector).collect();
            let uuid = hard::claim(host, &gpus, &mut settings.environment, self.wait)?;
            self.gpu = vec![GpuFlag { selector: GpuSelector::Uuid(uuid), is_mig: true }];
            self.wait &= Client::find(&host.folder).is_some();
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct Admitted {
    /// The UUIDs of the GPUs to show it, with commas, unless the job's flags say.
    pub visible: Option<String>,
    /// The grant was made from the job's amounts. They must hold only while it doesn't, or `set`
    /// could never raise them.
    pub holds_amounts: bool,
}

/// `None` if the job is to run on its own settings.
pub fn admit(
    flags: &Flags,
    host: &Host,
    settings: &Settings,
    tenant: &Tenant,
) -> Result<Option<Admitted>> {
    let needs_daemon = flags.wait || flags.gpus.is_some();
    if let Some(job) = &settings.job {
        ensure!(!needs_daemon, "--wait and --gpus can't add to what Slurm gave job {}", job.id);
        return Ok(None);
    }
    let Some(client) = Client::find(&host.folder) else {
        let path = host.folder.path();
        ensure!(!needs_daemon, "--wait and --gpus need a daemon, and none serves {path:?}");
        return Ok(None);
    };
    let is_new = tenant.granted_gpus.is_empty();
    let is_apart =
        settings.file.tenant.is_none() && !tenant.is_nested && !tenant.variable.is_empty();
    let can_start = settings.environment.has_limit() && is_apart;
    let start = || start(flags, host, settings, tenant, &client);
    let outcome = if !is_new {
        match join(flags, host, tenant, &client) {
            // The grant was that of a job of the same name, which has just ended.
            Err(error) if can_start && is_refusal(&error, Code::NotFound) => start(),
            joined => joined,
        }
    } else if can_start {
        start()
    } else {
        ensure!(
            !needs_daemon || is_apart,
            "--wait and --gpus need a tenant of the job's own, and this job is part of its caller's \
             or has GPUFRAC_SCOPE=process; name one with --tenant"
        );
        ensure!(!needs_daemon, "--wait and --gpus need an amount, such as --memory 8GiB");
        return Ok(None);
    };
    match outcome {
        Err(error) if error.is::<Unreachable>() && !needs_daemon => {
            if is_new {
                say("the daemon is down, so this job is held to its limits but has no grant");
            }
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}

fn start(
    flags: &Flags,
    host: &Host,
    settings: &Settings,
    tenant: &Tenant,
    client: &Client,
) -> Result<Admitted> {
    let (count, wait) = (flags.gpus.map(NonZeroUsize::get), flags.wait);
    let amounts = gpus::request(&flags.gpu, host, &settings.environment)?;
    let request = Request { count, wait, placement: flags.placement.map(Text), ..amounts };
    let job = ask(client, &tenant.name, &request)?;
    Ok(Admitted { visible: Some(ids(&job).join(",")), holds_amounts: true })
}

/// Returns the tenant's grant once the job may start.
fn ask(client: &Client, tenant: &TenantName, request: &Request) -> Result<GrantView> {
    let wait = request.wait;
    let mut job = match persist(wait, || client.start_job(tenant, request)) {
        Err(error) if is_refusal(&error, Code::NoRoom) => bail!("{error}. --wait would queue it"),
        job => job?,
    };
    if let Some(position) = job.queue_position {
        let why = job.waiting_because.as_deref().unwrap_or("no room");
        say(format_args!("{} is waiting, number {position} in the queue: {why}", job.name));
    }
    let name = TenantName::lossy(&job.name);
    while job.queue_position.is_some() {
        job = match persist(wait, || client.await_grant(&name)) {
            Err(error) if is_refusal(&error, Code::NotFound) => {
                bail!("job {name} was taken out of the queue")
            }
            job => job?,
        };
    }
    // A job that waits for a place in a tenant does so under a name of its own.
    if name == *tenant { Ok(job) } else { ask(client, tenant, request) }
}

/// The tenant has its GPUs already.
fn join(flags: &Flags, host: &Host, tenant: &Tenant, client: &Client) -> Result<Admitted> {
    let is_left_to_us = flags.gpu.is_empty() && std::env::var_os(VISIBLE_DEVICES).is_none();
    ensure!(
        !flags.wait || tenant.name.login().is_none(),
        "--wait needs an amount, such as --memory 8GiB"
    );
    let grant = ask(client, &tenant.name, &Request { wait: flags.wait, ..Request::default() })?;
    let count = flags.gpus.map_or(grant.gpus.len(), NonZeroUsize::get);
    ensure!(
        count == grant.gpus.len(),
        "tenant {} has a grant on {} of the GPUs already; `gpufrac set --gpus {count}` changes that",
        tenant.name,
        grant.gpus.len()
    );
    let among = gpus::own_ids(host);
    let visible = if !is_left_to_us {
        None
    } else if tenant.name.login().is_some() && flags.gpus.is_none() {
        Some(client.pick(&Pick { among })?.uuid)
    } else {
        let is_ours =
            |id: &&str| among.as_ref().is_none_or(|it: &Vec<_>| it.iter().any(|it| it == id));
        Some(ids(&grant).into_iter().filter(is_ours).collect::<Vec<_>>().join(","))
    };
    Ok(Admitted { visible, holds_amounts: false })
}

fn is_refusal(error: &anyhow::Error, code: Code) -> bool {
    error.downcast_ref().is_some_and(|refusal: &ApiError| refusal.code == code)
}

fn ids(grant: &GrantView) -> Vec<&str> {
    grant.gpus.iter().map(|slice| slice.uuid.as_str()).collect()
}

/// A job that `waits` outlasts a restart of the daemon, which keeps its place.
fn persist<T>(waits: bool, call: impl Fn() -> Result<T>) -> Result<T> {
    let mut has_said = false;
    loop {
        match call().inspect_err(crate::daemon::say_if_unresponsive) {
            Err(error) if waits && error.is::<Unreachable>() => {
                if !std::mem::replace(&mut has_said, true) {
                    say("the daemon is down; waiting for it");
                }
                std::thread::sleep(RETRY_PERIOD);
            }
            outcome => return outcome,
        }
    }
}
