//! Turning a config into grants that the machine can keep.

use crate::{Card, Config, GroupConfig, TenantConfig};
use anyhow::{Context, Result, bail, ensure};
use gpufrac_policy::mig::Model;
use gpufrac_policy::placement::Amount;
use gpufrac_policy::settings::Layer;
use gpufrac_policy::{
    Bytes, GpuSelector, Grant, Grants, Limits, Share, Source, TenantName, is_system_user,
};

/// What one tenant asks of one card.
pub(crate) struct Request<'a> {
    pub name: &'a TenantName,
    /// In the config. `None` if it was made through the API.
    pub line: Option<usize>,
    pub limits: Limits,
}

impl<'a> Request<'a> {
    fn of(tenant: &'a TenantConfig, card: &Card) -> Option<Self> {
        Some(Self { name: &tenant.name, line: Some(tenant.line), limits: limits_on(tenant, card)? })
    }

    fn origin(&self) -> String {
        self.line.map_or("`set` or `run`".into(), |line| format!("line {line}"))
    }
}

/// The grants that `config` asks for, if every card can keep all of its own.
pub fn admit(config: &Config, cards: &[Card]) -> Result<Grants> {
    let groups = config.groups.iter().map(|group| &group.tenant);
    config.tenants.iter().chain(groups).try_for_each(|tenant| check_gpus(tenant, cards))?;
    let mut entries = Vec::new();
    for card in cards {
        let here = || config.tenants.iter().filter_map(|it| Some((it, Request::of(it, card)?)));
        let requests: Vec<_> = here().map(|(_, request)| request).collect();
        check_card(card, config.reserve, &requests)?;
        check_siblings(card, cards, config.reserve, |card| {
            config.tenants.iter().filter_map(|tenant| Request::of(tenant, card)).collect()
        })?;
        check_all_have_memory(card, config.reserve, &requests)?;
        entries.extend(here().map(|(tenant, Request { limits, .. })| Grant {
            name: tenant.name.clone(),
            gpu: card.uuid,
            owner_uid: tenant.owner_uid,
            limits,
        }));
    }
    for group in config.groups.iter().filter(|group| group.tenant.has_amount()) {
        entries.extend(members_grants(config, group, cards)?);
    }
    Ok(Grants { reserve: config.reserve, entries })
}

/// They are set aside only while in use, so each need only fit an empty card.
fn members_grants(config: &Config, group: &GroupConfig, cards: &[Card]) -> Result<Vec<Grant>> {
    let members = group.members.iter().flat_map(|members| &members.users);
    let is_ours = |uid| config.group_of(uid).is_some_and(|first| std::ptr::eq(first, group));
    let members: Vec<_> =
        members.filter(|(uid, _)| !is_system_user(**uid) && is_ours(**uid)).collect();
    let mut grants = Vec::new();
    for card in cards {
        let Some(request) = Request::of(&group.tenant, card) else { continue };
        let limits = request.limits;
        check_card(card, config.reserve, &[request])?;
        let grant =
            |(uid, login): &(&u32, &String)| Grant::for_user(login, **uid, card.uuid, limits);
        grants.extend(members.iter().map(grant));
    }
    Ok(grants)
}

pub(crate) fn check_card(card: &Card, reserve: Bytes, requests: &[Request]) -> Result<()> {
    check_parts(card, "time", requests, Limits::share)?;
    match card.memory {
        Some(memory) => check_memory(card, memory, reserve, requests),
        None => check_memory_parts(card, requests),
    }
}

/// The grants on the compute instances of one GPU instance have to fit its memory together.
pub(crate) fn check_siblings<'a>(
    card: &Card,
    cards: &[Card],
    reserve: Bytes,
    requests_on: impl Fn(&Card) -> Vec<Request<'a>>,
) -> Result<()> {
    let siblings: Vec<_> = cards.iter().filter(|other| other.shares_memory_with(card)).collect();
    let Some(memory) = card.memory.filter(|_| !siblings.is_empty()) else { return Ok(()) };
    let requests: Vec<_> = [card].into_iter().chain(siblings).flat_map(requests_on).collect();
    check_memory(card, memory, reserve, &requests)
        .context("the compute instances of one GPU instance share its memory")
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
    amounts.limits_on_model(card.gpu(), model, Source::Grant).ok()
}

