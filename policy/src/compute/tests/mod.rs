//! The scheduler's promises, on a virtual clock.

mod garbage;
mod world;

use super::{MICROSECOND, MILLISECOND, SECOND, Terms};
use crate::{Priority, Share};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use world::{Driver, Load, World};

const H100: Driver = Driver { slice_ns: 2090 * MICROSECOND, switch_ns: 150 * MICROSECOND };
const HOG: Load = hog(1000);

const fn hog(kernel_us: u64) -> Load {
    Load::Hog { kernel_ns: kernel_us * MICROSECOND, is_varied: false }
}

fn bound(kernel_us: u64, period_us: u64) -> Load {
    Load::LaunchBound { kernel_ns: kernel_us * MICROSECOND, period_ns: period_us * MICROSECOND }
}

fn requests(kernels: u32, kernel_us: u64, think_us: u64) -> Load {
    Load::Requests { kernels, kernel_ns: kernel_us * MICROSECOND, think_ns: think_us * MICROSECOND }
}

fn share(percent: u64) -> Terms {
    Terms {
        share: Share::ratio(percent, 100),
        limit: None,
        priority: Priority::Normal,
        is_enforced: true,
    }
}

fn limit(percent: u64) -> Terms {
    Terms { limit: Some(Share::ratio(percent, 100)), ..share(percent) }
}

/// One tenant for each program, past their start.
fn world(driver: Driver, programs: &[(Terms, Load)]) -> World {
    let programs: Vec<_> =
        programs.iter().enumerate().map(|(tenant, &(terms, load))| (tenant, terms, load)).collect();
    let mut world = World::new(driver, &programs);
    world.run(SECOND / 2);
    world
}

#[track_caller]
fn assert_near(received: &[f64], promised: &[f64], points: f64) {
    let is_near =
        received.iter().zip(promised).all(|(got, due)| (got - due).abs() <= points / 100.0);
    assert!(is_near, "{received:?} is not within {points} points of {promised:?}");
}

fn split(parts: &[f64]) -> Vec<f64> {
    parts.iter().map(|part| part / parts.iter().sum::<f64>()).collect()
}

#[test]
fn hogs_get_their_shares_whatever_their_kernels_and_the_driver() {
    let varied = Load::Hog { kernel_ns: MILLISECOND, is_varied: true };
    for (slice_us, switch_us) in [(1000, 200), (2090, 150), (4000, 30)] {
        for [a, b, c] in [[HOG; 3], [hog(20_000), hog(100), hog(2500)], [varied; 3]] {
            let driver =
                Driver { slice_ns: slice_us * MICROSECOND, switch_ns: switch_us * MICROSECOND };
            let parts =
                world(driver, &[(share(20), a), (share(50), b), (share(30), c)]).run(5 * SECOND);
            assert_near(&split(&parts), &[0.2, 0.5, 0.3], 0.5);
            assert!(parts.iter().sum::<f64>() > 0.98, "{parts:?}");
        }
    }
}

#[test]
fn a_limit_holds_alone_and_beside_a_hog() {
    for load in [HOG, hog(20_000), hog(100), requests(1, 100, 0), bound(60, 100)] {
        assert_near(&world(H100, &[(limit(30), load)]).run(5 * SECOND), &[0.3], 0.5);
    }
    assert_near(
        &world(H100, &[(limit(30), HOG), (share(10), HOG)]).run(5 * SECOND),
        &[0.3, 0.69],
        1.0,
    );
}

#[test]
fn idle_time_is_lent_and_never_owed() {
    let mut world = world(H100, &[(share(20), HOG), (share(80), HOG)]);
    world.processes[1].is_stopped = true;
    assert!(world.run(5 * SECOND)[0] > 0.98);
    world.processes[1].is_stopped = false;
    assert_near(&world.run(2 * SECOND), &[0.2, 0.8], 2.0);
}

#[test]
fn a_stopped_holder_costs_its_neighbour_one_lease() {
    for offset_ms in 0..40 {
        let mut world = world(H100, &[(share(50), HOG), (share(50), HOG)]);
        world.run(offset_ms * MILLISECOND);
        world.processes[0].is_stopped = true;
        world.run(300 * MILLISECOND);
        assert!(world.longest_idle_ns <= 60 * MILLISECOND, "{}", world.longest_idle_ns);
    }
}

