//! Which GPUs a new tenant goes on.
//!
//! A tenant with a memory quota takes the GPU that it fills best, which keeps large gaps open for
//! large jobs. One without lives on what grants leave, so it takes the GPU where they leave most.
//! One that is spread takes the least busy GPU instead. Before any of these, it takes the GPU where
//! the least has to be swapped out.

use crate::swap::MARGIN;
use crate::{Bytes, Limits, Placement, Share};
use std::cmp::Reverse;

/// Rounding fractions down leaves a few bytes, which are no use to anyone.
const MIN_USEFUL: Bytes = Bytes::mib(1);

/// So much of one GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amount {
    pub memory: Bytes,
    pub compute: Share,
}

impl Amount {
    pub fn whole(usable: Bytes) -> Self {
        Self { memory: usable, compute: Share::WHOLE }
    }

    /// What `limits` set aside on a card that has `usable` to give.
    pub fn of(limits: &Limits, usable: Bytes) -> Self {
        let memory = limits.fixed_quota(usable).unwrap_or_default();
        Self { memory, compute: limits.share().unwrap_or_default() }
    }

    /// What has to be there for `limits`, whether or not they set it aside.
    pub fn needed(limits: &Limits, usable: Bytes) -> Self {
        let quota = limits.quota(usable).filter(|_| !takes_what_is_left(limits));
        Self { memory: quota.map(|it| it.value).unwrap_or_default(), ..Self::of(limits, usable) }
    }

    #[must_use]
    pub fn less(self, other: Self) -> Self {
        let compute = self.compute.billionths().saturating_sub(other.compute.billionths());
        Self {
            memory: self.memory.saturating_sub(other.memory),
            compute: Share::from_billionths(compute),
        }
    }

    /// The larger memory and the larger compute.
    #[must_use]
    pub fn at_least(self, other: Self) -> Self {
        Self { memory: self.memory.max(other.memory), compute: self.compute.max(other.compute) }
    }

    pub fn fits(self, free: Self) -> bool {
        let memory = if self.memory == Bytes(0) { MIN_USEFUL } else { self.memory };
        memory <= free.memory && self.compute <= free.compute
    }
}

/// A swappable quota of 100% means the most that is possible.
pub fn takes_what_is_left(limits: &Limits) -> bool {
    let is_whole = limits.memory_part.is_some_and(|part| part.value == Share::WHOLE);
    limits.is_swappable() && is_whole && limits.memory_bytes.is_none()
}

/// The quota, if the tenant is swappable, on a card of which fixed grants leave `left`.
pub fn swappable_quota(limits: &Limits, usable: Bytes, left: Bytes) -> Option<Bytes> {
    let quota = limits.quota(usable).filter(|_| limits.is_swappable())?.value;
    let most = left.saturating_sub(MARGIN).max(MIN_USEFUL);
    Some(if takes_what_is_left(limits) { most } else { quota })
}

/// How much of `left` a newcomer with `limits` may have, so that it and each swappable one of
/// `others` still fits alone.
pub fn room_beside<'a>(
    limits: &Limits,
    others: impl IntoIterator<Item = &'a Limits>,
    usable: Bytes,
    left: Bytes,
) -> Bytes {
    let largest = match limits.fixed_quota(usable) {
        Some(_) => others.into_iter().filter_map(|it| swappable_quota(it, usable, left)).max(),
        None => limits.is_swappable().then_some(Bytes(0)),
    };
    largest.map_or(left, |quota| left.saturating_sub(quota).saturating_sub(MARGIN))
}

/// A GPU that a tenant could go on.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    /// What the tenant needs there.
    pub need: Amount,
    pub free: Amount,
    /// How much of `free` swappable tenants want. It may be more than there is.
    pub shared: Bytes,
    pub load: Load,
}

impl Offer {
    pub fn fits(&self) -> bool {
        self.need.fits(self.free)
    }