/// The cards by index and UUID.
pub fn list(cards: &[Card]) -> String {
    let present: Vec<_> = cards.iter().map(|it| format!("{} ({})", it.index, it.id)).collect();
    if present.is_empty() { "none".into() } else { present.join(", ") }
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
            list(cards)
        );
        ensure!(
            named().any(|card| limits_on(tenant, card).is_some()),
            "line {line}: tenant {name} names GPU {gpu} in one key and leaves it out of another"
        );
    }
    Ok(())
}

/// Without the card's size, only parts of it can be checked.
fn check_memory_parts(card: &Card, requests: &[Request]) -> Result<()> {
    if let Some(request) = requests.iter().find(|r| r.limits.memory_bytes.is_some()) {
        bail!(
            "{}: NVML can't report the size of GPU {}, so give the memory of tenant {} as a \
             part of it, such as \"25%\"",
            request.origin(),
            card.index,
            request.name
        );
    }
    check_parts(card, "memory", requests, |limits| Some(limits.memory_part?.value))
}

fn check_parts(
    card: &Card,
    what: &str,
    requests: &[Request],
    part: impl Fn(&Limits) -> Option<Share>,
) -> Result<()> {
    let billionths = |limits: &Limits| part(limits).map(|part| u64::from(part.billionths()));
    let percent = |billionths: u64| format!("{}%", billionths as f64 / 1e7);
    let total: u64 = requests.iter().filter_map(|request| billionths(&request.limits)).sum();
    ensure!(
        total <= Share::WHOLE.billionths().into(),
        "the grants on GPU {} add up to {} of its {what}: {}",
        card.index,
        percent(total),
        itemise(requests, |limits| billionths(limits).map(percent))
    );
    Ok(())
}

fn check_memory(card: &Card, memory: Bytes, reserve: Bytes, requests: &[Request]) -> Result<()> {
    let index = card.index;
    ensure!(reserve < memory, "a reserve of {reserve} leaves nothing of GPU {index}'s {memory}");
    let usable = memory.saturating_sub(reserve);
    let quota = |limits: &Limits| Some(limits.quota(usable)?.value);
    let total: Bytes = requests.iter().filter_map(|request| quota(&request.limits)).sum();
    ensure!(
        total <= usable,
        "the grants on GPU {index} add up to {total} of memory, {} more than the {usable} it has{}: {}",
        total.saturating_sub(usable),
        if reserve.0 > 0 { " after the reserve" } else { "" },
        itemise(requests, |limits| quota(limits).map(|quota| quota.to_string()))
    );
    Ok(())
}

fn check_all_have_memory(card: &Card, reserve: Bytes, requests: &[Request]) -> Result<()> {
    let Some(usable) = card.memory.map(|memory| memory.saturating_sub(reserve)) else {
        return Ok(());
    };
    let taken = requests.iter().map(|request| Amount::of(&request.limits, usable));
    let is_full = !Amount::default().fits(taken.fold(Amount::whole(usable), Amount::less));
    match requests.iter().find(|request| is_full && request.limits.quota(usable).is_none()) {
        Some(request) => bail!(
            "{}: tenant {} has no memory of its own, and the others leave none on GPU {}",
            request.origin(),
            request.name,
            card.index
        ),
        None => Ok(()),
    }
}

