//! Where memory is. Tenants and processes that take no part in swapping have none of this.

use gpufrac_policy::swap::{Obstacle, Residence};
use gpufrac_table::{ProcessSnapshot, TenantSnapshot};
use serde::{Serialize, Serializer};

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct TenantSwap {
    /// The part of `used_bytes` that is in host memory.
    pub swapped_out_bytes: u64,
    /// The rest, with what is set aside for a trial's child.
    pub on_card_bytes: u64,
    /// Like `swap_ins` and `swap_seconds`, it never falls while one observer sees the tenant.
    pub swap_outs: u64,
    pub swap_ins: u64,
    /// The time that those swaps took, both ways.
    pub swap_seconds: f64,
}

impl TenantSwap {
    /// All but its totals.
    pub(super) fn of(entry: &TenantSnapshot) -> Option<Self> {
        let mut swap = Self::default();
        for process in &entry.processes {
            let on_card = process.swap.on_card(process.held);
            let swapped_out = process.held.saturating_sub(on_card);
            swap.on_card_bytes = swap.on_card_bytes.saturating_add(on_card.0);
            swap.swapped_out_bytes = swap.swapped_out_bytes.saturating_add(swapped_out.0);
        }
        (entry.tenant.limits.is_swappable() || swap.swapped_out_bytes > 0).then_some(swap)
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct ProcessSwap {
    /// `resident`, `on_trial`, `swapping_out`, `swapped_out` or `swapping_in`.
    #[serde(serialize_with = "residence_word")]
    pub residence: Residence,
    /// All of `used_bytes` while it is swapped out, and otherwise 0.
    pub swapped_out_bytes: u64,
    /// A call of its own, or `gpufrac swap-in`, waits for room on the card.
    pub is_waiting: bool,
    /// It has been stopped for some seconds, so it stays where it is.
    pub is_stopped: bool,
    /// Why it can't be swapped although its tenant is swappable, such as `managed_memory`.
    #[serde(serialize_with = "obstacle_word")]
    pub obstacle: Option<Obstacle>,
}

impl ProcessSwap {
    pub(super) fn of(process: &ProcessSnapshot, is_swappable: bool) -> Option<Self> {
        let status = &process.swap;
        let swap = Self {
            residence: status.residence,
            swapped_out_bytes: process.held.saturating_sub(status.on_card(process.held)).0,
            is_waiting: status.lacks_room() && process.is_responsive,
            is_stopped: !process.is_responsive,
            obstacle: status.obstacle.filter(|_| is_swappable),
        };
        (is_swappable || swap.is_waiting || swap.residence != Residence::Resident).then_some(swap)
    }
}

fn residence_word<S: Serializer>(residence: &Residence, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_str(match residence {
        Residence::Resident => "resident",
        Residence::OnTrial => "on_trial",
        Residence::SwappingOut => "swapping_out",
        Residence::SwappedOut => "swapped_out",
        Residence::SwappingIn => "swapping_in",
    })
}

fn obstacle_word<S: Serializer>(obstacle: &Option<Obstacle>, to: S) -> Result<S::Ok, S::Error> {
    obstacle.map(Obstacle::word).serialize(to)
}
