//! What a member's tenant is doing on the folder's other GPUs.

use crate::live::Live;
use crate::member::Member;
use crate::now_ns;
use gpufrac_policy::TenantKey;
use std::sync::atomic::Ordering::Relaxed;

/// The other GPUs that had tables when it was made.
pub struct Elsewhere {
    key: TenantKey,
    others: Vec<Live>,
}

impl Member {
    pub fn elsewhere(&self) -> Elsewhere {
        let others = self
            .folder
            .gpus()
            .unwrap_or_default()
            .into_iter()
            .filter(|&gpu| gpu != self.occupant.gpu);
        let others = others.filter_map(|gpu| Live::open(&self.folder, gpu, false).ok()?).collect();
        Elsewhere { key: self.occupant.declaration.key, others }
    }
}

impl Elsewhere {
    /// Whether any process of the tenant, this one included, has had work there after `since`.
    pub fn was_active(&self, since: u64) -> bool {
        self.others.iter().any(|live| {
            live.slots().iter().zip(&live.layout().schedule.seats).any(|(slot, seat)| {
                // A time still to come is garbage, and would hold for ever.
                let is_recent = |at| at > since && at <= now_ns();
                slot.key.load(Relaxed) == self.key.0
                    && is_recent(seat.active_at.load(Relaxed))
                    && slot.is_in_use()
            })
        })
    }
}