#[test]
fn a_tenant_that_waits_for_each_kernel_keeps_its_share_of_its_speed() {
    let alone = world(H100, &[(share(50), requests(1, 100, 0))]).run(SECOND)[0];
    let parts = world(H100, &[(share(50), requests(1, 100, 0)), (share(50), HOG)]).run(5 * SECOND);
    assert_near(&[parts[0] / alone, parts[1]], &[0.5, 0.5], 1.5);
}

#[test]
fn launch_bound_tenants_that_fit_never_wait() {
    let programs = [(share(10), bound(30, 100)), (share(90), bound(30, 100))];
    assert_near(&world(H100, &programs).run(SECOND), &[0.3, 0.3], 0.1);
    assert_near(&world(H100, &[programs[1], (share(10), HOG)]).run(SECOND), &[0.3, 0.61], 1.0);
}

#[test]
fn a_launch_bound_tenant_cannot_take_a_hogs_share() {
    let parts = world(H100, &[(share(10), bound(30, 100)), (share(90), HOG)]).run(5 * SECOND);
    assert!((0.099..0.105).contains(&parts[0]) && parts[1] > 0.82, "{parts:?}");
}

#[test]
fn a_high_priority_request_waits_only_for_work_in_flight() {
    let high = Terms { priority: Priority::High, ..share(40) };
    let mut world =
        world(H100, &[(high, requests(5, 1000, 40_000)), (share(30), HOG), (share(30), HOG)]);
    let parts = world.run(10 * SECOND);
    assert!(world.processes[0].latencies_ns.iter().all(|&latency| latency < 7500 * MICROSECOND));
    assert!(parts.iter().sum::<f64>() > 0.95, "{parts:?}");
}

#[test]
fn priority_decides_who_borrows_but_takes_no_share() {
    let with = |priority| Terms { priority, ..share(20) };
    assert_near(
        &world(H100, &[(with(Priority::Low), HOG), (share(20), HOG)]).run(5 * SECOND),
        &[0.2, 0.795],
        1.0,
    );
    assert_near(
        &world(H100, &[(with(Priority::High), HOG), (share(80), HOG)]).run(5 * SECOND),
        &[0.2, 0.795],
        1.0,
    );
}

#[test]
fn more_processes_get_a_tenant_no_more() {
    let programs = [[(0, share(50), HOG); 8].as_slice(), &[(1, share(50), HOG)]].concat();
    let mut world = World::new(H100, &programs);
    world.run(SECOND);
    let parts = split(&world.run(5 * SECOND));
    assert_near(&parts, &[[0.0625; 8].as_slice(), &[0.5]].concat(), 0.5);
}

#[test]
fn more_processes_get_a_tenant_on_several_gpus_no_more() {
    for (count, percent) in [(1, 10), (4, 10), (4, 30), (8, 20), (4, 70)] {
        let mut programs = vec![(0, share(percent), HOG); count];
        programs.push((1, share(100 - percent), HOG));
        let mut world = World::new(H100, &programs);
        world.processes[..count].iter_mut().for_each(|process| process.spans_gpus = true);
        world.run(SECOND);
        let parts = split(&world.run(5 * SECOND));
        assert_near(&parts[count..], &[1.0 - percent as f64 / 100.0], 3.0);
    }
}

#[test]
fn thirty_two_tenants_each_get_theirs() {
    let terms = Terms { share: Share::ratio(1, 32), ..share(0) };
    let parts = world(H100, &[(terms, HOG); 32]).run(5 * SECOND);
    assert_near(&split(&parts), &[1.0 / 32.0; 32], 0.3);
    assert!(parts.iter().sum::<f64>() > 0.96, "{parts:?}");
}

#[test]
fn kernels_too_long_for_a_turn_are_still_shared() {
    for &priority in Priority::ALL {
        for (kernel_ms, percent) in [(200, 2), (200, 20), (200, 80), (1000, 20)] {
            let long = (Terms { priority, ..share(percent) }, hog(kernel_ms * 1000));
            let parts = world(H100, &[long, (share(100 - percent), HOG)]).run(40 * SECOND);
            assert_near(&split(&parts), &[percent as f64 / 100.0], 2.5);
        }
    }
}

