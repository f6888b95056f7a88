//! From a request to the grants that answer it, or to the reason why there are none.

use super::{Registry, Result};
use crate::admission::{amounts_on, can_swap};
use gpufrac_api::{Code, Kind, Request, Wait};
use gpufrac_host::bin::{Bin, Level};
use gpufrac_host::{Card, is_among, list_cards};
use gpufrac_policy::placement::{self, Amount, Offer};
use gpufrac_policy::{Bytes, GpuSelector, GpuUuid, Limits, Placement, TenantKey};
use gpufrac_settings::Layer;
use gpufrac_store::{GpuGrant, GrantRecord};

pub struct GrantSpec<'a> {
    /// What is being made, but for its GPUs.
    pub record: &'a GrantRecord,
    pub request: &'a Request,
    /// The grant that it replaces.
    pub old: Option<&'a GrantRecord>,
    /// What the request leaves out is taken from `old`.
    pub amends: bool,
    /// Whose allowance it has to fit.
    pub uid: u32,
    /// GPUs that jobs ahead of it are waiting for.
    pub awaited: &'a [GpuUuid],
    /// Tenants that count as evicted.
    pub ended: &'a [TenantKey],
}

pub enum Fit {
    Now(Vec<GpuGrant>),
    Later { wait: Wait, why: String, awaits: Vec<GpuUuid> },
}

impl Fit {
    /// It keeps nobody off any GPU meanwhile.
    pub fn later(wait: Wait, why: String) -> Self {
        Self::Later { wait, why, awaits: Vec::new() }
    }
}

struct Candidate<'a> {
    bin: &'a Bin<'a>,
    grant: GpuGrant,
    limits: Limits,
}

impl Registry {
    pub(super) fn place(&self, spec: &GrantSpec, bins: &[Bin]) -> Result<Fit> {
        let amounts = spec.request.amounts();
        if amounts.fraction.is_some() && amounts.profile.is_some() {
            return Err(Code::Invalid.because("give a fraction or a profile, not both"));
        }
        let (bins, count) = self.choices(spec, &amounts, bins)?;
        let candidates = self.candidates(spec, &amounts, &bins, count)?;
        let is_job = spec.record.kind == Kind::Job && spec.old.is_none();
        // A share holds beside any neighbour. Without one, a job is only as fast as its GPU is free.
        let has_share = candidates.iter().any(|it| it.limits.share().is_some());
        let placement = match spec.request.placement.map_or(self.config.placement, |it| it.0) {
            Placement::Auto if has_share || !is_job => Placement::Pack,
            placement => placement,
        };
        let fit = |offer: &dyn Fn(&Bin, &Limits) -> Offer| {
            let offers: Vec<_> = candidates.iter().map(|it| offer(it.bin, &it.limits)).collect();
            // A user's own grant covers every device, and takes room only where it is in use.
            [placement, Placement::Pack].into_iter().find_map(|placement| {
                placement::choose(&offers, count, placement).filter(|chosen| {
                    spec.record.is_a_users_own() || fit_together(&candidates, &offers, chosen)
                })
            })
        };
        let grants = |chosen: &[usize]| chosen.iter().map(|at| candidates[*at].grant).collect();
        let Some(if_empty) = fit(&|bin, limits| bin.offer(limits, Level::Whole)) else {
            let sizes = itemise(&candidates, |bin, limits| {
                let note = limits.is_swappable().then(|| bin.swap_note(limits));
                bin.describe(bin.offer(limits, Level::Whole).free) + &note.unwrap_or_default()
            });
            let error = format!("tenant {} could never fit: {sizes}", spec.record.name.0);
            return Err(Code::Invalid.because(error));
        };
        // A grant can be a promise, which is served before those who have none. A job starts now, so
        // the memory has to be there.
        let must_be_free = is_job || spec.request.must_be_free;
        let chosen = fit(&|bin, limits| available(spec, bin, limits, Level::Free));
        let promised = || fit(&|bin, limits| available(spec, bin, limits, Level::Ungranted));
        let chosen = chosen.or_else(|| promised().filter(|_| !must_be_free));
        let wanted: Vec<_> = grants(chosen.as_ref().unwrap_or(&if_empty));
        if let Some(why) = self.check_allowance(spec, &wanted)? {
            return Ok(Fit::later(Wait::Allowance, why));
        }
        if chosen.is_some() {
            return Ok(match self.check_host_for(spec, &wanted) {
                Ok(()) => Fit::Now(wanted),
                Err(error) => {
                    let why = format!("no room for tenant {}: {error:#}", spec.record.name.0);
                    Fit::later(Wait::Room, why)
                }
            });
        }
        let free = itemise(&candidates, |bin, limits| {
            let note = spec.awaited.contains(&bin.card.uuid).then_some(", kept for a waiting job");
            let free = bin.offer(limits, Level::Free).free;
            format!(
                "{} free{}{}",
                bin.describe(free),
                bin.swap_note(limits),
                note.unwrap_or_default()
            )
        });
        let on = if count > 1 { format!(" on {count} GPUs") } else { String::new() };
        let mut why = format!("no room for tenant {}{on}: {free}", spec.record.name.0);
        if !is_job && promised().is_some() {
            why += ". Processes with no grant hold the rest; --force grants it all the same";
        }
        let is_behind = fit(&|bin, limits| bin.offer(limits, Level::Free)).is_some();
        let wait = if is_behind { Wait::Turn } else { Wait::Room };
        Ok(Fit::Later { wait, why, awaits: awaits(&candidates, count) })
    }