    /// What would have to be swapped out, with the tenant there.
    fn overflow(&self) -> Bytes {
        self.shared.saturating_add(self.need.memory).saturating_sub(self.free.memory)
    }

    fn unshared(&self) -> Amount {
        self.free.less(Amount { memory: self.shared, ..Amount::default() })
    }
}

/// The positions of the `count` offers that fit best, in rising order. `None` if too few fit.
pub fn best_fit(offers: &[Offer], count: usize) -> Option<Vec<usize>> {
    choose(offers, count, Placement::Pack)
}

/// The same by `placement`. [`Placement::Auto`] takes the least busy and then the best fit, so that
/// it still packs GPUs that are equally busy.
pub fn choose(offers: &[Offer], count: usize, placement: Placement) -> Option<Vec<usize>> {
    let chosen = first(offers, count, |offer @ Offer { need, load, .. }| {
        let Amount { memory, compute } = offer.unshared().less(*need);
        let (memory, compute) = (memory.0, compute.billionths());
        let rank = match placement {
            Placement::Spread => (*load, (!compute).into(), !memory),
            _ => (
                if placement == Placement::Auto { *load } else { Load::default() },
                if need.memory == Bytes(0) { !memory } else { memory },
                compute.into(),
            ),
        };
        offer.fits().then_some((offer.overflow(), rank))
    });
    (chosen.len() == count).then_some(chosen)
}

/// How much of a GPU's time is wanted, in tenths. Finer steps would place jobs by noise.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Load(u32);

impl Load {
    /// From the share that each tenant has lately received. One that is `None` is too new to tell,
    /// or can't be measured, and is taken to want the whole GPU.
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it saturates")]
    pub fn of(shares: &[Option<f64>]) -> Self {
        const SATURATED: f64 = 0.8;
        const ACTIVE: f64 = 0.05;
        // On a full GPU, a tenant gets less than it would take.
        let is_full = shares.iter().flatten().sum::<f64>() >= SATURATED;
        let wanted =
            |share: &Option<f64>| share.filter(|it| !is_full || *it < ACTIVE).unwrap_or(1.0);
        Self((shares.iter().map(wanted).sum::<f64>() * 10.0).round() as u32)
    }
}

/// The offer that fits with the most to spare.
pub fn roomiest(offers: &[Offer]) -> Option<usize> {
    let spare = |offer: &Offer| {
        let Amount { memory, compute } = offer.unshared();
        offer.fits().then_some((offer.overflow(), Reverse((memory, compute))))
    };
    first(offers, 1, spare).pop()
}

/// The `count` offers that lack least, which a waiting job keeps later arrivals off.
pub fn nearest(offers: &[Offer], count: usize) -> Vec<usize> {
    first(offers, count, |Offer { need, free, .. }| {
        let lack = need.less(*free);
        let memory = Share::ratio(lack.memory.0, need.memory.0);
        let (lacking, needed) = (lack.compute.billionths(), need.compute.billionths());
        Some(memory.max(Share::ratio(lacking.into(), needed.into())))
    })
}

