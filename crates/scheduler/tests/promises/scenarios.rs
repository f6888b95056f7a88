//! Mixes that each stand for one kind of program, and what each must get.

use crate::driver::{H100, Hardware};
use crate::generator::job;
use crate::judge::{Mix, Outcome};
use crate::program::{Call, Lengths, Program, Recipe, Waiting};
use crate::promises::figures;
use crate::world::Job;
use crate::{limit, share};
use gpufrac_policy::Priority;
use gpufrac_scheduler::*;

pub fn hog() -> Recipe {
    Recipe::hog(1000)
}

fn varied() -> Recipe {
    Recipe { lengths: Lengths::DataDependent, ..Recipe::hog(1600) }
}

fn polling(recipe: Recipe, lag: usize) -> Recipe {
    Recipe { waiting: Waiting::Poll(lag), ..recipe }
}

/// One tenant for each program.
pub fn jobs(programs: &[(Entitlement, Recipe)]) -> Vec<Job> {
    let job = |(tenant, &(entitlement, recipe))| job(tenant, Some(entitlement), recipe);
    programs.iter().enumerate().map(job).collect()
}

pub fn mix(jobs: Vec<Job>) -> Mix {
    Mix { hardware: H100, jobs, exit: None, window_ns: 5 * SECOND }
}

/// Fails if any promise that the driver allows is missed.
#[track_caller]
pub fn kept(mix: Mix) -> Vec<Outcome> {
    let outcomes = mix.judge();
    for figure in figures(&mix, &outcomes) {
        assert!(figure.is_kept(), "{figure:?}\n{:?}\n{outcomes:?}", mix.jobs);
    }
    outcomes
}

#[track_caller]
fn run(programs: &[(Entitlement, Recipe)]) -> Vec<Outcome> {
    kept(mix(jobs(programs)))
}

fn busy(outcomes: &[Outcome]) -> f64 {
    outcomes.iter().map(|outcome| outcome.busy).sum()
}

#[test]
fn hogs_get_their_shares_whatever_their_kernels_and_the_driver() {
    let unlike = [20_000, 20, 2000].map(Recipe::hog);
    for (slice_us, switch_us) in [(1000, 200), (2090, 150), (4000, 25)] {
        let (slice_ns, switch_ns) = (slice_us * MICROSECOND, switch_us * MICROSECOND);
        for [a, b, c] in [[hog(); 3], unlike, [varied(); 3], [Recipe::hog(60_000); 3]] {
            let jobs = jobs(&[(share(0.2), a), (share(0.5), b), (share(0.3), c)]);
            let outcomes =
                kept(Mix { hardware: Hardware { slice_ns, switch_ns, ..H100 }, ..mix(jobs) });
            assert!(busy(&outcomes) > 0.98, "{outcomes:?}");
        }
    }
}

#[test]
fn shares_are_weights_however_small() {
    run(&[(share(0.001), hog()), (share(0.004), hog())]);
}

#[test]
fn more_streams_threads_or_processes_get_a_tenant_no_more_and_no_less() {
    let threads =
        Recipe { threads: 8, lengths: Lengths::HeavyTailed, ..Recipe::requests(20, 200, 0) };
    for many in [Recipe { streams: 8, launches: 32, ..hog() }, threads] {
        run(&[(share(0.5), many), (share(0.5), hog())]);
    }
    let process = |id| Job { id, ..job(usize::from(id == 8), Some(share(0.5)), hog()) };
    let outcomes = kept(mix((0..9).map(process).collect()));
    assert!((outcomes[0].busy - outcomes[1].busy).abs() < 0.02, "{outcomes:?}");
}

#[test]
fn thirty_two_tenants_each_get_theirs() {
    let programs: Vec<_> =
        [1.0, 3.0].repeat(16).iter().map(|it| (share(it / 64.0), hog())).collect();
    let outcomes = mix(jobs(&programs)).judge();
    for (outcome, (entitlement, _)) in outcomes.iter().zip(programs) {
        assert!(
            (outcome.busy / busy(&outcomes) / entitlement.share.as_f64() - 1.0).abs() < 0.1,
            "{outcome:?}"
        );
    }
    assert!(busy(&outcomes) > 0.96);
}

#[test]
fn every_way_of_waiting_keeps_its_share_of_its_speed() {
    let each = Recipe::requests(1, 100, 0);
    let pipelined = Recipe::requests(2, 1000, 0);
    let programs = [
        (0.5, each),
        (0.5, Recipe::requests(1, 100, 400)),
        (0.8, polling(Recipe::requests(1, 500, 0), 0)),
        (0.7, polling(Recipe::requests(10, 50, 300), 0)),
        (0.5, polling(Recipe::requests(3, 50, 0), 0)),
        (0.7, polling(pipelined, 2)),
        (0.8, Recipe { waiting: Waiting::Synchronise(2), ..Recipe::requests(1, 350, 100) }),
    ];
    for (part, recipe) in programs {
        run(&[(share(part), recipe), (share(1.0 - part), hog())]);
    }
}