#[test]
fn a_process_that_takes_no_turns_does_not_starve_its_siblings() {
    let persistent = hog(u64::from(u32::MAX));
    let free = [(bound(30, 100), false), (hog(200_000), false), (HOG, true), (persistent, false)];
    for (load, spans_gpus) in free {
        for percent in [2, 20] {
            let (ours, theirs) = (share(percent), share(100 - percent));
            let waiting = [(0, ours, HOG), (0, ours, HOG), (0, ours, requests(1, 100, 0))];
            let programs = [[(1, theirs, HOG), (0, ours, load)].as_slice(), &waiting].concat();
            let mut world = World::new(H100, &programs);
            world.processes[1].spans_gpus = spans_gpus;
            world.run(5 * SECOND);
            let parts = world.run(20 * SECOND);
            assert!(parts.iter().all(|&part| part > 0.0), "{parts:?} beside {load:?}");
            // What a persistent kernel leaves is the most that the neighbour can have.
            let left = if load == persistent { 0.5 } else { theirs.share.as_f64() };
            assert_near(&split(&parts), &[left], 1.5);
        }
    }
}

#[test]
fn an_observed_tenant_is_never_delayed() {
    let observed = Terms { is_enforced: false, ..limit(10) };
    assert!(world(H100, &[(observed, HOG)]).run(SECOND)[0] > 0.999);
}

fn any_load() -> impl Strategy<Value = Load> {
    prop_oneof![
        (10u64..2000).prop_map(|tens| hog(tens * 10)),
        Just(Load::Hog { kernel_ns: MILLISECOND, is_varied: true }),
        (1u64..4, 1u64..4).prop_map(|(kernel, period)| bound(kernel * 20, period * 200)),
        (1u32..6, 10u64..200, prop_oneof![Just(0), 0u64..40_000])
            .prop_map(|(kernels, tens, think_us)| requests(kernels, tens * 10, think_us)),
    ]
}

/// Shares that total 1. The first tenant is an unlimited hog, so someone is always eligible.
fn any_mix() -> impl Strategy<Value = Vec<(Terms, Load)>> {
    let limit_percent = proptest::option::weighted(0.25, 5u64..60);
    let tenant = (1u64..10, limit_percent, proptest::sample::select(Priority::ALL), any_load());
    proptest::collection::vec(tenant, 2..6).prop_map(|mut tenants| {
        (tenants[0].1, tenants[0].3) = (None, HOG);
        let total = tenants.iter().map(|tenant| tenant.0).sum();
        let program = |(weight, percent, priority, load): (u64, Option<u64>, _, _)| {
            let limit = percent.map(|percent| Share::ratio(percent, 100));
            let share = Share::ratio(weight, total).min(limit.unwrap_or(Share::WHOLE));
            (Terms { share, limit, priority, is_enforced: true }, load)
        };
        tenants.into_iter().map(program).collect()
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(1), max_shrink_iters: 20, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn random_mixes_keep_every_promise(programs in any_mix(), slice_ms in 1u64..=4, switch_tens in 3u64..=20) {
        let driver = Driver { slice_ns: slice_ms * MILLISECOND, switch_ns: switch_tens * 10 * MICROSECOND };
        let mut world = world(driver, &programs);
        let parts = world.run(10 * SECOND);
        let switching = 1.0 - parts.iter().sum::<f64>();
        for (&(terms, load), &part) in programs.iter().zip(&parts) {
            prop_assert!(part <= terms.limit.map_or(1.0, |limit| limit.as_f64() + 0.01), "a limit was passed: {parts:?}");
            prop_assert!(part > 0.001, "a tenant starved: {parts:?}");
            let busy_when_held = match load {
                Load::Hog { .. } => 1.0,
                Load::Requests { think_ns: 0, .. } => 0.9,
                _ => continue,
            };
            let due = terms.share.as_f64() * busy_when_held * (1.0 - 2.0 * switching);
            prop_assert!(part > due - 0.015, "a guarantee was missed: {parts:?}, {switching} switching");
        }
        prop_assert!(world.longest_idle_ns < MILLISECOND, "idle for {} ns", world.longest_idle_ns);
    }
}
