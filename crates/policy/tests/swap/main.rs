//! The swap policy's promises, on a virtual clock and at a real card's rates.

mod world;

use gpufrac_policy::swap::*;
use world::*;

const MINUTE: Ms = 60 * SECOND;
const HOUR: Ms = 60 * MINUTE;

fn parts_of_time(world: &World) -> Vec<f64> {
    world.running.iter().map(|it| it.gpu_time / world.now as f64).collect()
}

#[track_caller]
fn assert_swaps_take_under_a_tenth(world: &World) {
    assert!(world.swapping * 10 <= world.now, "{} ms of {}", world.swapping, world.now);
}

#[test]
fn tenants_that_fit_together_are_never_swapped() {
    let programs = [Program::busy(16, 50), Program::swappable(5, 10, SECOND, MINUTE)];
    assert_eq!(World::new(&programs).run_until(5 * MINUTE).swapping, 0);
}

#[test]
fn busy_tenants_that_do_not_fit_take_turns_by_share() {
    for shares in [&[50, 50][..], &[30, 70], &[90, 10], &[20, 50, 30]] {
        let programs: Vec<_> =
            shares.iter().zip([16, 12, 14]).map(|(&it, gib)| Program::busy(gib, it)).collect();
        let mut world = World::new(&programs);
        assert_swaps_take_under_a_tenth(world.run_until(2 * HOUR));
        let parts = parts_of_time(&world);
        let busy: f64 = parts.iter().sum();
        assert!(busy > 0.89, "{shares:?}: {parts:?}");
        for (part, &share) in parts.iter().zip(shares) {
            assert!((part / busy * 100.0 - share as f64).abs() < 2.0, "{shares:?}: {parts:?}");
        }
    }
}

#[test]
fn two_that_fit_together_have_one_turn_of_both_their_shares() {
    let mut world =
        World::new(&[Program::busy(10, 20), Program::busy(10, 30), Program::busy(20, 50)]);
    assert_swaps_take_under_a_tenth(world.run_until(2 * HOUR));
    let parts = parts_of_time(&world);
    let busy: f64 = parts.iter().sum();
    for (part, share) in parts.iter().zip([0.2, 0.3, 0.5]) {
        assert!((part / busy - share).abs() < 0.05, "{parts:?}");
    }
}

#[test]
fn a_job_that_pauses_for_its_data_is_not_swapped_at_every_pause() {
    let job = |size| Program::swappable(size, 50, 300, 400);
    let mut world = World::new(&[job(16), job(12)]);
    assert_swaps_take_under_a_tenth(world.run_until(HOUR));
}

#[test]
fn a_request_waits_only_for_the_copies_when_the_others_are_idle() {
    let server =
        |size, starts_at| Program { starts_at, ..Program::swappable(size, 30, SECOND, 3 * MINUTE) };
    let mut world = World::new(&[server(16, 0), server(12, MINUTE), server(5, 2 * MINUTE)]);
    world.run_until(HOUR);
    let copies = Speed::default().round_trip(gib(16));
    for server in &world.running {
        assert!(server.longest_wait <= copies, "{server:?}");
    }
    assert!(world.running[0].swap_outs > 10);
}

#[test]
fn a_job_that_has_had_its_turn_makes_way_for_a_request_at_once() {
    let chat =
        Program { starts_at: 10 * MINUTE, ..Program::swappable(12, 50, SECOND, 10 * MINUTE) };
    let mut world = World::new(&[Program::busy(16, 50), chat]);
    let longest_wait = world.run_until(HOUR).running[1].longest_wait;
    assert!(longest_wait <= Speed::default().round_trip(gib(16)), "{longest_wait}");
}

#[test]
fn a_fixed_tenant_ends_any_turn_and_is_never_swapped() {
    let mut world = World::new(&[Program::busy(20, 50), Program::fixed(8, 10 * SECOND)]);
    let fixed = &world.run_until(5 * MINUTE).running[1];
    assert_eq!((fixed.process.held, fixed.swap_outs, fixed.refusals), (gib(8), 0, 0));
    assert!(fixed.longest_wait < 8 * SECOND, "{fixed:?}");
}

#[test]
fn room_that_no_swap_can_make_is_refused_and_nobody_is_moved_for_it() {
    let late = Program { starts_at: 10 * SECOND, ..Program::busy(12, 30) };
    let mut world = World::new(&[Program::busy(16, 30), late]);
    world.running[0].process.status.obstacle = Some(Obstacle::ManagedMemory);
    assert_eq!((world.run_until(MINUTE).running[1].refusals, world.swapping), (1, 0));
}

fn generated(seed: u64) -> Vec<Program> {
    let mut random = fastrand::Rng::with_seed(seed);
    let count = random.u64(2..7);
    let mut program = || {
        let (size, percent) = (random.u64(1..=20), random.u64(5..=100 / count));
        let mut time = || STEP << random.u32(0..14);
        let (work, pause, starts_at) = (time(), time(), time());
        let program = Program { starts_at, ..Program::swappable(size, percent, work, pause) };
        if random.bool() { program } else { Program { work: Ms::MAX, ..program } }
    };
    let programs = (0..count).map(|_| program());
    programs.chain(seed.is_multiple_of(3).then(|| Program::fixed(3, 2 * MINUTE))).collect()
}

fn check_seeds(seeds: std::ops::Range<u64>) {
    for seed in seeds {
        let programs = generated(seed);
        let mut world = World::new(&programs);
        let halfway: Vec<_> = world.run_until(HOUR).running.iter().map(|it| it.gpu_time).collect();
        world.run_until(2 * HOUR);
        for (running, earlier) in world.running.iter().zip(halfway) {
            assert!(running.gpu_time > earlier, "seed {seed}: one has starved: {running:?}");
            assert_eq!(
                (running.refusals, running.process.held),
                (0, running.program.size),
                "seed {seed}"
            );
            assert!(running.program.limits.is_swappable() || running.swap_outs == 0, "seed {seed}");
        }
        if programs.iter().all(|it| it.work == Ms::MAX || !it.limits.is_swappable()) {
            assert!(world.swapping * 10 <= world.now, "seed {seed}: {} ms", world.swapping);
        }
    }
}

#[test]
fn in_generated_mixes_nobody_starves_and_the_card_is_never_overfull() {
    check_seeds(0..3);
}

#[test]
#[ignore = "takes half a minute"]
fn nor_in_many_more() {
    check_seeds(3..40);
}