#[test]
fn a_tenant_that_waits_for_each_kernel_borrows_idle_time_too() {
    let outcomes = run(&[(share(0.2), Recipe::requests(1, 100, 0)), (share(0.2), hog())]);
    assert!(outcomes[0].speed > 0.47, "{outcomes:?}");
}

#[test]
fn a_host_that_runs_ahead_and_then_pauses_keeps_its_share() {
    let step =
        Recipe { gap_ns: 20_000, lengths: Lengths::Steady, ..Recipe::requests(300, 100, 25_000) };
    let training = Recipe { waiting: Waiting::Synchronise(1), ..step };
    run(&[(share(0.8), training), (share(0.2), hog())]);
    run(&[(share(0.5), training), (share(0.5), Recipe::requests(1, 10, 500_000))]);
}

#[test]
fn copies_and_stream_waits_neither_lose_a_share_nor_beat_it() {
    let burst = Recipe::requests(200, 50, 0);
    let never = Recipe { waiting: Waiting::Never, ..Recipe::launch_bound(40, 112) };
    run(&[(share(0.8), Recipe { copies: Some((10, 21_000)), ..burst }), (share(0.2), hog())]);
    run(&[(share(0.4), Recipe { copies: Some((1, 150_000)), ..never }), (share(0.6), hog())]);
    let waits = Recipe { stream_waits: Some(1), lengths: Lengths::HeavyTailed, ..burst };
    run(&[(share(0.2), waits), (share(0.8), hog())]);
    let outcomes =
        run(&[(share(0.5), Recipe { copies: Some((1, 5_000_000)), ..hog() }), (share(0.5), hog())]);
    assert!(busy(&outcomes) > 0.95, "the GPU was held through the copies: {outcomes:?}");
}

#[test]
fn tenants_that_fit_beside_each_other_are_left_alone() {
    let bound = Recipe::launch_bound(28, 100);
    let phases = [Recipe::requests(10, 1000, 15_000), Recipe::requests(14, 500, 10_000)];
    let mixes = [
        [(share(0.1), bound), (share(0.9), bound)],
        [(share(0.5), bound), (share(0.5), hog())],
        [(share(0.8), Recipe::launch_bound(70, 820)), (share(0.2), hog())],
        [(share(0.5), phases[0]), (share(0.5), phases[1])],
        [(share(0.5), phases[0]), (share(0.5), hog())],
        [(share(0.5), Recipe::requests(1, 50_000, 150_000)), (share(0.5), Recipe::hog(30_000))],
    ];
    for programs in mixes {
        let outcomes = run(&programs);
        assert!(outcomes[0].speed > 0.97 * outcomes[0].bare_speed, "{outcomes:?}");
    }
}

#[test]
fn a_launch_bound_tenant_pays_for_the_switches_that_it_causes() {
    run(&[(share(0.1), Recipe::launch_bound(5, 100)), (share(0.9), hog())]);
    run(&[(share(0.1), Recipe::launch_bound(28, 100)), (share(0.9), hog())]);
    run(&[(share(0.2), Recipe::launch_bound(10, 100)), (share(0.8), Recipe::requests(1, 100, 0))]);
}

#[test]
fn kernels_of_a_second_do_not_escape_a_small_share() {
    for (priority, neighbour) in [
        (Priority::Normal, Recipe::requests(20, 1000, 0)),
        (Priority::High, hog()),
        (Priority::Low, hog()),
        (Priority::Normal, Recipe::requests(1, 1000, 1000)),
    ] {
        let long = (Entitlement { priority, ..share(0.05) }, Recipe::hog(1_000_000));
        let outcomes =
            Mix { window_ns: 60 * SECOND, ..mix(jobs(&[long, (share(0.95), neighbour)])) }.judge();
        assert!(outcomes[1].speed > 0.9 && outcomes[0].speed > 0.03, "{priority:?}: {outcomes:?}");
    }
}

#[test]
fn a_small_share_holds_with_kernels_too_long_for_a_turn() {
    for priority in [Priority::Low, Priority::High] {
        let long = (Entitlement { priority, ..share(0.1) }, Recipe::hog(200_000));
        let outcomes =
            Mix { window_ns: 8 * SECOND, ..mix(jobs(&[long, (share(0.9), hog())])) }.judge();
        let part = outcomes[0].busy / busy(&outcomes);
        assert!((part - 0.1).abs() < 0.03, "{priority:?}: {outcomes:?}");
    }
}