    /// The GPUs to choose from, and how many of them.
    fn choices<'a>(
        &self,
        spec: &GrantSpec,
        amounts: &Layer,
        bins: &'a [Bin<'a>],
    ) -> Result<(Vec<&'a Bin<'a>>, usize)> {
        let find = |gpu: GpuSelector| {
            bins.iter().find(|bin| gpu.matches(bin.card.gpu())).ok_or_else(|| {
                let present = list_cards(&self.cards);
                Code::Invalid.because(format!("there is no GPU {gpu}; this machine has {present}"))
            })
        };
        let such = |test: &dyn Fn(&Bin) -> bool| bins.iter().filter(|it| test(it)).collect();
        let all = |bins: Vec<_>| (bins.len(), bins);
        let Request { gpu, count, among, .. } = spec.request;
        let listed: Vec<_> = amounts.selectors().filter(|it| *it != GpuSelector::Any).collect();
        listed.iter().try_for_each(|gpu| find(*gpu).map(drop))?;
        let is_kept = |bin: &Bin| spec.old.is_some_and(|old| old.on(bin.card.uuid).is_some());
        let kept: Vec<_> = such(&|bin| is_kept(bin) && is_among(bin.card, among.as_ref()));

        let (count, bins) = if gpu.iter().any(|gpu| gpu.0 == GpuSelector::Any) {
            all(such(&|_| true))
        } else if !gpu.is_empty() {
            let named = gpu.iter().map(|gpu| find(gpu.0)).collect::<Result<Vec<_>>>()?;
            let twice = |at: &usize| named[..*at].iter().any(|it| it.card == named[*at].card);
            if let Some(at) = (0..named.len()).find(twice) {
                return Err(Code::Invalid.because(format!("GPU {} is named twice", gpu[at].0)));
            }
            // An index stands for any of that GPU's MIG devices.
            let matching: Vec<_> = such(&|bin| gpu.iter().any(|it| it.0.matches(bin.card.gpu())));
            (named.len(), if matching.len() > named.len() { matching } else { named })
        } else if count.is_none() && !listed.is_empty() {
            let is_listed = |bin: &Bin| amounts_on(amounts, bin.card).is_some();
            all(such(&|it| is_listed(it) && is_among(it.card, among.as_ref())))
        } else if !kept.is_empty() && count.is_none_or(|count| count == kept.len()) {
            all(kept)
        } else if count.is_none() && spec.record.is_a_users_own() {
            all(such(&|_| true))
        } else if count.is_none()
            && spec.record.kind == Kind::Set
            && bins.iter().any(|it| it.is_in_use)
        {
            all(such(&|bin| bin.is_in_use))
        } else {
            (count.unwrap_or(1), such(&|bin| is_among(bin.card, among.as_ref())))
        };
        Ok((bins, count))
    }

    fn candidates<'a>(
        &self,
        spec: &GrantSpec,
        amounts: &Layer,
        bins: &[&'a Bin<'a>],
        count: usize,
    ) -> Result<Vec<Candidate<'a>>> {
        let name = &spec.record.name.0;
        let mut candidates = Vec::new();
        let mut obstacle = None;
        for bin in bins {
            match self.grant_on(spec, amounts, bin.card) {
                Ok(grant) => {
                    candidates.push(Candidate { bin, grant, limits: grant.limits() });
                }
                Err(error) => obstacle = obstacle.or(Some(error)),
            }
        }
        if count > 0 && candidates.len() >= count {
            return Ok(candidates);
        }
        let limit = spec.request.among.as_ref().map(|_| "CUDA_VISIBLE_DEVICES leaves it");
        Err(obstacle.unwrap_or_else(|| {
            Code::Invalid.because(format!(
                "tenant {name} asks for {} of the GPUs, and {} {}",
                if count == 0 { "none".into() } else { count.to_string() },
                limit.unwrap_or("this machine has"),
                bins.len()
            ))
        }))
    }

    fn grant_on(&self, spec: &GrantSpec, amounts: &Layer, card: &Card) -> Result<GpuGrant> {
        let (name, index) = (&spec.record.name.0, card.index);
        let invalid = |error: String| Code::Invalid.because(error);
        let limits = amounts_on(amounts, card).ok_or_else(|| {
            invalid(format!("tenant {name} may not use GPU {index}: its amounts leave it out"))
        })?;
        let older = spec.old.filter(|_| spec.amends);
        let older = older.and_then(|old| old.on(card.uuid).or(old.gpus.first()));
        let grant = GpuGrant::new(card.uuid, &limits);
        let mut grant = older.map_or(grant, |older| grant.over(older));
        let by_default = || self.default_swap(spec.uid).filter(|_| older.is_none());
        grant.swap = grant.swap.or_else(by_default).filter(|_| can_swap(card));
        if !grant.limits().has_amount() {
            let keys = "a fraction, memory, compute or a compute limit";
            return Err(invalid(format!("tenant {name} has no amount; give it {keys}")));
        }
        if card.memory.is_none() && grant.limits().memory_bytes.is_some() {
            return Err(invalid(format!(
                "NVML can't report the size of GPU {index}, so give memory as a part, such as 25%"
            )));
        }
        self.check_not_slurms(spec.uid, card)?;
        self.restrict(spec.uid, card, grant)
    }
}

