//! Whatever befalls a process or the table, nobody waits for ever.

use crate::driver::H100;
use crate::generator::job;
use crate::program::{Call, Recipe};
use crate::scenarios::{hog, jobs, launch, scripted};
use crate::world::{Job, World};
use crate::{limit, ratio, share};
use gpufrac_policy::Priority;
use gpufrac_scheduler::*;

/// The part of the next `ns` for which each process's kernels did work.
fn measure(world: &mut World, ns: Ns) -> Vec<f64> {
    let before = world.machine.contexts.clone();
    world.run_for(ns);
    let pairs = world.machine.contexts.iter().zip(before);
    pairs.map(|(after, before)| ratio(after.work_ns - before.work_ns, ns)).collect()
}

fn started(jobs: &[Job]) -> World {
    let mut world = World::new(H100, jobs);
    world.run_for(SECOND / 2);
    world
}

#[test]
fn a_stopped_holder_costs_its_neighbour_one_lease() {
    for offset_ms in (0..100).step_by(3) {
        let mut world = started(&jobs(&[(share(0.5), hog()), (share(0.5), hog())]));
        world.run_for(offset_ms * MILLISECOND);
        world.set_stopped(0, true);
        let parts = measure(&mut world, SECOND);
        assert!(parts[0] + parts[1] > 0.935, "{offset_ms}: {parts:?}");
    }
}

#[test]
fn idle_time_is_lent_and_never_repaid() {
    let mut world = started(&jobs(&[(share(0.2), hog()), (share(0.8), hog())]));
    world.set_stopped(1, true);
    assert!(measure(&mut world, 10 * SECOND)[0] > 0.98);
    world.set_stopped(1, false);
    world.run_for(SECOND / 2);
    assert!((measure(&mut world, 2 * SECOND)[0] - 0.2).abs() < 0.02);
}

#[test]
fn a_subtenant_is_held_to_its_own_terms_and_counts_against_its_tenant() {
    let member = |id, entitlement, nested| Job { id, nested, ..job(0, Some(entitlement), hog()) };
    let less = |part| Some(Entitlement { priority: Priority::Low, ..share(part) });
    let capped = |part| Some(Entitlement { share: share(0.5).share, ..limit(part) });
    let (half, neighbour) = (share(0.5), || job(1, Some(share(0.5)), hog()));
    let cases: [(Vec<Job>, &[f64]); 7] = [
        (vec![member(2, half, capped(0.1))], &[0.1]),
        (vec![member(2, half, capped(0.1)), member(3, half, None)], &[0.1, 0.9]),
        (vec![member(2, limit(0.5), capped(0.1)), member(3, limit(0.5), None)], &[0.1, 0.4]),
        (vec![member(2, half, less(0.1))], &[1.0]),
        (vec![member(2, half, less(0.1)), member(3, half, None), neighbour()], &[0.1, 0.4, 0.5]),
        (
            vec![member(2, half, less(0.1)), member(3, half, less(0.3)), neighbour()],
            &[0.1, 0.3, 0.6],
        ),
        (
            vec![member(2, half, less(0.4)), member(3, half, less(0.4)), neighbour()],
            &[0.25, 0.25, 0.5],
        ),
    ];
    for (jobs, wanted) in cases {
        let parts = measure(&mut started(&jobs), 10 * SECOND);
        assert!(parts.iter().zip(wanted).all(|(got, it)| (got - it).abs() < 0.025), "{parts:?}");
    }
}

#[test]
fn a_process_gets_turns_though_a_light_sibling_uses_up_their_share() {
    let ours = |id, recipe| Job { id, ..job(0, Some(share(0.1)), recipe) };
    let light = ours(2, Recipe::launch_bound(50, 100));
    let mut world = started(&[light, ours(3, hog()), job(1, Some(share(0.9)), hog())]);
    world.run_for(SECOND);
    let parts = measure(&mut world, 3 * SECOND);
    let busy: f64 = parts.iter().sum();
    assert!(parts[1] / busy > 0.005 && parts[2] / busy > 0.8, "{parts:?}");
}

#[test]
fn an_observed_tenant_is_never_delayed() {
    let observed = Entitlement { is_enforced: false, ..limit(0.1) };
    assert!(measure(&mut started(&jobs(&[(observed, hog())])), SECOND)[0] > 0.99);
}

#[test]
fn a_persistent_kernel_stops_neither_its_neighbour_nor_its_own_launches_nor_its_sibling() {
    let persistent = Recipe { is_persistent: true, ..hog() };
    let mut world = started(&jobs(&[(share(0.5), persistent), (share(0.5), hog())]));
    let parts = measure(&mut world, 5 * SECOND);
    assert!(parts[0] > 0.9 && parts[1] > 0.455, "{parts:?}");

    let ours = |id, recipe| Job { id, ..job(0, Some(share(0.02)), recipe) };
    let mut world =
        started(&[ours(0, persistent), ours(1, hog()), job(1, Some(share(0.98)), hog())]);
    world.run_for(5 * SECOND);
    let parts = measure(&mut world, 5 * SECOND);
    assert!(parts[1] > 0.001 && parts[2] > 0.45, "{parts:?}");
}

#[test]
fn a_kernel_can_wait_for_a_launch_on_another_stream_however_late() {
    let meet = |stream| Call::Collective { stream, step: 0, ns: 100 * MICROSECOND };
    let finish =
        [Call::Record { stream: 0, event: 0 }, Call::Synchronise { event: 0, is_hooked: true }];
    for (between, min_part) in [(0, 0.2), (1, 0.15), (900, 0.01)] {
        let calls = [vec![meet(0)], vec![launch(0, 0, 100); between], vec![meet(1)], finish.into()];
        let jobs = [scripted(0, limit(0.3), 2, calls.concat()), job(1, Some(share(0.5)), hog())];
        let parts = measure(&mut started(&jobs), 30 * SECOND);
        assert!(parts[0] > min_part && parts[1] > 0.6, "{between}: {parts:?}");
    }
}

#[test]
fn shares_come_back_whatever_is_written_to_the_table() {
    for seed in 0..40 {
        let mut world =
            started(&jobs(&[(share(0.2), hog()), (share(0.5), hog()), (limit(0.3), hog())]));
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..200 {
            let word = &world.tables[0].words[random.usize(..2 + 3 * 9)];
            let flipped = word.get() ^ 1 << random.u32(..64);
            word.set(random.choice([0, u64::MAX, random.clone().u64(..), flipped]).unwrap());
            world.run_for(random.i64(0..2 * MILLISECOND));
        }
        world.run_for(SECOND);
        let parts = measure(&mut world, 3 * SECOND);
        for (part, due) in parts.iter().zip([0.2, 0.5, 0.3]) {
            assert!((part - due).abs() < 0.02, "{seed}: {parts:?}");
        }
    }
}
