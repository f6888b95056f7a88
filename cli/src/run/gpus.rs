//! Which GPUs a job sees.

use super::tenant::Tenant;
use crate::host::Host;
use anyhow::{Context, Result, ensure};
use gpufrac_daemon::api::{Request, Text};
use gpufrac_daemon::{Card, is_named_by, list_cards};
use gpufrac_policy::settings::Settings;
use gpufrac_policy::{Expected, Gpu, GpuSelector};
use std::str::FromStr;

pub const VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";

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

/// The value for [`VISIBLE_DEVICES`], if it has to change. It holds UUIDs, since CUDA may number
/// the GPUs in another order than `nvidia-smi`.
pub fn visible(
    flags: &[GpuFlag],
    host: &Host,
    settings: &Settings,
    tenant: &Tenant,
) -> Result<Option<String>> {
    let cards = || host.nvml().and_then(|nvml| nvml.cards());
    let may_use = |gpu: Gpu| {
        let is_granted = tenant.granted_gpus.is_empty() || tenant.granted_gpus.contains(&gpu.uuid);
        is_granted && settings.limits_on(gpu).is_ok()
    };
    if flags.is_empty() {
        // Most programs take the first GPU that they see, which has to be one that they may use.
        let mut selectors = settings.file.selectors().chain(settings.environment.selectors());
        let may_leave_out =
            !tenant.granted_gpus.is_empty() || selectors.any(|gpu| gpu != GpuSelector::Any);
        if !may_leave_out {
            return Ok(None);
        }
        let (cards, given) = (cards().unwrap_or_default(), given());
        let seen = seen(&cards, given.as_deref());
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
    let cards = cards().context("--gpu needs NVML to list the GPUs")?;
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

/// The entries of the caller's [`VISIBLE_DEVICES`].
fn given() -> Option<Vec<String>> {
    Some(
        std::env::var_os(VISIBLE_DEVICES)?.to_string_lossy().split(',').map(String::from).collect(),
    )
}

/// The cards that `given` names, in its order.
fn seen<'a>(cards: &'a [Card], given: Option<&[String]>) -> Vec<&'a Card> {
    let Some(given) = given else { return cards.iter().collect() };
    given.iter().flat_map(|entry| cards.iter().filter(|card| is_named_by(card, entry))).collect()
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
    host.nvml().and_then(|nvml| nvml.cards()).ok()
}

pub fn own_ids(host: &Host) -> Option<Vec<String>> {
    Some(own_cards(host)?.into_iter().map(|card| card.id).collect())
}

/// The part of a request that says which GPUs the daemon may give the job.
pub fn wanted(flags: &[GpuFlag], host: &Host) -> Result<Request> {
    let among = given();
    let Some(cards) = own_cards(host) else {
        let gpu = flags.iter().map(|flag| Text(flag.selector)).collect();
        return Ok(Request { gpu, among, ..Request::default() });
    };
    by_uuid(flags, among.as_deref(), &cards)
}

/// Numbers mean this process's `cards`, so the daemon is told only UUIDs.
fn by_uuid(flags: &[GpuFlag], given: Option<&[String]>, cards: &[Card]) -> Result<Request> {
    let uuid = |flag| Ok(Text(GpuSelector::Uuid(find(flag, cards)?.0.uuid)));
    Ok(Request {
        gpu: flags.iter().map(uuid).collect::<Result<_>>()?,
        among: Some(seen(cards, given).iter().map(|card| card.id.clone()).collect()),
        ..Request::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpufrac_policy::GpuUuid;

    #[test]
    fn a_confined_jobs_numbers_mean_its_own_gpus() {
        let cards = [(0, 7), (1, 5)].map(|(index, byte)| {
            let (uuid, name) = (GpuUuid([byte; 16]), String::new());
            Card {
                index,
                mig_number: None,
                gpu_instance: None,
                uuid,
                id: uuid.to_string(),
                name,
                memory: None,
            }
        });
        let request = by_uuid(&["0".parse().unwrap()], Some(&["1".into()]), &cards).unwrap();
        assert_eq!(request.gpu, [Text(GpuSelector::Uuid(cards[0].uuid))]);
        assert_eq!(request.among, Some(vec![cards[1].id.clone()]));
    }
}
