//! How much of a card is left for a tenant, when some of its processes are swapped out.

use super::{MARGIN, Residence, Speed, Status};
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
pub(super) enum Standing {
    /// None: its own quota is set aside.
    Granted,
    /// Those that grants set aside.
    Ungranted,
    /// Every fixed tenant's, so that none of them has to wait for a swap.
    Swappable,
}

impl Standing {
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
        self.kept_from(Standing::Swappable, tenant)
    }

    fn kept_from(&self, claimant: Standing, tenant: &Tenant) -> Bytes {
        let usable = self.roster.usable;
        let quota = match (claimant, Standing::of(tenant)) {
            (Standing::Granted, _) => None,
            (_, Standing::Granted) => tenant.reserved().and_then(|it| it.fixed_quota(usable)),
            (Standing::Swappable, _) if tenant.limits.mode() == Mode::Enforce => {
                tenant.limits.fixed_quota(usable).map(|_| tenant.quota)
            }
            _ => None,
        };
        quota.unwrap_or_default()
    }

    /// What the table leaves for `claimant`, if each process has `on_card` there.
    pub(super) fn left_for(&self, claimant: Standing, on_card: impl Fn(&Process) -> Bytes) -> i64 {
        let mut held = vec![0; self.roster.tenants.len()];
        self.processes.iter().for_each(|it| held[it.tenant] += signed(on_card(it)));
        let taken = self.roster.tenants.iter().zip(held);
        let taken = taken.map(|(tenant, held)| held.max(signed(self.kept_from(claimant, tenant))));
        signed(self.roster.usable) - taken.fold(0, i64::saturating_add)
    }

    /// What `claimant` has to leave free besides. A fixed tenant leaves that only for a restore.
    pub(super) fn headroom(&self, claimant: Standing, is_restoring: bool) -> i64 {
        let is_restoring = is_restoring
            || self.processes.iter().any(|it| it.status.residence == Residence::SwappingIn);
        // The daemon's reserve is for unmanaged processes, and is left out of `usable` already.
        let unmanaged = signed(self.unmanaged.saturating_sub(self.roster.reserve));
        match claimant {
            Standing::Swappable => unmanaged + signed(MARGIN),
            _ if is_restoring => unmanaged,
            _ => 0,
        }
    }

    /// How much more `tenant` may put on the card now. `None` if there is too much on it already.
    pub fn room_for(&self, tenant: &Tenant) -> Option<Bytes> {
        let standing = Standing::of(tenant);
        let room = self.left_for(standing, Process::on_card) - self.headroom(standing, false);
        room.try_into().ok().map(Bytes)
    }
}