/// How much this tenant may take with `limits`. It can always keep what it has.
pub(super) fn available(spec: &GrantSpec, bin: &Bin, limits: &Limits, level: Level) -> Offer {
    if spec.record.is_a_users_own() && !bin.is_in_use {
        return bin.offer(limits, Level::Whole);
    }
    let old = spec.old.and_then(|old| old.on(bin.card.uuid)).map(GpuGrant::limits);
    let mut has = old.map(|old| bin.need(&old)).unwrap_or_default();
    // Fixed and swappable memory are promised on different terms.
    if old.is_some_and(|old| old.is_swappable() != limits.is_swappable()) {
        has.memory = Bytes(0);
    }
    let offer = bin.offer(limits, level);
    let free = if spec.awaited.contains(&bin.card.uuid) { Amount::default() } else { offer.free };
    Offer { free: free.at_least(has), ..offer }
}

/// Grants on the compute instances of one GPU instance come out of the same memory.
fn fit_together(candidates: &[Candidate], offers: &[Offer], chosen: &[usize]) -> bool {
    chosen.iter().all(|&at| {
        let card = candidates[at].bin.card;
        let siblings =
            chosen.iter().filter(|it| candidates[**it].bin.card.shares_memory_with(card));
        let needed: Bytes = siblings.chain([&at]).map(|it| offers[*it].need.memory).sum();
        needed <= offers[at].free.memory
    })
}

/// Waiting where lasting grants are in the way would keep others off that GPU for nothing.
fn awaits(candidates: &[Candidate], count: usize) -> Vec<GpuUuid> {
    let is_feasible = |it: &&Candidate| it.bin.offer(&it.limits, Level::Reclaimable).fits();
    let feasible: Vec<_> = candidates.iter().filter(is_feasible).collect();
    let offers: Vec<_> = feasible.iter().map(|it| it.bin.offer(&it.limits, Level::Free)).collect();
    let nearest = placement::nearest(&offers, if offers.len() < count { 0 } else { count });
    nearest.into_iter().map(|at| feasible[at].bin.card.uuid).collect()
}

fn itemise(candidates: &[Candidate], has: impl Fn(&Bin, &Limits) -> String) -> String {
    let item = |Candidate { bin, limits, .. }: &Candidate| {
        let part = bin.card.mig_profile().filter(|name| !name.is_whole());
        let note = part.map(|name| format!(" ({name}, whose siblings share the memory)"));
        format!("GPU {}{} has {}", bin.card.index, note.unwrap_or_default(), has(bin, limits))
    };
    candidates.iter().map(item).collect::<Vec<_>>().join("; ")
}