/// The earlier of two equal offers wins.
fn first<R: Ord>(offers: &[Offer], count: usize, rank: impl Fn(&Offer) -> Option<R>) -> Vec<usize> {
    let ranked = offers.iter().enumerate().filter_map(|(at, offer)| Some((rank(offer)?, at)));
    let mut ranked: Vec<_> = ranked.collect();
    ranked.sort();
    let mut chosen: Vec<_> = ranked.into_iter().take(count).map(|(_, at)| at).collect();
    chosen.sort_unstable();
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn amount((gib, percent): (u64, u32)) -> Amount {
        Amount { memory: Bytes(gib << 30), compute: Share::from_billionths(percent * 10_000_000) }
    }

    fn offers(need: (u64, u32), free: &[(u64, u32)]) -> Vec<Offer> {
        let (shared, load) = Default::default();
        let offer = |free| Offer { need: amount(need), free: amount(free), shared, load };
        free.iter().copied().map(offer).collect()
    }

    const FREE: [(u64, u32); 4] = [(40, 100), (7, 10), (5, 100), (9, 50)];

    #[test]
    fn the_tightest_gap_that_holds_both_amounts_wins() {
        assert_eq!(best_fit(&offers((6, 0), &FREE), 1), Some(vec![1]));
        assert_eq!(best_fit(&offers((6, 20), &FREE), 1), Some(vec![3]));
        assert_eq!(best_fit(&offers((6, 20), &FREE), 2), Some(vec![0, 3]));
        assert_eq!(best_fit(&offers((6, 20), &FREE), 3), None);
    }

    #[test]
    fn a_tenant_without_a_quota_goes_where_most_is_left() {
        assert_eq!(best_fit(&offers((0, 10), &FREE), 1), Some(vec![0]));
        assert_eq!(best_fit(&offers((0, 10), &[(0, 100)]), 1), None);
        assert_eq!(roomiest(&offers((6, 0), &FREE[1..])), Some(2));
    }

    #[test]
    fn the_gpu_where_least_is_swapped_out_comes_first() {
        let mut offers = offers((6, 0), &[(10, 100), (20, 100), (40, 100)]);
        let mut choose = |shared: [u64; 3]| {
            offers.iter_mut().zip(shared).for_each(|(it, gib)| it.shared = Bytes(gib << 30));
            (best_fit(&offers, 1).unwrap()[0], roomiest(&offers).unwrap())
        };
        assert_eq!(choose([4, 0, 0]), (0, 2));
        assert_eq!(choose([5, 0, 30]), (2, 1));
        assert_eq!(choose([9, 15, 50]), (1, 1));
    }

    #[test]
    fn spreading_goes_by_load_and_then_by_room() {
        let mut offers = offers((6, 0), &[(10, 100), (20, 100), (40, 100), (5, 100)]);
        let mut chosen = |shares: [&[Option<f64>]; 4]| {
            offers.iter_mut().zip(shares).for_each(|(it, shares)| it.load = Load::of(shares));
            [Placement::Pack, Placement::Auto, Placement::Spread]
                .map(|placement| choose(&offers, 1, placement).unwrap()[0])
        };
        assert_eq!(chosen([&[Some(0.01)], &[], &[], &[]]), [0, 0, 2]);
        assert_eq!(chosen([&[None], &[], &[], &[]]), [0, 1, 2]);
        // Three quiet servers are less busy than one trainer, and one trainer less than two.
        assert_eq!(chosen([&[Some(1.0)], &[Some(0.1); 3], &[Some(0.5); 2], &[]]), [0, 1, 1]);
        assert_eq!(chosen([&[Some(0.5); 2], &[Some(1.0)], &[Some(0.3); 3], &[]]), [0, 1, 1]);
    }

    #[test]
    fn a_waiting_job_waits_where_it_lacks_least() {
        assert_eq!(nearest(&offers((10, 0), &FREE[1..]), 1), [2]);
        assert_eq!(nearest(&offers((8, 100), &FREE[1..]), 1), [1]);
    }

    proptest! {
        #[test]
        fn no_card_is_ever_overcommitted_and_none_is_overlooked(
            jobs in prop::collection::vec(((1u64..30, 0u32..60), 1usize..4), 0..40),
        ) {
            let mut taken = [(0, 0); 4];
            for (need, count) in jobs {
                let free = taken.map(|(gib, percent)| (40 - gib, 100 - percent));
                let fitting = free.iter().filter(|it| need.0 <= it.0 && need.1 <= it.1).count();
                let chosen = best_fit(&offers(need, &free), count);
                prop_assert_eq!(chosen.as_ref().map(Vec::len), (fitting >= count).then_some(count));
                for at in chosen.into_iter().flatten() {
                    taken[at] = (taken[at].0 + need.0, taken[at].1 + need.1);
                    prop_assert!(taken[at].0 <= 40 && taken[at].1 <= 100);
                }
            }
        }
    }
}
