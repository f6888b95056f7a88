//! From a request to the slices that answer it, or to the reason why there are none.

use super::room::Room;
use super::{Ledger, Result};
use crate::admission::amounts_on;
use gpufrac_api::{Code, Kind, Request};
use gpufrac_host::{Card, is_among, list_cards};
use gpufrac_policy::placement::{self, Amount, Offer};
use gpufrac_policy::{Bytes, GpuSelector, GpuUuid};
use gpufrac_settings::Layer;
use gpufrac_store::{Record, Slice};

pub struct Ask<'a> {
    /// What is being made, but for its slices.
    pub record: &'a Record,
    pub request: &'a Request,
    /// The grant that it replaces.
    pub old: Option<&'a Record>,
    /// What the request leaves out is taken from `old`.
    pub amends: bool,
    /// Whose allowance it has to fit.
    pub uid: u32,
    /// GPUs that jobs ahead of it are waiting for.
    pub awaited: &'a [GpuUuid],
}

pub enum Placement {
    Fits(Vec<Slice>),
    Later { why: String, awaits: Vec<GpuUuid> },
}

struct Candidate<'a> {
    room: &'a Room<'a>,
    slice: Slice,
    need: Amount,
}

impl Ledger {
    pub(super) fn place(&self, ask: &Ask, rooms: &[Room]) -> Result<Placement> {
        let amounts = ask.request.amounts();
        if amounts.fraction.is_some() && amounts.profile.is_some() {
            return Err(Code::Invalid.because("give a fraction or a profile, not both"));
        }
        let (rooms, count) = self.choices(ask, &amounts, rooms)?;
        let candidates = self.candidates(ask, &amounts, &rooms, count)?;
        let fit = |free: &dyn Fn(&Room) -> Amount| {
            let offers: Vec<_> =
                candidates.iter().map(|it| Offer { need: it.need, free: free(it.room) }).collect();
            // A user's own grant covers every device, and takes room only where it is in use.
            placement::best_fit(&offers, count).filter(|chosen| {
                ask.record.is_a_users_own() || fit_together(&candidates, &offers, chosen)
            })
        };
        let slices = |chosen: &[usize]| chosen.iter().map(|at| candidates[*at].slice).collect();
        let Some(if_empty) = fit(&|room| room.whole) else {
            let sizes = itemise(&candidates, |room| room.describe(room.whole));
            let error = format!("tenant {} could never fit: {sizes}", ask.record.name.0);
            return Err(Code::Invalid.because(error));
        };
        // A grant is a promise, and is served before those who have none. A job starts now, so
        // the memory has to be there.
        let is_job = ask.record.kind == Kind::Job && ask.old.is_none();
        let chosen = fit(&|it| self.available(ask, it, it.free));
        let promised = || fit(&|it| self.available(ask, it, it.ungranted));
        let chosen = chosen.or_else(|| promised().filter(|_| !is_job));
        let wanted: Vec<_> = slices(chosen.as_ref().unwrap_or(&if_empty));
        if let Some(why) = self.check_allowance(ask, &wanted)? {
            return Ok(Placement::Later { why, awaits: Vec::new() });
        }
        if chosen.is_some() {
            return Ok(Placement::Fits(wanted));
        }
        let free = itemise(&candidates, |room| {
            let note = ask.awaited.contains(&room.card.uuid).then_some(", kept for a waiting job");
            let free = if is_job { room.free } else { room.ungranted };
            format!("{} free{}", room.describe(free), note.unwrap_or_default())
        });
        let on = if count > 1 { format!(" on {count} GPUs") } else { String::new() };
        let why = format!("no room for tenant {}{on}: {free}", ask.record.name.0);
        Ok(Placement::Later { why, awaits: awaits(&candidates, count) })
    }

    /// How much of `free` this tenant may take. It can always keep what it has.
    pub(super) fn available(&self, ask: &Ask, room: &Room, free: Amount) -> Amount {
        if ask.record.is_a_users_own() && !room.is_in_use {
            return room.whole;
        }
        let has = ask.old.and_then(|old| old.on(room.card.uuid)).map(|it| room.need(&it.limits()));
        let free = if ask.awaited.contains(&room.card.uuid) { Amount::default() } else { free };
        free.at_least(has.unwrap_or_default())
    }

