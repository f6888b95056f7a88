//! One look at everyone else on the GPU: what they are doing, and who has the lease next.

use crate::account::min_vtime;
use crate::{Ns, Peer, Relation, SharedState, Status, TUNING, Word};
use gpufrac_policy::Priority;

/// The earlier is served first, whatever the virtual times.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Class {
    /// High priority, and within its share.
    Urgent,
    /// Among several that are lagging, virtual time would favour those that run best without the lease.
    Starved,
    Lagging,
    Ordinary,
    /// Low priority or in a subtenant, and beyond its share.
    Last,
}

/// The contender with the lowest key has the lease next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SortKey {
    pub class: Class,
    pub vtime_ns: Ns,
    /// Rotates the lease among a tenant's processes.
    served_at: Ns,
    pub slot: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Contender {
    pub key: SortKey,
    pub status: Status,
    pub tenant: usize,
}

impl Contender {
    pub fn new(shared: &impl SharedState, peer: Peer, status: Status, origin: Ns, now: Ns) -> Self {
        let is_within_share = || peer.unspent_ns(shared, now) > 0;
        let vtime_ns = peer.vtime_ns(shared, origin);
        let is_due = |flag| status.has(flag) && !status.has(Status::DEFERRED);
        let class = match peer.entitlement.priority {
            _ if peer.is_borrowing(shared, now) == Some(true) => Class::Last,
            Priority::High if is_within_share() => Class::Urgent,
            _ if is_due(Status::STARVED) => Class::Starved,
            _ if is_due(Status::LAGGING) => Class::Lagging,
            Priority::Low if !is_within_share() => Class::Last,
            _ => Class::Ordinary,
        };
        let served_at = recent(shared.load(Word::ServedAt(peer.slot)), now);
        // So the ranks of a job come to the front together, unless one is more than a round ahead.
        let bias_ns = TUNING.round_ns
            * (i64::from(status.has(Status::DEFERRED)) - i64::from(status.has(Status::FAVOURED)));
        let key = SortKey { class, vtime_ns: vtime_ns + bias_ns, served_at, slot: peer.slot };
        Self { key, status, tenant: peer.tenant }
    }
}

/// A time well in the future is garbage, and would hold for ever.
fn recent(word: u64, now: Ns) -> Ns {
    Some(word.cast_signed()).filter(|at| (0..now + TUNING.round_ns).contains(at)).unwrap_or(0)
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Contention {
    pub min_vtime: Ns,
    /// The first among the others who want or hold the lease.
    pub rival: Option<Contender>,
    /// The least virtual time among those of other tenants, leaving out those that only borrow last.
    pub rival_vtime_ns: Option<Ns>,
    /// The shares of their tenants, added up.
    pub rival_shares: f64,
    /// Everything that other tenants' processes say of themselves.
    pub neighbours: Status,
    /// The same for this tenant's other processes here, and for its ranks on other GPUs.
    pub siblings: Status,
    pub ranks: Status,
    /// The rank on the first GPU where the tenant contends. The others take their leases with it.
    pub leader: Status,
    /// Everything that this user's processes on other GPUs say of themselves.
    pub relatives: Status,
    active_siblings: i64,
    /// Until when another tenant had work here, and until when anyone else did.
    pub neighbours_busy_until: Ns,
    pub others_busy_until: Ns,
    /// How many others have work now, and how many of those would fill their time slices.
    pub crowd: i64,
    pub saturating_crowd: i64,
    /// A high-priority tenant has credit, and so may want the GPU at once.
    pub has_high_priority_neighbour: bool,
    /// Another process of this tenant has the lease.
    pub sibling_has_lease: bool,
    /// Another active process of this tenant is in a subtenant.
    pub has_sibling_in_subtenant: bool,
    /// Someone has lately run without the lease.
    pub has_opportunistic_peer: bool,
}

impl Contention {
    pub fn read(shared: &impl SharedState, now: Ns) -> Self {
        let me = shared.me();
        let mut seen = Self { min_vtime: min_vtime(shared), ..Self::default() };
        let mut counted_tenant = me.tenant;
        for &peer in shared.peers() {
            let is_neighbour = peer.tenant != me.tenant;
            let status = Status::read(shared.load(Word::Status(peer.slot)), now);
            let busy_until = recent(shared.load(Word::BusyUntil(peer.slot)), now);
            seen.others_busy_until = seen.others_busy_until.max(busy_until);
            seen.crowd += i64::from(busy_until > now);
            seen.saturating_crowd += i64::from(busy_until > now && status.has(Status::SATURATING));
            if is_neighbour {
                seen.neighbours = seen.neighbours.with(status, true);
                seen.neighbours_busy_until = seen.neighbours_busy_until.max(busy_until);
                seen.has_high_priority_neighbour |= peer.entitlement.priority
                    > me.entitlement.priority.max(Priority::Normal)
                    && peer.unspent_ns(shared, now) > TUNING.period_ns;
            } else {
                seen.siblings = seen.siblings.with(status, true);
                seen.sibling_has_lease |=
                    status.has(Status::IN_QUANTUM) && !status.has(Status::HELD);
                seen.has_sibling_in_subtenant |=
                    status.has(Status::ACTIVE) && peer.is_borrowing(shared, now).is_some();
                seen.active_siblings += i64::from(status.has(Status::ACTIVE));
            }
            seen.has_opportunistic_peer |=
                busy_until > now - TUNING.period_ns && !status.has(Status::HELD);
            if !status.has(Status::CONTENDING) {
                continue;
            }
            let contender = Contender::new(shared, peer, status, seen.min_vtime, now);
            if seen.rival.is_none_or(|rival| contender.key < rival.key) {
                seen.rival = Some(contender);
            }
            if is_neighbour && std::mem::replace(&mut counted_tenant, peer.tenant) != peer.tenant {
                seen.rival_shares += peer.share();
            }
            if is_neighbour && contender.key.class != Class::Last {
                let min_ns = seen.rival_vtime_ns.unwrap_or(Ns::MAX);
                seen.rival_vtime_ns = Some(min_ns.min(peer.vtime_ns(shared, seen.min_vtime)));
            }
        }
        for &(word, relation) in shared.relatives() {
            let status = Status::read(word, now);
            seen.ranks = seen.ranks.with(status, relation != Relation::OtherTenant);
            if relation == Relation::EarlierRank
                && !seen.leader.has(Status::IN_QUANTUM.with(Status::HELD, true))
            {
                seen.leader = status;
            }
            seen.relatives = seen.relatives.with(status, true);
        }
        seen
    }

    /// How many of this tenant's processes are active here, counting this one.
    pub fn processes(&self) -> i64 {
        1 + self.active_siblings
    }

    /// Whether the next in line is due the GPU whatever the virtual times.
    pub fn has_protected_rival(&self) -> bool {
        self.rival.is_some_and(|rival| rival.key.class < Class::Ordinary)
    }
}