/// Who asks for how much, and where.
fn itemise(requests: &[Request], amount: impl Fn(&Limits) -> Option<String>) -> String {
    const SHOWN: usize = 12;
    let item = |request: &Request| {
        Some(format!("{} {} ({})", request.name, amount(&request.limits)?, request.origin()))
    };
    let mut items: Vec<_> = requests.iter().filter_map(item).collect();
    if items.len() > SHOWN {
        let rest = items.split_off(SHOWN).len();
        items.push(format!("and {rest} more"));
    }
    items.join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpufrac_policy::GpuUuid;

    fn admitted(memory: Option<Bytes>, config: &str) -> Result<Vec<String>, String> {
        let cards = [0, 1].map(|index: u8| {
            let uuid = GpuUuid([index; 16]);
            Card {
                index: index.into(),
                mig_number: None,
                gpu_instance: None,
                uuid,
                id: uuid.to_string(),
                name: String::new(),
                memory,
            }
        });
        let grants = admit(&Config::parse(config).unwrap(), &cards).map_err(|e| e.to_string())?;
        Ok(grants
            .entries
            .iter()
            .map(|grant| format!("{}@{}", grant.name, grant.gpu.0[0]))
            .collect())
    }

    fn on_10_gib(config: &str) -> Result<Vec<String>, String> {
        admitted(Some(Bytes(10 << 30)), config)
    }

    #[test]
    fn tenants_land_on_the_gpus_that_they_name() {
        let config = format!(
            "[tenants]\nall.fraction = 0.1\nlist.fraction.1 = 0.9\nid = {{ gpu = '{}', fraction = 0.9 }}",
            GpuUuid([0; 16])
        );
        assert_eq!(on_10_gib(&config).unwrap(), ["all@0", "id@0", "all@1", "list@1"]);
    }

    #[test]
    fn fractions_that_total_one_fit_whatever_the_reserve() {
        let thirds = "[tenants]\na.fraction = '1/3'\nb.fraction = '1/3'\nc.fraction = '1/3'";
        assert_eq!(on_10_gib(&format!("reserve = '777m'\n{thirds}")).unwrap().len(), 6);
    }

    #[test]
    fn too_much_time_is_refused_with_who_asks_for_it() {
        assert_eq!(
            on_10_gib("[tenants]\na.compute = 0.6\nb.compute.1 = 0.5").unwrap_err(),
            "the grants on GPU 1 add up to 110% of its time: a 60% (line 2), b 50% (line 3)"
        );
        let lowered = "[tenants]\na.compute = 0.6\nb = { compute = 0.5, compute_limit = 0.4 }";
        assert!(on_10_gib(lowered).is_ok());
    }

    #[test]
    fn too_much_memory_is_refused_with_who_asks_for_it() {
        let tenants = "[tenants]\na.memory = '5G'\nb.fraction = 0.5";
        assert!(on_10_gib(tenants).is_ok());
        assert_eq!(
            on_10_gib(&format!("reserve = '2G'\n{tenants}")).unwrap_err(),
            "the grants on GPU 0 add up to 9 GiB of memory, 1 GiB more than the 8 GiB it has \
             after the reserve: a 5 GiB (line 3), b 4 GiB (line 4)"
        );
    }

    #[test]
    fn grants_that_could_never_be_used_are_refused() {
        let cases = [
            ("reserve = '10G'", "leaves nothing of GPU 0's 10 GiB"),
            ("tenants.a.fraction.2 = 1", "line 1: tenant a names GPU 2, but this machine has 0 ("),
            ("tenants.a = { gpu = 0, fraction.1 = 1 }", "names GPU 0 in one key and leaves it out"),
            ("tenants.a.memory = '10G'\ntenants.b.compute = 1", "line 2: tenant b has no memory"),
        ];
        for (config, wanted) in cases {
            let error = on_10_gib(config).unwrap_err();
            assert!(error.contains(wanted), "{error}");
        }
    }

    #[test]
    fn a_card_of_unknown_size_takes_parts_only() {
        assert!(admitted(None, "tenants.a.fraction = 1").is_ok());
        assert!(admitted(None, "tenants.a.memory = '1G'").unwrap_err().contains("as a part"));
        let over = admitted(None, "tenants.a.memory = 0.7\ntenants.b.memory = 0.7");
        assert!(over.unwrap_err().contains("140% of its memory"));
    }
}
