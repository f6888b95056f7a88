//! What a member's tenant is doing on the folder's other GPUs.

use crate::live::Live;
use crate::member::Member;
use gpufrac_policy::TenantKey;
use std::sync::atomic::Ordering::Relaxed;

/// The other GPUs that had tables when it was made.
pub struct Elsewhere {
    key: TenantKey,
    others: Vec<Live>,
}

impl Member {
    pub fn elsewhere(&self) -> Elsewhere {
        let others =
            self.folder.gpus().unwrap_or_default().into_iter().filter(|&gpu| gpu != self.gpu);
        let others = others.filter_map(|gpu| Live::open(&self.folder, gpu, false).ok()?).collect();
        Elsewhere { key: self.declaration.key, others }
    }
}

impl Elsewhere {
    /// Whether any process of the tenant, this one included, has had work there after `since`.
    pub fn was_active(&self, since: u64) -> bool {
        self.others.iter().any(|live| {
            live.slots().iter().zip(&live.layout().schedule.seats).any(|(slot, seat)| {
                slot.key.load(Relaxed) == self.key.0
                    && seat.active_at.load(Relaxed) > since
                    && slot.is_in_use()
            })
        })
    }
}
