//! Telling a user which GPU has room for their own tenant.

use super::{Registry, Result};
use gpufrac_api::{Code, GpuView, Pick};
use gpufrac_host::bin::{Bin, Level};
use gpufrac_host::is_among;
use gpufrac_policy::placement::{self, Amount};
use gpufrac_policy::{GpuUuid, Limits};
use std::collections::HashMap;
use std::time::{Duration, Instant};

/// Time to import a framework and make a context. A class that logs in together is spread out.
const PICK_TIMEOUT: Duration = Duration::from_secs(60);

/// Each user's latest pick, with their grant there.
pub type Picks = HashMap<u32, (GpuUuid, Limits, Instant)>;

impl Registry {
    /// Sets nothing aside.
    pub fn pick(&mut self, uid: u32, pick: &Pick) -> Result<GpuView> {
        self.picks.retain(|picker, (_, _, when)| *picker != uid && when.elapsed() < PICK_TIMEOUT);
        let own = self.records().find(|it| it.is_a_users_own() && it.owner_uid == Some(uid));
        let mut bins = self.bins(own.map(|own| &own.name.0));
        bins.retain(|bin| {
            is_among(bin.card, pick.among.as_ref())
                && own.is_none_or(|own| own.on(bin.card.uuid).is_some())
        });
        if bins.is_empty() {
            return Err(Code::Invalid.because("CUDA_VISIBLE_DEVICES names no GPU that you may use"));
        }
        let limits = |bin: &Bin| {
            own.and_then(|own| own.on(bin.card.uuid)).map(|it| it.limits()).unwrap_or_default()
        };
        let offers: Vec<_> = bins.iter().map(|bin| bin.offer(&limits(bin), Level::Free)).collect();
        let mut after_picks = offers.clone();
        for (offer, bin) in after_picks.iter_mut().zip(&bins) {
            let here = self.picks.iter().filter(|(_, (gpu, ..))| *gpu == bin.card.uuid);
            let coming = here.filter(|(picker, _)| !bin.users.contains(picker));
            for (_, (_, theirs, _)) in coming {
                let (usable, left) = (bin.whole.memory, bin.ungranted.memory);
                let shared = placement::swappable_quota(theirs, usable, left).unwrap_or_default();
                offer.shared = offer.shared.saturating_add(shared);
                offer.free = offer.free.less(Amount::of(theirs, usable));
            }
            if self.queue.awaited().contains(&bin.card.uuid) {
                offer.free = Amount::default();
            }
        }
        // Where they already are, they take nothing more.
        let chosen = (bins.iter().position(|bin| bin.is_in_use))
            .or_else(|| placement::roomiest(&after_picks))
            .or_else(|| placement::roomiest(&offers));
        let Some(at) = chosen else {
            let item = |bin: &Bin| {
                let free = bin.describe(bin.offer(&limits(bin), Level::Free).free);
                format!("GPU {} has {free} free{}", bin.card.index, bin.swap_note(&limits(bin)))
            };
            let free: Vec<_> = bins.iter().map(item).collect();
            return Err(Code::NoRoom.because(format!("no room for you: {}", free.join("; "))));
        };
        let (view, gpu, limits) = (self.gpu_view(&bins[at]), bins[at].card.uuid, limits(&bins[at]));
        self.picks.insert(uid, (gpu, limits, Instant::now()));
        Ok(view)
    }
}