#[test]
fn a_newcomer_has_its_share_whatever_was_queued() {
    for lengths in [Lengths::Equal, Lengths::DataDependent, Lengths::ByShape] {
        let deep = Recipe { waiting: Waiting::Never, lengths, ..Recipe::hog(4000) };
        for (id, arrives_ns) in (0..6).zip([20, 500].repeat(3)) {
            let mut jobs = jobs(&[(share(0.8), hog()), (share(0.2), deep)]);
            (jobs[0].arrives_ns, jobs[1].id) = (arrives_ns * MILLISECOND, id);
            let outcomes = mix(jobs).judge();
            assert!(outcomes[0].early_busy > 0.7, "{lengths:?} {id}: {outcomes:?}");
        }
    }
}

#[test]
fn priority_decides_who_goes_first_and_who_borrows_but_takes_no_share() {
    let with = |priority, part| Entitlement { priority, ..share(part) };
    let server = (with(Priority::High, 0.4), Recipe::requests(10, 500, 20_000));
    let outcomes = run(&[server, (share(0.3), hog()), (share(0.3), hog())]);
    assert!(outcomes[0].speed > 0.94 && busy(&outcomes) > 0.95, "{outcomes:?}");
    let outcomes = run(&[(with(Priority::Low, 0.2), hog()), (share(0.2), hog())]);
    assert!(outcomes[1].busy > 0.78, "{outcomes:?}");
    let short = Recipe { lengths: Lengths::HeavyTailed, ..Recipe::hog(35) };
    run(&[(with(Priority::High, 0.6), hog()), (share(0.4), short)]);
    let copying = Recipe { copies: Some((3, 170_000)), ..Recipe::requests(3, 36, 0) };
    // The hog pays for some of the switches that each request causes, and misses 0.95 of its share.
    let outcomes = mix(jobs(&[(with(Priority::High, 0.5), copying), (share(0.5), hog())])).judge();
    assert!(outcomes[0].speed > 0.475 && outcomes[1].speed > 0.45, "{outcomes:?}");
}

#[test]
fn a_limit_holds_and_is_reached_whatever_the_program() {
    let bound = Recipe::launch_bound(60, 100);
    let programs = [
        hog(),
        Recipe::hog(20_000),
        Recipe::hog(20),
        varied(),
        Recipe::requests(1, 100, 0),
        polling(Recipe::requests(1, 100, 0), 0),
        bound,
        Recipe { lengths: Lengths::HeavyTailed, ..bound },
        Recipe { streams: 8, launches: 32, ..hog() },
        Recipe { threads: 5, stream_waits: Some(1), ..Recipe::hog(8000) },
        Recipe { copies: Some((6, 90_000)), lengths: Lengths::DataDependent, ..Recipe::hog(80) },
        Recipe {
            warm_up_steps: 8,
            lengths: Lengths::DataDependent,
            ..Recipe::requests(1, 10_000, 0)
        },
    ];
    for recipe in programs {
        let outcomes = run(&[(limit(0.3), recipe)]);
        assert!((outcomes[0].busy - 0.3).abs() < 0.006, "{recipe:?}: {outcomes:?}");
    }
    run(&[(limit(0.3), hog()), (share(0.1), hog())]);
    run(&[(limit(0.7), hog()), (share(0.3), hog())]);
    run(&[
        (limit(0.36), Recipe::hog(150)),
        (share(0.5), Recipe { waiting: Waiting::Never, ..varied() }),
    ]);
}

#[test]
fn a_program_under_its_limit_keeps_its_speed() {
    let copying = Recipe { copies: Some((1, 5_000_000)), ..hog() };
    let overlapping = Recipe { streams: 2, stream_waits: Some(1), ..copying };
    for recipe in
        [Recipe::launch_bound(20, 104), Recipe::requests(1, 2000, 8000), copying, overlapping]
    {
        let outcomes = run(&[(limit(0.5), recipe)]);
        assert!(outcomes[0].speed > 0.99, "{recipe:?}: {outcomes:?}");
    }
}

#[test]
fn an_unmanaged_neighbours_slices_are_not_billed() {
    for recipe in [Recipe::hog(5000), Recipe::hog(20), varied()] {
        kept(mix(vec![job(0, Some(limit(0.3)), recipe), job(1, None, hog())]));
    }
}

#[test]
fn a_driver_that_queues_probes_behind_kernels_opens_no_way_past_a_limit_or_a_share() {
    let hardware = Hardware { has_one_queue: true, ..H100 };
    for recipe in [Recipe::hog(5000), Recipe::hog(20), varied()] {
        let jobs =
            vec![job(0, Some(limit(0.3)), recipe), job(1, None, Recipe::launch_bound(20, 500))];
        let outcomes = Mix { hardware, ..mix(jobs) }.judge();
        assert!((0.2..0.305).contains(&outcomes[0].busy), "{outcomes:?}");
        let light = (share(0.1), Recipe::requests(1, 50, 5000));
        kept(Mix {
            hardware,
            ..mix(self::jobs(&[(share(0.2), recipe), (share(0.7), hog()), light]))
        });
    }
}