    /// The GPUs to choose from, and how many of them.
    fn choices<'a>(
        &self,
        ask: &Ask,
        amounts: &Layer,
        rooms: &'a [Room<'a>],
    ) -> Result<(Vec<&'a Room<'a>>, usize)> {
        let find = |gpu: GpuSelector| {
            rooms.iter().find(|room| gpu.matches(room.card.gpu())).ok_or_else(|| {
                let present = list_cards(&self.cards);
                Code::Invalid.because(format!("there is no GPU {gpu}; this machine has {present}"))
            })
        };
        let such = |test: &dyn Fn(&Room) -> bool| rooms.iter().filter(|it| test(it)).collect();
        let all = |rooms: Vec<_>| (rooms.len(), rooms);
        let Request { gpu, count, among, .. } = ask.request;
        let listed: Vec<_> = amounts.selectors().filter(|it| *it != GpuSelector::Any).collect();
        listed.iter().try_for_each(|gpu| find(*gpu).map(drop))?;
        let is_kept = |room: &Room| ask.old.is_some_and(|old| old.on(room.card.uuid).is_some());
        let kept: Vec<_> = such(&|room| is_kept(room) && is_among(room.card, among.as_ref()));

        let (count, rooms) = if gpu.iter().any(|gpu| gpu.0 == GpuSelector::Any) {
            all(such(&|_| true))
        } else if !gpu.is_empty() {
            let named = gpu.iter().map(|gpu| find(gpu.0)).collect::<Result<Vec<_>>>()?;
            let twice = |at: &usize| named[..*at].iter().any(|it| it.card == named[*at].card);
            if let Some(at) = (0..named.len()).find(twice) {
                return Err(Code::Invalid.because(format!("GPU {} is named twice", gpu[at].0)));
            }
            // An index stands for any of that GPU's MIG devices.
            let matching: Vec<_> = such(&|room| gpu.iter().any(|it| it.0.matches(room.card.gpu())));
            (named.len(), if matching.len() > named.len() { matching } else { named })
        } else if count.is_none() && !listed.is_empty() {
            let is_listed = |room: &Room| amounts_on(amounts, room.card).is_some();
            all(such(&|it| is_listed(it) && is_among(it.card, among.as_ref())))
        } else if !kept.is_empty() && count.is_none_or(|count| count == kept.len()) {
            all(kept)
        } else if count.is_none() && ask.record.is_a_users_own() {
            all(such(&|_| true))
        } else if count.is_none()
            && ask.record.kind == Kind::Set
            && rooms.iter().any(|it| it.is_in_use)
        {
            all(such(&|room| room.is_in_use))
        } else {
            (count.unwrap_or(1), such(&|room| is_among(room.card, among.as_ref())))
        };
        Ok((rooms, count))
    }

    fn candidates<'a>(
        &self,
        ask: &Ask,
        amounts: &Layer,
        rooms: &[&'a Room<'a>],
        count: usize,
    ) -> Result<Vec<Candidate<'a>>> {
        let name = &ask.record.name.0;
        let mut candidates = Vec::new();
        let mut obstacle = None;
        for room in rooms {
            match self.slice_on(ask, amounts, room.card) {
                Ok(slice) => {
                    candidates.push(Candidate { room, slice, need: room.need(&slice.limits()) });
                }
                Err(refusal) => obstacle = obstacle.or(Some(refusal)),
            }
        }
        if count > 0 && candidates.len() >= count {
            return Ok(candidates);
        }
        let limit = ask.request.among.as_ref().map(|_| "CUDA_VISIBLE_DEVICES leaves it");
        Err(obstacle.unwrap_or_else(|| {
            Code::Invalid.because(format!(
                "tenant {name} asks for {} of the GPUs, and {} {}",
                if count == 0 { "none".into() } else { count.to_string() },
                limit.unwrap_or("this machine has"),
                rooms.len()
            ))
        }))
    }

    fn slice_on(&self, ask: &Ask, amounts: &Layer, card: &Card) -> Result<Slice> {
        let (name, index) = (&ask.record.name.0, card.index);
        let invalid = |error: String| Code::Invalid.because(error);
        let limits = amounts_on(amounts, card).ok_or_else(|| {
            invalid(format!("tenant {name} may not use GPU {index}: its amounts leave it out"))
        })?;
        let older = ask.old.filter(|_| ask.amends);
        let older = older.and_then(|old| old.on(card.uuid).or(old.gpus.first()));
        let slice = Slice::new(card.uuid, &limits);
        let slice = older.map_or(slice, |older| slice.over(older));
        if !slice.limits().has_amount() {
            let keys = "a fraction, memory, compute or a compute limit";
            return Err(invalid(format!("tenant {name} has no amount; give it {keys}")));
        }
        if card.memory.is_none() && slice.limits().memory_bytes.is_some() {
            return Err(invalid(format!(
                "NVML can't report the size of GPU {index}, so give memory as a part, such as 25%"
            )));
        }
        self.allowed_slice(ask.uid, card, slice)
    }
}

/// Slices on the compute instances of one GPU instance come out of the same memory.
fn fit_together(candidates: &[Candidate], offers: &[Offer], chosen: &[usize]) -> bool {
    chosen.iter().all(|&at| {
        let card = candidates[at].room.card;
        let siblings =
            chosen.iter().filter(|it| candidates[**it].room.card.shares_memory_with(card));
        let needed: Bytes = siblings.chain([&at]).map(|it| offers[*it].need.memory).sum();
        needed <= offers[at].free.memory
    })
}

/// Waiting where lasting grants are in the way would keep others off that GPU for nothing.
fn awaits(candidates: &[Candidate], count: usize) -> Vec<GpuUuid> {
    let hopeful: Vec<_> = candidates.iter().filter(|it| it.need.fits(it.room.unpinned)).collect();
    let offers: Vec<_> =
        hopeful.iter().map(|it| Offer { need: it.need, free: it.room.free }).collect();
    let nearest = placement::nearest(&offers, if offers.len() < count { 0 } else { count });
    nearest.into_iter().map(|at| hopeful[at].room.card.uuid).collect()
}

fn itemise(candidates: &[Candidate], has: impl Fn(&Room) -> String) -> String {
    let item = |Candidate { room, .. }: &Candidate| {
        let part = room.card.mig_profile().filter(|name| !name.is_whole());
        let note = part.map(|name| format!(" ({name}, whose siblings share the memory)"));
        format!("GPU {}{} has {}", room.card.index, note.unwrap_or_default(), has(room))
    };
    candidates.iter().map(item).collect::<Vec<_>>().join("; ")
}
