//! Which GPUs a job sees.

use super::admission::Flags;
use super::numbering::{Numbering, VISIBLE_DEVICES};
use super::tenant::Tenant;
use crate::host::Host;
use anyhow::{Context, Result, ensure};
use gpufrac_api::{Request, Text};
use gpufrac_host::{Card, list_cards};
use gpufrac_policy::{Expected, Gpu, GpuSelector, GpuUuid};
use gpufrac_settings::{Layer, Settings};
use std::process::Command;
use std::str::FromStr;

#[derive(Clone)]
pub struct GpuFlag {
    pub selector: GpuSelector,
    /// NVML doesn't list MIG instances among its GPUs, so these go to CUDA as they are.
    pub is_mig: bool,
}

impl FromStr for GpuFlag {
    type Err = Expected;

    fn from_str(text: &str) -> Result<Self, Expected> {
        let selector = (text.parse().ok().filter(|selector| *selector != GpuSelector::Any))
            .ok_or(Expected("a GPU's index or whole UUID, as `nvidia-smi -L` prints them"))?;
        Ok(Self { selector, is_mig: text.trim().to_ascii_uppercase().starts_with("MIG-") })
    }
}

/// The UUIDs of the GPUs to show the job, with commas, if they aren't those that the caller sees.
pub fn visible(
    flags: &[GpuFlag],
    host: &Host,
    settings: &Settings,
    tenant: &Tenant,
) -> Result<Option<String>> {
    let may_use = |gpu: Gpu| {
        let is_granted = tenant.granted_gpus.is_empty() || tenant.granted_gpus.contains(&gpu.uuid);
        is_granted && settings.limits_on(gpu).is_ok()
    };
    if flags.is_empty() {
        // Most programs take the first GPU that they see, which has to be one that they may use.
        let mut selectors = settings.selectors();
        let may_leave_out =
            !tenant.granted_gpus.is_empty() || selectors.any(|gpu| gpu != GpuSelector::Any);
        if !may_leave_out {
            return Ok(None);
        }
        let numbering = Numbering::of(host);
        let (cards, given) = (&numbering.cards, numbering.given());
        let seen: Vec<_> = match &given {
            Some(given) => given.iter().filter_map(|uuid| numbering.card(*uuid)).collect(),
            None => cards.iter().collect(),
        };
        let usable: Vec<_> =
            seen.iter().filter(|card| may_use(card.gpu())).map(|card| card.id.as_str()).collect();
        ensure!(
            given.is_none() || seen.is_empty() || !usable.is_empty(),
            "tenant {} may use no GPU in {VISIBLE_DEVICES}: its grant or its amounts name other \
             GPUs only; unset the variable, or name one of those",
            tenant.name
        );
        return Ok((1..seen.len()).contains(&usable.len()).then(|| usable.join(",")));
    }
    let cards = host.cards().context("--gpu needs NVML to list the GPUs")?;
    let mut ids = Vec::new();
    for flag in flags {
        let (gpu, id) = find(flag, &cards)?;
        ensure!(
            may_use(gpu),
            "tenant {} may not use GPU {}: its grant or its amounts name other GPUs only",
            tenant.name,
            flag.selector
        );
        ensure!(!ids.contains(&id), "--gpu names GPU {} twice", flag.selector);
        ids.push(id);
    }
    Ok(Some(ids.join(",")))
}

/// The variables that show the job the GPUs with these UUIDs: none if the caller's do already.
pub fn variables(ids: &str, flags: &Flags, host: &Host) -> Vec<(&'static str, String)> {
    let numbering = Numbering::of(host);
    let mut ids: Vec<_> = ids.split_terminator(',').collect();
    let given = numbering.given();
    if let Some(given) = given.as_ref().filter(|_| flags.gpu.is_empty()) {
        ids.sort_by_key(|id| given.iter().position(|uuid| id.parse() == Ok(*uuid)));
    }
    // A job that asks for GPUs by a flag is told which it got, even if it got them all.
    let is_asked = !flags.gpu.is_empty() || flags.gpus.is_some();
    let all = || numbering.all().filter(|_| !is_asked);
    let chosen: Vec<GpuUuid> = ids.iter().filter_map(|id| id.parse().ok()).collect();
    if given.or_else(all) == Some(chosen) { Vec::new() } else { numbering.variables(&ids) }
}

/// The same for a container that is given all the GPUs of this machine, or `by_uuid` any of them.
pub fn container_variables(
    gpu: GpuUuid,
    by_uuid: bool,
    numbering: &Numbering,
) -> Vec<(&'static str, String)> {
    // A grant doesn't say whether its UUID starts with `GPU-` or `MIG-`.
    let id = numbering.card(gpu).map_or_else(|| gpu.to_string(), |card| card.id.clone());
    if numbering.all() == Some(vec![gpu]) {
        Vec::new()
    } else if by_uuid {
        vec![(VISIBLE_DEVICES, id)]
    } else {
        numbering.variables(&[&id])
    }
}

/// Ollama would reach the GPUs that CUDA doesn't show it through Vulkan, which isn't metered.
pub fn keep_on_cuda(command: &mut Command) {
    const SWITCH: &str = "OLLAMA_VULKAN";
    if std::env::var_os(SWITCH).is_none_or(|value| value.is_empty()) {
        command.env(SWITCH, "0");
    }
}

fn find(flag: &GpuFlag, cards: &[Card]) -> Result<(Gpu, String)> {
    match (cards.iter().find(|card| flag.selector.matches(card.gpu())), flag.selector) {
        (Some(card), _) => Ok((card.gpu(), card.id.clone())),
        (None, GpuSelector::Uuid(uuid)) if flag.is_mig => {
            Ok((Gpu { uuid, index: None }, uuid.to_string().replacen("GPU", "MIG", 1)))
        }
        (None, missing) => {
            anyhow::bail!("there is no GPU {missing}; this machine has {}", list_cards(cards))
        }
    }
}

/// The GPUs that this process can open, where they may be fewer than the daemon's and numbered
/// otherwise. Elsewhere NVML is left alone, since it is slow to start.
fn own_cards(host: &Host) -> Option<Vec<Card>> {
    const SET_WHERE_CONFINED: [&str; 2] = ["NVIDIA_VISIBLE_DEVICES", "SLURM_JOB_ID"];
    SET_WHERE_CONFINED.iter().find_map(std::env::var_os)?;
    host.cards().ok()
}

pub fn own_ids(host: &Host) -> Option<Vec<String>> {
    own_cards(host).map(ids)
}

fn ids(cards: Vec<Card>) -> Vec<String> {
    cards.into_iter().map(|card| card.id).collect()
}

/// The UUIDs of the GPUs that the caller's [`VISIBLE_DEVICES`] shows. `None` if it is unset.
pub fn given_ids(host: &Host) -> Option<Vec<String>> {
    std::env::var_os(VISIBLE_DEVICES).and_then(|_| Numbering::of(host).given_ids())
}

/// A request for `amounts` on the GPUs that the daemon may give the job.
pub fn request(flags: &[GpuFlag], host: &Host, amounts: &Layer) -> Result<Request> {
    let cards = own_cards(host);
    // Numbers mean this process's cards, so then the daemon is told only UUIDs.
    let selector = |flag: &GpuFlag| match &cards {
        Some(cards) => find(flag, cards).map(|(gpu, _)| Text(GpuSelector::Uuid(gpu.uuid))),
        None => Ok(Text(flag.selector)),
    };
    let gpu = flags.iter().map(selector).collect::<Result<_>>()?;
    Ok(Request { gpu, among: given_ids(host).or(cards.map(ids)), ..Request::for_amounts(amounts) })
}
