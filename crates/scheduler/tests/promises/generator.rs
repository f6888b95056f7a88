//! Programs and mixes from a seed.

use crate::driver::{H100, Hardware};
use crate::judge::Mix;
use crate::program::{Lengths, MAX_LAG, Program, Recipe, Waiting};
use crate::world::Job;
use crate::{scale, share};
use fastrand::Rng;
use gpufrac_policy::{Priority, Share};
use gpufrac_scheduler::*;

/// Evenly on a logarithmic scale.
fn between(random: &mut Rng, min: Ns, max: Ns) -> Ns {
    scale(min, crate::ratio(max, min).powf(random.f64()))
}

fn one_in(random: &mut Rng, count: u32) -> bool {
    random.u32(..count) == 0
}

fn count(ns: Ns, each_ns: Ns, max: u32) -> u32 {
    (ns / each_ns).try_into().unwrap_or(max).clamp(1, max)
}

fn lengths(random: &mut Rng) -> Lengths {
    use Lengths::*;
    random.choice([Equal, Steady, Steady, DataDependent, HeavyTailed, ByShape]).unwrap()
}

fn waiting(random: &mut Rng, lag: usize) -> Waiting {
    if one_in(random, 4) { Waiting::Poll(lag) } else { Waiting::Synchronise(lag) }
}

/// Always has work queued. Its longer kernels stand for graphs too.
fn saturating(random: &mut Rng) -> Recipe {
    let lengths = lengths(random);
    let max_us = if matches!(lengths, Lengths::Equal) { 100_000 } else { 10_000 };
    let kernel_us = between(random, 30, max_us);
    let lag = random.usize(1..=MAX_LAG);
    Recipe {
        lengths,
        launches: count(between(random, 2000, 40_000), kernel_us, 400),
        waiting: if one_in(random, 4) { Waiting::Never } else { waiting(random, lag) },
        ..Recipe::hog(kernel_us)
    }
}

/// The host runs ahead of the GPU, and then pauses.
fn training(random: &mut Rng) -> Recipe {
    let (kernel_us, step_us) = (between(random, 30, 2000), between(random, 5000, 100_000));
    let lag = random.usize(..2);
    Recipe {
        lengths: lengths(random),
        gap_ns: scale(kernel_us * MICROSECOND, random.f64() * 0.8),
        waiting: waiting(random, lag),
        ..Recipe::requests(
            count(step_us, kernel_us, 800),
            kernel_us,
            scale(step_us, random.f64()) / 2,
        )
    }
}

/// Waits for each burst.
fn serving(random: &mut Rng) -> Recipe {
    let (launches, kernel_us) = (between(random, 1, 40), between(random, 30, 2000));
    let pause_us = if one_in(random, 3) { 0 } else { between(random, 50, 50_000) };
    Recipe {
        lengths: lengths(random),
        waiting: waiting(random, 0),
        ..Recipe::requests(launches.try_into().unwrap(), kernel_us, pause_us)
    }
}

/// The host is slower than the GPU.
fn launch_bound(random: &mut Rng) -> Recipe {
    let period_us = between(random, 60, 1000);
    Recipe {
        lengths: lengths(random),
        launches: count(between(random, 5000, 100_000), period_us, 800),
        waiting: if random.bool() { Waiting::Never } else { waiting(random, 0) },
        ..Recipe::launch_bound(scale(period_us, 0.05 + 0.6 * random.f64()), period_us)
    }
}

/// Uses under 1% of the GPU.
fn sparse(random: &mut Rng) -> Recipe {
    let (kernel_us, pause_us) = (between(random, 10, 500), between(random, 100_000, 500_000));
    Recipe { waiting: waiting(random, 0), ..Recipe::requests(1, kernel_us, pause_us) }
}

