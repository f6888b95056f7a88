//! The capacity that a GPU has left. The daemon admits by it, and `status` shows it.

use crate::Card;
use crate::nvml::GpuProcess;
use gpufrac_policy::placement::{Amount, Load, Offer, room_beside, swappable_quota};
use gpufrac_policy::{Bytes, Limits, Source, Sourced, TenantKey, TenantName, is_whole_gpu, swap};
use gpufrac_table::TenantSnapshot;
use std::collections::HashSet;

/// Stands for the size of a card that NVML can't report, where only parts are granted.
const UNKNOWN_SIZE: Bytes = Bytes(1 << 50);

/// A GPU, as a bin that grants are packed into. Each amount is no more than the one before it.
#[derive(Clone)]
pub struct Bin<'a> {
    pub card: &'a Card,
    pub whole: Amount,
    /// What it would have if every job and user left.
    pub reclaimable: Amount,
    /// What no grant sets aside.
    pub ungranted: Amount,
    /// Less the memory that processes hold beyond their grants or without one, and can't swap out.
    pub free: Amount,
    /// The tenant that was left out of these figures has a process here. A user's counts only if it
    /// holds memory, since it may have been refused a place.
    pub is_in_use: bool,
    /// Those whose own tenants are set aside here.
    pub users: Vec<u32>,
    /// Each of these has to fit alone in what fixed grants leave.
    swappable: Vec<SwappableGrant>,
    /// What all swappable tenants would hold, with a grant or without, if none were swapped out.
    pub shared: Bytes,
    /// Only the daemon measures this.
    pub load: Load,
}

#[derive(Clone)]
struct SwappableGrant {
    name: TenantName,
    limits: Limits,
    /// It is neither a job's nor a user's.
    is_lasting: bool,
}

/// One of a [`Bin`]'s amounts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Level {
    Whole,
    Reclaimable,
    Ungranted,
    Free,
}

impl Bin<'_> {
    pub fn need(&self, limits: &Limits) -> Amount {
        Amount::needed(limits, self.whole.memory)
    }

    /// What a tenant with `limits` may have of the amount at `level`.
    pub fn offer(&self, limits: &Limits, level: Level) -> Offer {
        let stays = |grant: &&SwappableGrant| match level {
            Level::Whole => false,
            Level::Reclaimable => grant.is_lasting,
            Level::Ungranted | Level::Free => true,
        };
        let amount = match level {
            Level::Whole => self.whole,
            Level::Reclaimable => self.reclaimable,
            Level::Ungranted => self.ungranted,
            Level::Free => self.free,
        };
        // Swappable grants are promised what other grants leave, whoever holds that now.
        let is_fixed_now = level == Level::Free && !limits.is_swappable();
        let left = if is_fixed_now { self.ungranted.memory } else { amount.memory };
        let others = self.swappable.iter().filter(stays).map(|grant| &grant.limits);
        let memory = room_beside(limits, others, self.whole.memory, left).min(amount.memory);
        let shared = match self.shared {
            Bytes(0) => Bytes(0),
            shared => shared.saturating_add(swap::MARGIN),
        };
        let shared = shared.saturating_sub(amount.memory.saturating_sub(memory));
        Offer {
            need: self.need(limits),
            free: Amount { memory, ..amount },
            shared,
            load: self.load,
        }
    }

    /// The largest fixed quota and share that it could grant now.
    pub fn grantable(&self) -> Amount {
        let memory_bytes = Some(Sourced::new(Bytes(1), Source::Grant));
        self.offer(&Limits { memory_bytes, ..Limits::default() }, Level::Free).free
    }

    /// Why swapping leaves a tenant with `limits` less than the bin has, to end a sentence.
    pub fn swap_note(&self, limits: &Limits) -> String {
        let (usable, left) = (self.whole.memory, self.ungranted.memory);
        let quotas = (self.swappable.iter())
            .filter_map(|it| Some((swappable_quota(&it.limits, usable, left)?, &it.name)));
        match quotas.max().filter(|_| limits.fixed_quota(usable).is_some()) {
            Some((quota, name)) => {
                format!(", beside the {quota} that swappable tenant {name} needs")
            }
            None if limits.is_swappable() => " for a swappable tenant".into(),
            None => String::new(),
        }
    }

    pub fn describe(&self, amount: Amount) -> String {
        let memory = match self.card.memory {
            Some(_) => amount.memory.to_string(),
            None => format!("{:.0}%", amount.memory.0 as f64 * 100.0 / UNKNOWN_SIZE.0 as f64),
        };
        let time = (amount.compute.as_f64() * 1000.0).floor() / 10.0;
        format!("{memory} and {time}% of its time")
    }
}

/// A grant on one GPU that isn't a user's own, and so is set aside whoever is there.
pub struct NamedGrant<'a> {
    pub name: &'a TenantName,
    pub limits: Limits,
    /// It isn't a job's.
    pub is_lasting: bool,
}

