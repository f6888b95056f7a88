//! `gpufrac run --isolation hard`: a GPU instance that the job has to itself.

use crate::daemon::say_if_unresponsive;
use crate::host::Host;
use crate::text::say;
use anyhow::{Context, Result, bail, ensure};
use gpufrac_api::Client;
use gpufrac_host::mig::{InstanceClaim, MigGpu, claimant, describe_process, survey_working};
use gpufrac_host::nvml::MigDevice;
use gpufrac_host::{choose, is_among};
use gpufrac_policy::mig::ProfileName;
use gpufrac_policy::{Gpu, GpuSelector, GpuUuid, Memory, PerGpu, TenantName};
use gpufrac_settings::Layer;
use procfs::process::Process;
use std::time::Duration;

const RETRY_PERIOD: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Isolation {
    /// Limits enforced by the shim
    #[default]
    Soft,
    /// A MIG instance to itself: of --profile, or the smallest with --memory
    Hard,
}

/// Which instances will do.
struct Wanted<'a> {
    gpus: &'a [GpuSelector],
    profile: Option<ProfileName>,
    memory: Option<PerGpu<Memory>>,
    among: Option<Vec<String>>,
}

/// Claims an idle instance for as long as this process tree lives, and makes `amounts` all of it.
pub fn claim(
    host: &Host,
    gpus: &[GpuSelector],
    amounts: &mut Layer,
    waits: bool,
) -> Result<GpuUuid> {
    ensure!(
        amounts.fraction.is_none() && amounts.compute.is_none(),
        "a MIG instance is sized by --profile or --memory, not by a fraction or a share"
    );
    let profile = amounts.profile.take().map(|profile| profile.name);
    if let Some(name) = profile.filter(|name| !name.is_whole()) {
        bail!("{name} shares its memory with other compute instances; ask for {}", name.whole());
    }
    let among = if gpus.is_empty() { crate::run::gpus::given_ids(host) } else { None };
    let wanted = Wanted { gpus, profile, memory: amounts.memory.take(), among };
    amounts.fraction = Some("1".parse()?);
    let mut has_said = false;
    loop {
        match wanted.try_claim(host)? {
            Ok(uuid) => return Ok(uuid),
            Err(why) if !waits => bail!("{why}; --wait would wait for one"),
            Err(why) if !std::mem::replace(&mut has_said, true) => {
                say(format_args!("waiting: {why}"))
            }
            Err(_) => std::thread::sleep(RETRY_PERIOD),
        }
    }
}

/// Fails if another job has one of these devices, given as in `CUDA_VISIBLE_DEVICES`, to itself.
pub fn check_unclaimed(host: &Host, visible: &str) -> Result<()> {
    for id in visible.split(',') {
        if let Some(pid) = claimant(&host.folder, id.trim()).filter(|&pid| !descends_from(pid)) {
            bail!("{} has {id} to itself; choose another with --gpu", describe_process(pid));
        }
    }
    Ok(())
}

impl Wanted<'_> {
    /// The inner error says that all are taken. NVML is closed again, so a waiter blocks no change.
    fn try_claim(&self, host: &Host) -> Result<Result<GpuUuid, String>> {
        let nvml = host.nvml().context("--isolation hard needs NVML")?;
        let mut gpus = survey_working(&nvml)?;
        let cards = nvml.cards()?;
        let is_visible =
            |id: &str| cards.iter().any(|it| it.id == id && is_among(it, self.among.as_ref()));
        gpus.iter_mut().for_each(|gpu| gpu.devices.retain(|device| is_visible(&device.id)));
        let candidates = self.candidates(&gpus)?;
        // Any request makes a daemon drop the grants of jobs that have just ended.
        let _ = Client::find(&host.folder)
            .map(|client| client.grants().inspect_err(say_if_unresponsive));
        let grants = host.folder.grants()?.unwrap_or_default();
        let mut taken = Vec::new();
        for (device, uuid) in candidates {
            // A user's own grant covers every device, and takes room only while it is in use.
            let is_named = |name: &&TenantName| name.login().is_none();
            let granted = grants.entries.iter().filter(|grant| grant.gpu == uuid);
            let user = (device.pids.first().map(|pid| describe_process(*pid))).or(granted
                .map(|grant| &grant.name)
                .find(is_named)
                .map(|name| format!("tenant {name}")));
            if user.is_none()
                && let Some(claim) = InstanceClaim::take(&host.folder, &device.id)?
            {
                claim.keep();
                return Ok(Ok(uuid));
            }
            taken.extend(user.or_else(|| claimant(&host.folder, &device.id).map(describe_process)));
        }
        Ok(Err(format!("every MIG instance that would do is taken, by {}", taken.join(", "))))
    }

    /// Smallest first.
    fn candidates<'a>(&self, gpus: &'a [MigGpu]) -> Result<Vec<(&'a MigDevice, GpuUuid)>> {
        let is_device = |selector: &GpuSelector| {
            let mut devices = gpus.iter().flat_map(|gpu| &gpu.devices);
            devices.any(|device| device.id.parse() == Ok(*selector))
        };
        let (devices, parents): (Vec<_>, Vec<_>) = self.gpus.iter().copied().partition(is_device);
        let chosen = choose(gpus, &parents, MigGpu::identify)?;
        let mut found = Vec::new();
        for gpu in gpus {
            let is_chosen = (devices.is_empty() || !parents.is_empty())
                && chosen.iter().any(|other| other.index == gpu.index);
            for device in &gpu.devices {
                let uuid = device.id.parse()?;
                let is_named = is_chosen || devices.contains(&GpuSelector::Uuid(uuid));
                if is_named && self.suits(device, Gpu { uuid, index: Some(gpu.index) })? {
                    found.push((device, uuid));
                }
            }
        }
        found.sort_by_key(|(device, _)| (device.memory, device.name));
        ensure!(
            gpus.iter().any(|gpu| gpu.mode.is_some()),
            "no GPU here has MIG; without --isolation hard, --profile gives a MIG-sized slice of any GPU"
        );
        ensure!(
            !found.is_empty(),
            "no MIG instance would do; `gpufrac mig list` shows them, and `gpufrac mig create {}` makes one",
            self.profile.map_or("PROFILE".into(), |name| name.to_string())
        );
        Ok(found)
    }

    fn suits(&self, device: &MigDevice, gpu: Gpu) -> Result<bool> {
        let is_large_enough = match self.memory.as_ref().map(|memory| memory.on(gpu)) {
            None => true,
            Some(None) => false,
            Some(Some(Memory::Bytes(bytes))) => device.memory.is_some_and(|has| has >= bytes),
            Some(Some(Memory::Part(_))) => {
                bail!("give --memory as a size, such as 8GiB, to choose a MIG instance")
            }
        };
        let is_kind =
            |name: ProfileName| name.is_whole() && self.profile.is_none_or(|it| it == name);
        Ok(is_large_enough && device.name.is_some_and(is_kind))
    }
}

/// A `run` inside a hard job is part of that job.
fn descends_from(ancestor: u32) -> bool {
    let parent =
        |&pid: &u32| Some(Process::new(pid.cast_signed()).ok()?.stat().ok()?.ppid.cast_unsigned());
    std::iter::successors(Some(std::process::id()), parent).any(|pid| pid == ancestor)
}
