//! Telling a user which GPU has room for their own tenant.

use super::room::Room;
use super::{Ledger, Result};
use gpufrac_api::{Code, GpuView, Pick};
use gpufrac_host::is_among;
use gpufrac_policy::GpuUuid;
use gpufrac_policy::placement::{self, Amount, Offer};
use std::collections::HashMap;
use std::time::{Duration, Instant};

/// Time to import a framework and make a context. A class that logs in together is spread out.
const REMEMBERED: Duration = Duration::from_secs(60);

/// Each user's latest pick, with what they will need there.
pub type Picks = HashMap<u32, (GpuUuid, Amount, Instant)>;

impl Ledger {
    /// Sets nothing aside.
    pub fn pick(&mut self, uid: u32, pick: &Pick) -> Result<GpuView> {
        self.picks.retain(|picker, (_, _, when)| *picker != uid && when.elapsed() < REMEMBERED);
        let own = self.records().find(|it| it.is_a_users_own() && it.owner_uid == Some(uid));
        let mut rooms = self.rooms(own.map(|own| &own.name.0));
        rooms.retain(|room| {
            is_among(room.card, pick.among.as_ref())
                && own.is_none_or(|own| own.on(room.card.uuid).is_some())
        });
        if rooms.is_empty() {
            return Err(Code::Invalid.because("CUDA_VISIBLE_DEVICES names no GPU that you may use"));
        }
        let offer = |room: &Room| Offer {
            need: (own.and_then(|own| own.on(room.card.uuid)))
                .map_or_else(Amount::default, |slice| room.need(&slice.limits())),
            free: room.free,
        };
        let offers: Vec<_> = rooms.iter().map(offer).collect();
        let mut polite = offers.clone();
        for (offer, room) in polite.iter_mut().zip(&rooms) {
            let here = self.picks.iter().filter(|(_, (gpu, ..))| *gpu == room.card.uuid);
            let coming = here.filter(|(picker, _)| !room.users.contains(picker));
            offer.free = coming.fold(offer.free, |free, (_, (_, need, _))| free.less(*need));
            if self.queue.awaited.contains(&room.card.uuid) {
                offer.free = Amount::default();
            }
        }
        // Where they already are, they take nothing more.
        let chosen = (rooms.iter().position(|room| room.is_in_use))
            .or_else(|| placement::roomiest(&polite))
            .or_else(|| placement::roomiest(&offers));
        let Some(at) = chosen else {
            let item = |room: &Room| {
                format!("GPU {} has {} free", room.card.index, room.describe(room.free))
            };
            let free: Vec<_> = rooms.iter().map(item).collect();
            return Err(Code::NoRoom.because(format!("no room for you: {}", free.join("; "))));
        };
        let (view, gpu) = (self.gpu_view(&rooms[at]), rooms[at].card.uuid);
        self.picks.insert(uid, (gpu, offers[at].need, Instant::now()));
        Ok(view)
    }
}
