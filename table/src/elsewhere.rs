//! What a member's tenant is doing on the folder's other GPUs.

use crate::live::Live;
use crate::member::Member;
use crate::now_ns;
use gpufrac_policy::TenantKey;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

/// File times are coarse, so a change this soon after another may not show in them.
const SETTLING: Duration = Duration::from_secs(2);

/// The other GPUs that had tables when it was made.
pub struct Elsewhere {
    key: TenantKey,
    others: Vec<Live>,
    /// When the folder last changed, if `others` is known to be all that it has had since.
    changed_at: Option<SystemTime>,
}

impl Member {
    pub fn elsewhere(&self) -> Elsewhere {
        let changed_at = self.folder_changed_at();
        let mut is_whole = changed_at.and_then(|at| at.elapsed().ok()) > Some(SETTLING);
        let gpus = self.folder.gpus().inspect_err(|_| is_whole = false).unwrap_or_default();
        let open =
            |gpu| Live::open(&self.folder, gpu, false).inspect_err(|_| is_whole = false).ok()?;
        let others =
            gpus.into_iter().filter(|&gpu| gpu != self.occupant.gpu).filter_map(open).collect();
        Elsewhere {
            key: self.occupant.declaration.key,
            others,
            changed_at: changed_at.filter(|_| is_whole),
        }
    }

    /// When a table last came or went. It takes no descriptor, which the program could close.
    pub fn folder_changed_at(&self) -> Option<SystemTime> {
        self.folder.path().metadata().ok()?.modified().ok()
    }
}

impl Elsewhere {
    pub fn is_current(&self, folder_changed_at: Option<SystemTime>) -> bool {
        self.changed_at.is_some() && self.changed_at == folder_changed_at
    }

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
