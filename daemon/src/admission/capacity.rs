//! Whether a card can keep all that is asked of it, and if not, who asks for how much.

use anyhow::{Context, Result, bail, ensure};
use gpufrac_host::Card;
use gpufrac_policy::placement::{Amount, room_beside};
use gpufrac_policy::{Bytes, Limits, Share, TenantName};

/// What one tenant asks of one card.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub name: &'a TenantName,
    /// In the config. `None` if it was made through the API.
    pub line: Option<usize>,
    pub limits: Limits,
    pub is_job: bool,
}

impl Request<'_> {
    fn origin(&self) -> String {
        self.line.map_or("`set` or `run`".into(), |line| format!("line {line}"))
    }
}

/// Checks `card`, and the memory that it shares with any of `cards`.
pub(crate) fn check_card<'a>(
    card: &Card,
    cards: &[Card],
    reserve: Bytes,
    requests_on: impl Fn(&Card) -> Vec<Request<'a>>,
) -> Result<()> {
    let mut requests = requests_on(card);
    check_parts(card, "time", &requests, Limits::share)?;
    let Some(memory) = card.memory else { return check_memory_parts(card, &requests) };
    check_memory(card, memory, reserve, &requests)?;
    requests.extend(cards.iter().filter(|it| it.shares_memory_with(card)).flat_map(requests_on));
    check_memory(card, memory, reserve, &requests)
        .context("the compute instances of one GPU instance share its memory")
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
    let quota = |limits: &Limits| limits.fixed_quota(usable);
    let total: Bytes = requests.iter().filter_map(|request| quota(&request.limits)).sum();
    ensure!(
        total <= usable,
        "the grants on GPU {index} add up to {total} of memory, {} more than the {usable} it has{}: {}",
        total.saturating_sub(usable),
        if reserve.0 > 0 { " after the reserve" } else { "" },
        itemise(requests, |limits| quota(limits).map(|quota| quota.to_string()))
    );
    // A job may have borrowed the room of a swappable tenant that was idle.
    let lasting: Vec<_> = requests.iter().filter(|request| !request.is_job).copied().collect();
    let total: Bytes = lasting.iter().filter_map(|request| quota(&request.limits)).sum();
    for request in requests.iter().filter(|request| request.limits.is_swappable()) {
        let memory = room_beside(&request.limits, [], usable, usable.saturating_sub(total));
        let fixed = || itemise(&lasting, |limits| quota(limits).map(|quota| quota.to_string()));
        ensure!(
            request.limits.quota(usable).is_none()
                || Amount::needed(&request.limits, usable).fits(Amount::whole(memory)),
            "{}: swappable tenant {} has to fit GPU {index} alone, and may have {memory} there{}",
            request.origin(),
            request.name,
            if total.0 > 0 { format!(" beside {}", fixed()) } else { String::new() }
        );
    }
    Ok(())
}

pub(super) fn check_all_have_memory(
    card: &Card,
    reserve: Bytes,
    requests: &[Request],
) -> Result<()> {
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