/// A process that makes `calls` over and over.
pub fn scripted(tenant: usize, entitlement: Entitlement, streams: usize, calls: Vec<Call>) -> Job {
    Job {
        program: Program::Replayed { calls: calls.into(), streams },
        ..job(tenant, Some(entitlement), hog())
    }
}

pub fn launch(stream: usize, function: usize, us: Ns) -> Call {
    Call::Launch { stream, function, blocks: 1, ns: us * MICROSECOND }
}

#[test]
fn kernels_that_grow_fifty_times_in_a_deep_queue_are_soon_held_back() {
    let calls = [vec![launch(0, 0, 20); 20_000], vec![launch(0, 0, 1000); 20_000]].concat();
    let outcomes = mix(vec![scripted(0, limit(0.3), 1, calls)]).judge();
    assert!(outcomes[0].excess_ns < 250 * MILLISECOND && outcomes[0].busy < 0.305, "{outcomes:?}");
}

#[test]
fn kernels_that_grow_a_hundred_times_are_paid_for() {
    let calls = [vec![launch(0, 0, 20); 6000], vec![launch(0, 0, 2000); 20_000]].concat();
    let outcomes =
        Mix { window_ns: 3 * SECOND, ..mix(vec![scripted(0, limit(0.3), 1, calls)]) }.judge();
    assert!((outcomes[0].busy - 0.3).abs() < 0.05, "{outcomes:?}");
}

#[test]
fn huge_short_grids_and_single_long_blocks_get_equal_time() {
    let tenant = |tenant, blocks, ns| {
        scripted(tenant, share(0.5), 1, vec![Call::Launch { stream: 0, function: 0, blocks, ns }])
    };
    let outcomes =
        mix(vec![tenant(0, 65536, 10 * MICROSECOND), tenant(1, 1, 10 * MILLISECOND)]).judge();
    assert!((outcomes[0].busy / busy(&outcomes) - 0.5).abs() < 0.02, "{outcomes:?}");
}

#[test]
fn grids_that_grow_are_expected_to_take_longer() {
    let size =
        |step: u32| Call::Launch { stream: 0, function: 0, blocks: 1 << step, ns: 20_000 << step };
    let calls = (0..12).flat_map(|step| vec![size(step); 4000 >> (step / 2)]).collect();
    kept(mix(vec![scripted(0, limit(0.3), 1, calls)]));
}

fn ranks(tenant: usize, entitlement: Entitlement, recipe: Recipe) -> [Job; 2] {
    [0, 1].map(|gpu| Job {
        gpu,
        ..job(tenant, Some(entitlement), Recipe { has_collective: true, ..recipe })
    })
}

#[test]
fn the_ranks_of_a_job_take_their_turns_together() {
    let deep = Recipe { waiting: Waiting::Synchronise(2), ..Recipe::requests(10, 300, 100) };
    for recipe in [Recipe::requests(1, 1000, 100), deep] {
        for part in [0.5, 0.25] {
            let outcomes =
                kept(mix(
                    [ranks(0, share(part), recipe), ranks(1, share(1.0 - part), recipe)].concat()
                ));
            assert!(
                outcomes[0].speed > 0.8 * part && outcomes[1].speed > 0.9 * (1.0 - part),
                "{part} {recipe:?} {outcomes:?}"
            );
        }
    }
}

#[test]
fn ranks_under_a_limit_pause_together_with_or_without_a_name() {
    for second_tenant in [0, 1] {
        let [first, second] = ranks(0, limit(0.3), Recipe::requests(1, 100, 10));
        let mut world =
            crate::world::World::new(H100, &[first, Job { tenant: second_tenant, ..second }]);
        world.run_for(10 * SECOND);
        for context in &world.machine.contexts {
            assert!(
                context.busy_ns < 3050 * MILLISECOND && context.work_ns > 2400 * MILLISECOND,
                "{} {}",
                context.busy_ns,
                context.work_ns
            );
        }
    }
}

#[test]
fn more_processes_get_a_tenant_on_two_gpus_no_more() {
    for (count, part) in [(1, 0.1), (4, 0.3), (4, 0.7)] {
        let ours =
            (0..2 * count).map(|id| Job { id, gpu: id % 2, ..job(0, Some(share(part)), hog()) });
        let outcomes = mix(ours.chain([job(1, Some(share(1.0 - part)), hog())]).collect()).judge();
        assert!((outcomes[0].busy / busy(&outcomes) - part).abs() < 0.01, "{outcomes:?}");
    }
}
