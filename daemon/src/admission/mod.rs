//! Turning a config into grants that the machine can keep.

mod capacity;
mod host_memory;
#[cfg(test)]
mod tests;

pub(crate) use capacity::{Request, check_card};
pub(crate) use host_memory::{check_host, overflow};

use crate::config::{Config, GroupConfig, TenantConfig};
use anyhow::{Result, ensure};
use capacity::check_all_have_memory;
use gpufrac_host::Card;
use gpufrac_policy::mig::Model;
use gpufrac_policy::{Bytes, GpuSelector, Grant, Grants, Limits, MAX_GPUS, Source};
use gpufrac_settings::Layer;
use gpufrac_table::MAX_GRANTS;

impl<'a> Request<'a> {
    fn of(tenant: &'a TenantConfig, card: &Card) -> Option<Self> {
        let limits = limits_on(tenant, card)?;
        Some(Self { name: &tenant.name, line: Some(tenant.line), limits, is_job: false })
    }
}

/// The grants that `config` asks for, if every card can keep all of its own.
pub fn admit(config: &Config, cards: &[Card]) -> Result<Grants> {
    ensure!(
        cards.len() <= MAX_GPUS,
        "this machine has {} GPUs and MIG devices, and gpufrac manages {MAX_GPUS} at most",
        cards.len()
    );
    let groups = config.groups.iter().map(|group| &group.tenant);
    config.tenants.iter().chain(groups).try_for_each(|tenant| check_gpus(tenant, cards))?;
    let requests_on = |card: &Card| -> Vec<_> {
        config.tenants.iter().filter_map(|it| Request::of(it, card)).collect()
    };
    let mut entries = Vec::new();
    for card in cards {
        check_card(card, cards, config.reserve, requests_on)?;
        check_all_have_memory(card, config.reserve, &requests_on(card))?;
        for tenant in &config.tenants {
            let Some(limits) = limits_on(tenant, card) else { continue };
            let (name, owner_uid) = (tenant.name.clone(), tenant.owner_uid);
            entries.push(Grant { name, gpu: card.uuid, owner_uid, limits });
        }
        check_count(entries.len())?;
    }
    for group in config.groups.iter().filter(|group| group.tenant.has_amount()) {
        entries.extend(members_grants(config, group, cards)?);
        check_count(entries.len())?;
    }
    Ok(Grants { reserve: config.reserve, entries, ..Grants::default() })
}

/// [`overflow`] of the config's tenants alone.
pub(crate) fn overflow_of(config: &Config, cards: &[Card]) -> Bytes {
    let on = |card: &Card| config.tenants.iter().filter_map(|it| Request::of(it, card)).collect();
    overflow(cards, config.reserve, on)
}

/// The shims' file holds no more.
pub(crate) fn check_count(grants: usize) -> Result<()> {
    ensure!(
        grants <= MAX_GRANTS,
        "there may be {MAX_GRANTS} grants at most, where a tenant or user counts once for each of \
         its GPUs; give some of them fewer GPUs"
    );
    Ok(())
}

/// They are set aside only while in use, so each need only fit an empty card.
fn members_grants(config: &Config, group: &GroupConfig, cards: &[Card]) -> Result<Vec<Grant>> {
    let members = config.users_of(group);
    let mut grants = Vec::new();
    for card in cards {
        let Some(request) = Request::of(&group.tenant, card) else { continue };
        let limits = request.limits;
        check_card(card, &[], config.reserve, |_| vec![request])?;
        let grant =
            |(uid, login): &(&u32, &String)| Grant::for_user(login, **uid, card.uuid, limits);
        grants.extend(members.iter().map(grant));
    }
    Ok(grants)
}

pub(crate) fn limits_on(tenant: &TenantConfig, card: &Card) -> Option<Limits> {
    tenant.gpus.iter().find(|selector| selector.matches(card.gpu()))?;
    tenant.instance.is_none_or(|instance| instance.matches(card)).then_some(())?;
    amounts_on(&tenant.amounts, card)
}

/// `None` if a list leaves the card out.
pub(crate) fn amounts_on(amounts: &Layer, card: &Card) -> Option<Limits> {
    let size = card.memory.filter(|_| card.mig_profile().is_none());
    let model = size.and_then(|size| Model::of_card(&card.name, size));
    let limits = amounts.limits_on_model(card.gpu(), model, Source::Grant).ok()?;
    Some(Limits { swap: limits.swap.filter(|_| can_swap(card)), ..limits })
}

/// Elsewhere a grant is fixed: nothing on a MIG device is swapped, and parts of a card of unknown
/// size can't be weighed against the host's memory.
pub(crate) fn can_swap(card: &Card) -> bool {
    card.mig_number.is_none() && card.memory.is_some()
}

/// A GPU that a tenant names is granted, or the config is refused: nothing is dropped in silence.
fn check_gpus(tenant: &TenantConfig, cards: &[Card]) -> Result<()> {
    let TenantConfig { name, line, .. } = tenant;
    ensure!(
        tenant.instance.is_none() || cards.iter().any(|card| limits_on(tenant, card).is_some()),
        "line {line}: no MIG device is the instance of tenant {name}; `gpufrac mig list` shows them"
    );
    let named = tenant.gpus.iter().copied().chain(tenant.amounts.selectors());
    for gpu in named.filter(|gpu| *gpu != GpuSelector::Any) {
        let named = || cards.iter().filter(|card| gpu.matches(card.gpu()));
        ensure!(
            named().next().is_some(),
            "line {line}: tenant {name} names GPU {gpu}, but this machine has {}",
            gpufrac_host::list_cards(cards)
        );
        ensure!(
            named().any(|card| limits_on(tenant, card).is_some()),
            "line {line}: tenant {name} names GPU {gpu} in one key and leaves it out of another"
        );
    }
    Ok(())
}
