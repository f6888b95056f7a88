//! Tenants that compete.

use super::*;
use gpufrac_bench::load::Synchronise;
use gpufrac_sim::Utilisation;

fn hog() -> Shape {
    Shape::saturating(MS)
}

#[test]
fn unlike_tenants_get_their_fractions_and_nothing_is_printed() {
    let stage = Stage::new();
    let loads = stage.start([
        ("FRACTION=0.2", Shape::saturating(20 * MS)),
        ("FRACTION=0.5", Shape::saturating(50 * US)),
        ("FRACTION=0.3", Shape::graphs(50, 40 * US)),
    ]);
    let parts = stage.measure(2000, &loads);
    assert_near(&split(&parts), &[0.2, 0.5, 0.3], 6.0);
    assert!(parts.iter().sum::<f64>() > 0.75, "{parts:?}");
    assert_eq!(loads.each_ref().map(Load::stderr), ["", "", ""]);
}

#[test]
fn huge_short_grids_and_single_long_blocks_get_equal_time() {
    let stage = Stage::new();
    let huge = Shape { grid: 65536, ..Shape::saturating(10 * US) };
    let loads = stage.start([("COMPUTE=0.5", huge), ("COMPUTE=0.5", Shape::saturating(10 * MS))]);
    assert_near(&split(&stage.measure(2000, &loads)), &[0.5, 0.5], 8.0);
}

#[test]
fn idle_time_is_lent_and_comes_back() {
    let stage = Stage::new();
    let mut loads = stage.start([("COMPUTE=0.2", hog()), ("COMPUTE=0.8", hog())]);
    loads[1].pause().unwrap();
    assert!(stage.measure(1000, &loads)[0] > 0.8);
    loads[1].go().unwrap();
    assert_near(&split(&stage.measure(2000, &loads)), &[0.2, 0.8], 8.0);
}

#[test]
fn more_processes_or_streams_get_a_tenant_no_more() {
    let stage = Stage::new();
    let many = || ("TENANT=many COMPUTE=0.3", hog());
    let streams = ("COMPUTE=0.3", Shape { streams: 8, ..hog() });
    let loads = stage.start([("COMPUTE=0.4", hog()), streams, many(), many(), many()]);
    assert_near(&split(&stage.measure(2000, &loads)), &[0.4, 0.3, 0.1, 0.1, 0.1], 5.0);
}

#[test]
fn a_tenant_that_waits_for_each_kernel_is_not_left_to_time_slices() {
    for how in [Synchronise::Stream, Synchronise::PollEvent, Synchronise::Copy] {
        let stage = Stage::new();
        let loads = stage
            .start([("COMPUTE=0.5", Shape::synchronising(100 * US, how)), ("COMPUTE=0.5", hog())]);
        let parts = stage.measure(1000, &loads);
        // With no shim it gets 0.04.
        assert!(parts[0] > 0.2 && parts[1] > 0.35, "{how:?}: {parts:?}");
    }
}

#[test]
fn a_tenant_that_copies_between_its_kernels_keeps_its_share_of_its_speed() {
    let shape = Shape { burst: 10, copy_bytes: 1 << 20, ..Shape::saturating(50 * US) };
    let stage = Stage::new();
    let loads = stage.start([("COMPUTE=0.8", shape), ("COMPUTE=0.2", hog())]);
    let parts = stage.measure(1500, &loads);
    // Left to time slices, each copy would cost it the rest of one, and it would get 0.2.
    assert!(parts[0] > 0.6 && parts[1] > 0.15, "{parts:?}");
}

#[test]
fn a_launch_bound_tenant_within_its_share_is_never_throttled() {
    let stage = Stage::new();
    let loads = stage
        .start([("COMPUTE=0.5", Shape::launch_bound(30 * US, 100 * US)), ("COMPUTE=0.5", hog())]);
    let parts = stage.measure(1000, &loads);
    // Taking turns, it would get half of its 0.3.
    assert!(parts[0] > 0.2 && parts[1] > 0.5, "{parts:?}");
}

#[test]
fn a_process_gets_turns_though_a_light_sibling_uses_up_their_share() {
    let stage = Stage::new();
    let loads = stage.start([
        ("TENANT=two COMPUTE=0.1", Shape::launch_bound(50 * US, 100 * US)),
        ("TENANT=two COMPUTE=0.1", hog()),
        ("COMPUTE=0.9", hog()),
    ]);
    stage.measure(1000, &loads);
    let parts = split(&stage.measure(3000, &loads));
    assert!(parts[1] > 0.005 && parts[2] > 0.8, "{parts:?}");
}

#[test]
fn a_small_share_holds_with_kernels_too_long_for_a_turn() {
    for priority in ["low", "high"] {
        let stage = Stage::new();
        let settings = format!("COMPUTE=0.1 PRIORITY={priority}");
        let loads = stage.start([("COMPUTE=0.9", hog()), (&settings, Shape::saturating(200 * MS))]);
        // Long enough to repay the kernels that it launches before one has been timed.
        assert_near(&split(&stage.measure(8000, &loads)), &[0.9, 0.1], 6.0);
    }
}

#[test]
fn shares_hold_whatever_nvml_says() {
    let stage = Stage::new();
    let loads = stage.start([("COMPUTE=0.2", hog()), ("COMPUTE=0.8", hog())]);
    for utilisation in [Utilisation::Nothing, Utilisation::Nonsense] {
        stage.rig.machine.set_nvml_utilisation(utilisation);
        assert_near(&split(&stage.measure(1000, &loads)), &[0.2, 0.8], 6.0);
    }
}

#[test]
fn a_neighbour_that_is_stopped_or_killed_holds_nobody_up() {
    let stage = Stage::new();
    let mut loads = stage.start([("COMPUTE=0.05", hog()), ("COMPUTE=0.95", hog())]);
    stage.rig.machine.frozen(|| loads[1].stop()).unwrap();
    assert!(stage.measure(1000, &loads)[0] > 0.7);
    loads[1].resume().unwrap();
    assert!(stage.measure(1000, &loads)[1] > 0.7);
    stage.rig.machine.frozen(|| loads[1].kill()).unwrap();
    assert!(stage.measure(1000, &loads)[0] > 0.7);
}

#[test]
fn a_tenant_that_queued_deep_while_alone_ends_up_with_its_share() {
    let stage = Stage::new();
    let deep = Shape { wait: gpufrac_bench::load::Wait::Never, ..hog() };
    let [first] = stage.start([("COMPUTE=0.4", deep)]);
    let [second] = stage.start([("COMPUTE=0.6", hog())]);
    let loads = [first, second];
    assert!(stage.measure(3000, &loads)[1] > 0.4);
    assert_near(&split(&stage.measure(2000, &loads)), &[0.4, 0.6], 6.0);
}

#[test]
fn a_persistent_kernel_stops_neither_its_own_launches_nor_its_neighbour() {
    let stage = Stage::new();
    let mut loads =
        stage.start([("COMPUTE=0.5", Shape { persistent: true, ..hog() }), ("COMPUTE=0.5", hog())]);
    let steps = loads[0].progress().unwrap().steps;
    assert!(stage.measure(1000, &loads)[1] > 0.35);
    assert!(loads[0].progress().unwrap().steps > steps + 200);
}