/// How a [`Bin`] is to differ from the GPU as it is.
#[derive(Clone, Copy, Default)]
pub struct Outlook<'a> {
    /// The tenant that is being placed, which counts as holding nothing.
    pub except: Option<&'a TenantName>,
    /// Tenants that count as having no processes.
    pub ended: &'a [TenantKey],
    /// Swappable tenants that count as staying swapped out, so that they need not fit.
    pub dormant: &'a [TenantKey],
}

/// What the card has to give.
pub fn usable(card: &Card, reserve: Bytes) -> Bytes {
    card.memory.map_or(UNKNOWN_SIZE, |memory| memory.saturating_sub(reserve))
}

/// How many of the `listed` processes are outside the table, and what they hold.
pub fn unmanaged(listed: &[GpuProcess], tenants: &[TenantSnapshot]) -> (usize, Bytes) {
    let ours: Vec<_> = tenants.iter().flat_map(|tenant| &tenant.processes).collect();
    let pids: HashSet<_> =
        ours.iter().filter(|it| it.shares_pid_namespace).map(|it| it.pid).collect();
    let others = listed.iter().filter(|it| !pids.contains(&it.pid));
    // NVML knows a tenant in a container by another PID.
    let contained = ours.iter().filter(|it| !it.shares_pid_namespace).count();
    let all: Bytes = listed.iter().filter_map(|process| process.used).sum();
    let unexplained = all.saturating_sub(ours.iter().map(|it| it.swap.on_card(it.held)).sum());
    let count = others.clone().count().saturating_sub(contained);
    (count, unexplained.min(others.filter_map(|it| it.used).sum()))
}

impl<'a> Bin<'a> {
    /// `unmanaged` is what processes outside the table hold. The reserve is there for such as them.
    pub fn new<'g>(
        card: &'a Card,
        reserve: Bytes,
        grants: impl IntoIterator<Item = NamedGrant<'g>>,
        (tenants, unmanaged): (&[TenantSnapshot], Bytes),
        outlook: Outlook,
    ) -> Self {
        let usable = usable(card, reserve);
        let whole = Amount::whole(usable);
        let (mut reclaimable, mut ungranted) = (whole, whole);
        let mut swappable = Vec::new();
        for NamedGrant { name, limits, is_lasting } in grants {
            let taken =
                if is_whole_gpu(name, &limits) { whole } else { Amount::of(&limits, usable) };
            ungranted = ungranted.less(taken);
            if is_lasting {
                reclaimable = reclaimable.less(taken);
            }
            if limits.is_swappable() && !outlook.dormant.contains(&TenantKey::granted(name)) {
                swappable.push(SwappableGrant { name: name.clone(), limits, is_lasting });
            }
        }
        let (mut beyond_grants, mut is_in_use) = (unmanaged.saturating_sub(reserve), false);
        let (mut users, mut shared) = (Vec::new(), Bytes(0));
        for TenantSnapshot { tenant, used, processes, .. } in tenants {
            if Some(&tenant.name) == outlook.except {
                is_in_use |= !processes.is_empty() && !tenant.is_away();
                continue;
            } else if outlook.ended.contains(&tenant.key) {
                continue;
            }
            let taken = tenant.reserved().map(|it| Amount::of(&it, usable)).unwrap_or_default();
            if let Some(user) = tenant.user.filter(|_| tenant.is_present) {
                users.push(user);
                ungranted = ungranted.less(taken);
                let must_fit =
                    |it: &Limits| it.is_swappable() && !outlook.dormant.contains(&tenant.key);
                if let Some(limits) = tenant.grant.filter(must_fit) {
                    let name = tenant.name.clone();
                    swappable.push(SwappableGrant { name, limits, is_lasting: false });
                }
            }
            let mut resident = *used;
            if tenant.limits.is_swappable() && !tenant.is_away() {
                let stuck = processes.iter().filter(|process| process.swap.obstacle.is_some());
                resident = stuck.map(|process| process.swap.on_card(process.held)).sum();
                let wanted = tenant.limits.quota(usable).map_or(*used, |_| tenant.quota.max(*used));
                shared = shared.saturating_add(wanted.saturating_sub(resident));
            }
            beyond_grants = beyond_grants.saturating_add(resident.saturating_sub(taken.memory));
        }
        let free = ungranted.less(Amount { memory: beyond_grants, ..Amount::default() });
        let load = Load::default();
        Self {
            card,
            whole,
            reclaimable,
            ungranted,
            free,
            is_in_use,
            users,
            swappable,
            shared,
            load,
        }
    }

    /// Memory that is taken on one compute instance is gone from its siblings too.
    pub fn share_memory(bins: &mut [Self]) {
        let instances = bins.iter().filter(|bin| bin.card.gpu_instance.is_some());
        let alone: Vec<_> = instances.cloned().collect();
        for bin in bins {
            for other in alone.iter().filter(|other| other.card.shares_memory_with(bin.card)) {
                let taken =
                    |left| Amount { memory: other.whole.less(left).memory, ..Amount::default() };
                bin.reclaimable = bin.reclaimable.less(taken(other.reclaimable));
                bin.ungranted = bin.ungranted.less(taken(other.ungranted));
                bin.free = bin.free.less(taken(other.free));
            }
        }
    }
}
