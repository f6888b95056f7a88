//! Who is on a GPU, and what each tenant is due.
//!
//! Every process derives the same roster from the same declarations and grants, so none has to
//! publish it.

use crate::swap;
use crate::{
    Bytes, GpuUuid, Grant, Grants, Limits, Mode, Share, Source, Sourced, Subtenant, TenantKey,
    TenantName,
};
use std::collections::BTreeMap;

/// What tenants share when nothing is left for them, so that they never starve.
const STARVATION_FLOOR: Share = Share::from_billionths(5_000_000);

/// What one process says about itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Declaration {
    pub key: TenantKey,
    pub name: TenantName,
    /// False if the name is only for display, so that no grant answers to it.
    pub is_named: bool,
    pub owner_uid: u32,
    /// In the process's own namespace.
    pub pid: u32,
    pub limits: Limits,
    /// What holds as well while no grant covers it.
    pub fallback: Limits,
    /// Outermost first.
    pub subtenants: Vec<Subtenant>,
    /// It holds memory on this GPU, as it does while it has a context there.
    pub is_present: bool,
    /// Its launches are left alone, whatever a grant or another process says.
    pub is_under_mps: bool,
}

impl Declaration {
    /// A process that has no limits, holds nothing and answers to no grant.
    pub fn new(key: TenantKey, name: TenantName, owner_uid: u32, pid: u32) -> Self {
        Self {
            key,
            name,
            is_named: false,
            owner_uid,
            pid,
            limits: Limits::default(),
            fallback: Limits::default(),
            subtenants: Vec::new(),
            is_present: false,
            is_under_mps: false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tenant {
    pub key: TenantKey,
    pub name: TenantName,
    /// The grant's own limits, before the tenant's processes reduce them.
    pub grant: Option<Limits>,
    /// The values in force.
    pub limits: Limits,
    /// The size of the GPU that it sees. Never above the card's.
    pub quota: Bytes,
    /// The part of the GPU's time that it is due while it has work waiting.
    pub entitled: Share,
    /// Its processes, as the numbers that came with their declarations.
    pub members: Vec<usize>,
    /// Each subtenant's key, once with each of its members.
    pub subtenants: Vec<(TenantKey, usize)>,
    /// Whose own tenant it is, if a user's.
    pub user: Option<u32>,
    /// One of its processes holds memory on this GPU.
    pub is_present: bool,
    /// It has processes and all are MPS clients, so no share or limit is in force.
    pub is_under_mps: bool,
}

impl Tenant {
    /// Whether its memory is set aside by a grant, rather than taken from what grants leave.
    pub fn has_granted_memory(&self) -> bool {
        self.grant.is_some_and(|grant| grant.fixed_quota(Bytes(0)).is_some())
    }

    /// What its grant sets aside now. A user's own does so only while the user is present.
    pub fn reserved(&self) -> Option<Limits> {
        self.grant.filter(|_| !self.is_away())
    }

    /// A user's own tenant that holds nothing on this GPU.
    pub fn is_away(&self) -> bool {
        self.user.is_some() && !self.is_present
    }

    fn has_granted_share(&self) -> bool {
        self.grant.is_some_and(|grant| grant.share().is_some())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Roster {
    /// Named grants first, those with no process too.
    pub tenants: Vec<Tenant>,
    /// The card's memory less the daemon's reserve: what a fraction is a part of.
    pub usable: Bytes,
    pub reserve: Bytes,
    /// What the other tenants may have on the card between them, where grants or a reserve set some aside.
    pub ungranted_memory: Option<Bytes>,
    /// Self-declared shares add up to more than grants leave, so they act as weights.
    pub shares_are_weights: bool,
}

impl Roster {
    pub fn new<'a>(
        gpu: GpuUuid,
        card: Bytes,
        grants: &Grants,
        processes: impl IntoIterator<Item = (usize, &'a Declaration)>,
    ) -> Self {
        let usable = card.saturating_sub(grants.reserve);
        let tenants = group(gpu, grants, processes);
        let granted = tenants.iter().filter_map(|tenant| tenant.reserved()?.fixed_quota(usable));
        let left = grants.left_by_siblings(gpu, usable);
        let left = left.saturating_sub(granted.sum());
        let ungranted_memory = (left < card).then_some(left);
        let reserve = grants.reserve;
        let mut roster =
            Self { tenants, usable, reserve, ungranted_memory, shares_are_weights: false };
        for tenant in &mut roster.tenants {
            let max = match tenant.has_granted_memory() {
                true => usable,
                false if tenant.limits.is_swappable() => left.saturating_sub(swap::MARGIN),
                false => left,
            };
            tenant.quota = tenant.limits.quota(usable).map_or(max, |quota| quota.value.min(max));
        }
        roster.divide_time();
        roster
    }

    pub fn tenant_of(&self, member: usize) -> Option<&Tenant> {
        self.tenants.iter().find(|tenant| tenant.members.contains(&member))
    }

    /// Grants are served first, then self-declared shares, then tenants that declared none.
    fn divide_time(&mut self) {
        let asked =
            |tenant: &Tenant| tenant.limits.share().map(|share| u64::from(share.billionths()));
        let (granted, others): (Vec<_>, Vec<_>) =
            self.tenants.iter().filter(|t| !t.is_away()).partition(|t| t.has_granted_share());
        let present = || others.iter().filter(|t| !t.members.is_empty() && t.limits.is_metered());
        let declared: u64 = present().filter_map(|tenant| asked(tenant)).sum();
        let undeclared = present().filter(|tenant| asked(tenant).is_none()).count().max(1) as u64;
        let floor = u64::from(STARVATION_FLOOR.billionths());
        let left = u64::from(Share::WHOLE.billionths())
            .saturating_sub(granted.into_iter().filter_map(asked).sum());
        self.shares_are_weights = declared > left;
        for tenant in &mut self.tenants {
            let due = match asked(tenant) {
                Some(share) if tenant.has_granted_share() || declared <= left.max(floor) => share,
                Some(share) => share * left.max(floor) / declared,
                None => left.saturating_sub(declared).max(floor) / undeclared,
            };
            let due = Share::from_billionths(due.max(1).try_into().unwrap_or(u32::MAX));
            tenant.entitled = due.min(tenant.limits.limit().unwrap_or(Share::WHOLE));
        }
    }
}

fn group<'a>(
    gpu: GpuUuid,
    grants: &Grants,
    processes: impl IntoIterator<Item = (usize, &'a Declaration)>,
) -> Vec<Tenant> {
    let tenant = |key, name: &TenantName, grant: Option<&Grant>| Tenant {
        key,
        name: name.clone(),
        grant: grant.map(|grant| grant.limits),
        limits: Limits::default(),
        quota: Bytes(0),
        entitled: Share::NONE,
        members: Vec::new(),
        subtenants: Vec::new(),
        user: grant.and_then(Grant::user),
        is_present: false,
        is_under_mps: false,
    };
    let granted = |grant: &Grant| tenant(TenantKey::granted(&grant.name), &grant.name, Some(grant));
    let here = grants.on(gpu);
    let named = here.iter().filter(|grant| grant.user().is_none());
    let mut tenants: Vec<_> = named.map(granted).collect();
    let mut indices: BTreeMap<_, _> = tenants.iter().map(|tenant| tenant.key).zip(0..).collect();
    // Searching the grants is done once for each tenant, rather than for each process.
    let mut found = BTreeMap::new();
    for (member, process) in processes {
        let who = (process.owner_uid, process.is_named.then_some(&process.name));
        let grant = *found.entry(who).or_insert_with(|| here.holding(process));
        let key = grant.map_or(process.key, |grant| TenantKey::granted(&grant.name));
        let index = *indices.entry(key).or_insert_with(|| {
            tenants.push(grant.map_or_else(|| tenant(key, &process.name, None), granted));
            tenants.len() - 1
        });
        let tenant = &mut tenants[index];
        let is_first = tenant.members.is_empty();
        let fallback = if grant.is_none() { process.fallback } else { Limits::default() };
        let limits = process.limits.reduced_by(fallback);
        tenant.limits = if is_first { limits } else { tenant.limits.strictest(limits) };
        tenant.members.push(member);
        tenant.subtenants.extend(process.subtenants.iter().map(|it| (it.key, member)));
        tenant.is_under_mps = process.is_under_mps && (is_first || tenant.is_under_mps);
        tenant.is_present |= process.is_present;
    }
    let has_grants = tenants.iter().filter_map(Tenant::reserved).any(|grant| grant.has_amount());
    for tenant in &mut tenants {
        // Observing lifts a tenant's own amounts, but never lets it into what is granted.
        let is_own = |mode: Sourced<Mode>| mode == Sourced::new(Mode::Observe, Source::Environment);
        let is_granted = tenant.grant.is_some_and(|grant| grant.has_amount());
        if has_grants && !is_granted && tenant.limits.mode.is_some_and(is_own) {
            tenant.limits = Limits::default();
        }
        tenant.limits = tenant.grant.unwrap_or_default().reduced_by(tenant.limits);
        if tenant.is_under_mps {
            tenant.limits = tenant.limits.unmetered();
        }
    }
    tenants
}