fn recipe(random: &mut Rng, kind: fn(&mut Rng) -> Recipe) -> Recipe {
    let mut recipe = kind(random);
    if recipe.pause_ns >= 100 * MILLISECOND {
        return recipe;
    }
    let several = |random: &mut Rng| if one_in(random, 5) { random.usize(2..=8) } else { 1 };
    (recipe.streams, recipe.threads) = (several(random), several(random));
    // A stream that could run seconds ahead of the others would leave speed undefined.
    if recipe.streams > 1 && recipe.waiting == Waiting::Never {
        recipe.waiting = Waiting::Synchronise(MAX_LAG);
    }
    let every = |random: &mut Rng| between(random, 1, 100).try_into().unwrap();
    if one_in(random, 4) {
        recipe.copies = Some((every(random), between(random, 5 * MICROSECOND, 2 * MILLISECOND)));
    }
    recipe.stream_waits = one_in(random, 5).then(|| every(random));
    recipe.warm_up_steps = if one_in(random, 6) { random.u32(1..=8) } else { 0 };
    // More of either would only repeat the same case more slowly.
    let parallel = Ns::try_from(recipe.streams.max(recipe.threads)).unwrap();
    if parallel > 1 && recipe.kernel_ns < 50 * MICROSECOND * parallel {
        (recipe.kernel_ns, recipe.gap_ns) = (recipe.kernel_ns * parallel, recipe.gap_ns * parallel);
    }
    recipe
}

pub fn job(tenant: usize, entitlement: Option<Entitlement>, recipe: Recipe) -> Job {
    Job {
        tenant,
        entitlement,
        program: Program::Made(recipe),
        gpu: 0,
        nested: None,
        id: tenant,
        arrives_ns: 0,
    }
}

/// Two jobs with a rank on each GPU.
fn collectives(random: &mut Rng) -> Vec<Job> {
    let launches = between(random, 1, 20).try_into().unwrap();
    let recipe = Recipe {
        has_collective: true,
        waiting: Waiting::Synchronise(random.usize(..3)),
        ..Recipe::requests(launches, between(random, 200, 2000), 100)
    };
    let ranks = [(0, 0), (0, 1), (1, 0), (1, 1)];
    let rank =
        |(tenant, gpu)| Job { gpu, ..job(tenant, Some(share([0.25, 0.75][tenant])), recipe) };
    ranks.map(rank).into()
}

pub fn mix(seed: u64) -> Mix {
    let random = &mut Rng::with_seed(seed);
    let hardware = match one_in(random, 4) {
        true => Hardware {
            slice_ns: between(random, MILLISECOND, 4 * MILLISECOND),
            switch_ns: between(random, 25 * MICROSECOND, 200 * MICROSECOND),
            ..H100
        },
        false => H100,
    };
    let mut mix = Mix { hardware, jobs: Vec::new(), exit: None, window_ns: 5 * SECOND };
    if one_in(random, 30) {
        mix.jobs = collectives(random);
        return mix;
    }
    let kinds: &[fn(&mut Rng) -> Recipe] = match random.u8(..8) {
        0 | 1 => &[saturating],
        _ => &[saturating, saturating, training, training, serving, serving, launch_bound, sparse],
    };
    let tenants = *random.choice(&[1, 2, 2, 2, 2, 3, 3, 3, 4]).unwrap();
    let weights: Vec<_> = (0..tenants).map(|_| 1.0 + 8.0 * random.f64()).collect();
    let total =
        weights.iter().sum::<f64>() * if one_in(random, 4) { 1.0 + random.f64() } else { 1.0 };
    for (tenant, weight) in weights.iter().enumerate() {
        let mut entitlement = share(weight / total);
        if tenants == 1 || one_in(random, 6) {
            let limit = Share::ratio(random.u64(5..90), 100);
            (entitlement.limit, entitlement.share) = (Some(limit), entitlement.share.min(limit));
        }
        if one_in(random, 12) {
            entitlement.priority = if random.bool() { Priority::High } else { Priority::Low };
        }
        let kind = *random.choice(kinds).unwrap();
        let job = job(tenant, Some(entitlement), recipe(random, kind));
        let copies = if one_in(random, 12) { random.usize(2..=3) } else { 1 };
        mix.jobs.extend((0..copies).map(|copy| Job { id: 10 * copy + tenant, ..job.clone() }));
    }
    if one_in(random, if tenants == 1 { 2 } else { 16 }) {
        let kind = *random.choice(kinds).unwrap();
        mix.jobs.push(job(tenants, None, recipe(random, kind)));
    }
    if tenants > 1 && one_in(random, 3) {
        let arrives_ns = between(random, 300 * MILLISECOND, SECOND);
        mix.jobs
            .iter_mut()
            .filter(|job| job.tenant == 0)
            .for_each(|job| job.arrives_ns = arrives_ns);
    }
    if tenants > 2 && one_in(random, 4) {
        mix.exit = Some((1, between(random, 50 * MILLISECOND, 200 * MILLISECOND)));
    }
    mix
}
