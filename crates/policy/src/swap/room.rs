//! How much of a card is left for a tenant, when some of its processes are swapped out.

use super::{MARGIN, RESTORE_MARGIN, Residence, Speed, Status};
use crate::{Bytes, Mode, Roster, Tenant};

#[derive(Clone, Copy, Debug)]
pub struct Process {
    /// Its number among [`Tenant::members`].
    pub member: usize,
    /// Its tenant's place in the roster.
    pub tenant: usize,
    /// What it is charged, wherever that is now.
    pub held: Bytes,
    pub status: Status,
    /// False while it is stopped. It then neither gives up room nor waits for any.
    pub is_responsive: bool,
}

impl Process {
    pub fn on_card(&self) -> Bytes {
        self.status.on_card(self.held)
    }

    pub fn is_moving(&self) -> bool {
        self.is_responsive && self.status.residence.is_moving()
    }

    pub fn is_waiting(&self) -> bool {
        self.is_responsive && self.status.wait.is_some()
    }

    pub(super) fn is_leaving(&self) -> bool {
        self.is_responsive && self.status.residence == Residence::SwappingOut
    }
}

/// One GPU, with every process on it.
#[derive(Clone, Debug)]
pub struct Card<'a> {
    pub roster: &'a Roster,
    pub processes: Vec<Process>,
    /// What processes outside the table held when that was last measured.
    pub unmanaged: Bytes,
    pub speed: Speed,
}

/// How much of the others' unused quotas a claimant has to leave alone.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Claimant {
    /// None: its own quota is set aside.
    Granted,
    /// Those that grants set aside.
    Ungranted,
    /// Every fixed tenant's, so that none of them has to wait for a swap.
    Swappable,
}

impl Claimant {
    pub(super) fn of(tenant: &Tenant) -> Self {
        match tenant.has_granted_memory() {
            true => Self::Granted,
            false if tenant.limits.is_swappable() => Self::Swappable,
            false => Self::Ungranted,
        }
    }
}

/// Room is signed, since a card can be overfull. No sum of a table's worth of these can overflow.
pub(super) fn signed(bytes: Bytes) -> i64 {
    bytes.0.min(1 << 50).cast_signed()
}

impl Card<'_> {
    pub fn tenant_of(&self, process: &Process) -> &Tenant {
        &self.roster.tenants[process.tenant]
    }

    /// What is kept for `tenant` from swappable ones, even while it holds less.
    pub fn set_aside(&self, tenant: &Tenant) -> Bytes {
        self.kept_from(Claimant::Swappable, tenant)
    }

    /// Whether the tenant of `member` has a quota that is kept from swappable ones.
    pub fn is_set_aside(&self, member: usize) -> bool {
        self.roster.tenant_of(member).is_some_and(|tenant| self.set_aside(tenant).0 > 0)
    }

    fn kept_from(&self, claimant: Claimant, tenant: &Tenant) -> Bytes {
        let usable = self.roster.usable;
        let quota = match (claimant, Claimant::of(tenant)) {
            (Claimant::Granted, _) => None,
            // A user who is waiting for their first memory here has arrived.
            (_, Claimant::Granted) if tenant.is_away() && !self.has_waiter(tenant) => None,
            (_, Claimant::Granted) => tenant.grant.and_then(|it| it.fixed_quota(usable)),
            (Claimant::Swappable, _) if tenant.limits.mode() == Mode::Enforce => {
                tenant.limits.fixed_quota(usable).map(|_| tenant.quota)
            }
            _ => None,
        };
        quota.unwrap_or_default()
    }

    fn has_waiter(&self, tenant: &Tenant) -> bool {
        self.processes.iter().any(|it| it.is_waiting() && tenant.members.contains(&it.member))
    }

    /// What the table leaves for `claimant`, if each process has `on_card` there.
    ///
    /// Nobody has checked that quotas without a grant fit. Where they would strand a swappable tenant,
    /// it keeps room for what it holds already, until they really use that room.
    pub(super) fn left_for(&self, claimant: Claimant, on_card: impl Fn(&Process) -> Bytes) -> i64 {
        // For each tenant, what is on the card and what it holds.
        let mut sums = vec![(0, 0); self.roster.tenants.len()];
        for process in &self.processes {
            sums[process.tenant].0 += signed(on_card(process));
            sums[process.tenant].1 += signed(process.held);
        }
        let tenants = || self.roster.tenants.iter().zip(&sums);
        let left = |claimant| {
            let taken =
                tenants().map(|(it, sums)| sums.0.max(signed(self.kept_from(claimant, it))));
            signed(self.roster.usable) - taken.fold(0, i64::saturating_add)
        };
        if claimant != Claimant::Swappable {
            return left(claimant);
        }
        let swappable = || tenants().filter(|(it, _)| Claimant::of(it) == claimant).map(|it| it.1);
        let largest = swappable().map(|sums| sums.1).max().unwrap_or(0);
        let kept =
            largest + self.headroom(claimant, true) - swappable().map(|it| it.0).sum::<i64>();
        left(claimant).max(kept.min(left(Claimant::Ungranted)))
    }

    /// What `claimant` has to leave free besides, for a restore of its own or for an allocation. A
    /// fixed tenant's allocation leaves nothing, unless a restore is counting on it.
    pub(super) fn headroom(&self, claimant: Claimant, is_restore: bool) -> i64 {
        let is_restoring = |it: &Process| it.status.residence == Residence::SwappingIn;
        // The daemon's reserve is for unmanaged processes, and is left out of `usable` already.
        let unmanaged = signed(self.unmanaged.saturating_sub(self.roster.reserve));
        match claimant {
            _ if is_restore => unmanaged + signed(RESTORE_MARGIN),
            Claimant::Swappable => unmanaged + signed(MARGIN),
            _ if self.processes.iter().any(is_restoring) => unmanaged,
            _ => 0,
        }
    }

    fn room(&self, tenant: &Tenant, is_restore: bool) -> Option<Bytes> {
        let claimant = Claimant::of(tenant);
        let room = self.left_for(claimant, Process::on_card) - self.headroom(claimant, is_restore);
        room.try_into().ok().map(Bytes)
    }

    /// How much more `tenant` may allocate now. `None` if there is too much on the card already.
    pub fn room_for(&self, tenant: &Tenant) -> Option<Bytes> {
        self.room(tenant, false)
    }

    /// Whether the card holds everyone, with the restore that `tenant` has announced.
    pub fn fits_restore(&self, tenant: &Tenant) -> bool {
        self.room(tenant, true).is_some()
    }
}
