//! What a member's user is running on the folder's other GPUs, which may be ranks of its own job.

use crate::live::Live;
use crate::member::Member;
use gpufrac_policy::TenantKey;
use gpufrac_scheduler::{Ns, Relation, Status};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

/// File times are coarse, so a change this soon after another may not show in them.
const MTIME_RESOLUTION: Duration = Duration::from_secs(2);
/// How often every slot is looked through for processes that have become active.
const SEARCH_PERIOD_NS: Ns = 10_000_000;

/// The other GPUs that had tables when it was made.
pub struct CrossGpuActivity {
    key: TenantKey,
    owner_uid: u64,
    /// In the order of their UUIDs, each with what a process of this tenant there would be.
    others: Vec<(Live, Relation)>,
    /// When the folder last changed, if `others` is known to be all that it has had since.
    changed_at: Option<SystemTime>,
    /// The GPU and the slot of each of the user's processes that was active at the last search.
    active: Vec<(usize, usize, Relation)>,
    searched_at: Ns,
}

impl Member {
    pub fn cross_gpu_activity(&self) -> CrossGpuActivity {
        let (ours, changed_at) = (self.process.gpu, self.folder_changed_at());
        let mut is_whole = changed_at.and_then(|at| at.elapsed().ok()) > Some(MTIME_RESOLUTION);
        let gpus = self.folder.gpus().inspect_err(|_| is_whole = false).unwrap_or_default();
        let open = |gpu| {
            let live = Live::open(&self.folder, gpu, false).ok().flatten();
            is_whole &= live.is_some();
            Some((live?, if gpu < ours { Relation::EarlierRank } else { Relation::LaterRank }))
        };
        CrossGpuActivity {
            key: self.process.declaration.key,
            owner_uid: self.process.declaration.owner_uid.into(),
            others: gpus.into_iter().filter(|&gpu| gpu != ours).filter_map(open).collect(),
            changed_at: changed_at.filter(|_| is_whole),
            active: Vec::new(),
            searched_at: 0,
        }
    }

    /// When a table last came or went. It takes no descriptor, which the program could close.
    pub fn folder_changed_at(&self) -> Option<SystemTime> {
        self.folder.path().metadata().ok()?.modified().ok()
    }
}

impl CrossGpuActivity {
    pub fn is_current(&self, folder_changed_at: Option<SystemTime>) -> bool {
        let was_cut = self.others.iter().any(|(live, _)| live.mapping.has_lost_pages());
        self.changed_at.is_some() && self.changed_at == folder_changed_at && !was_cut
    }

    /// The status of each of the user's active processes there, this one included.
    pub fn statuses(&mut self, now: Ns) -> impl Iterator<Item = (u64, Relation)> {
        if now - self.searched_at > SEARCH_PERIOD_NS {
            self.searched_at = now;
            self.search(now);
        }
        let active = self.active.iter();
        active.map(|&(gpu, slot, relation)| (status(&self.others[gpu].0, slot), relation))
    }

    fn search(&mut self, now: Ns) {
        self.active.clear();
        for (gpu, (live, rank)) in self.others.iter().enumerate() {
            for (index, slot) in live.slots().iter().enumerate() {
                if Status::is_active(status(live, index), now) && slot.is_in_use() {
                    if slot.key.load(Relaxed) == self.key.0 {
                        self.active.push((gpu, index, *rank));
                    } else if slot.owner_uid.load(Relaxed) == self.owner_uid {
                        self.active.push((gpu, index, Relation::OtherTenant));
                    }
                }
            }
        }
    }
}

fn status(live: &Live, slot: usize) -> u64 {
    live.layout().schedule.slots[slot].status.load(Relaxed)
}
