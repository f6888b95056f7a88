//! Tenants that compete.

use super::*;
use gpufrac_sim::Utilisation;

pub fn hog() -> Shape {
    Shape::saturating(MS)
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
fn a_low_priority_tenant_leaves_idle_time_to_its_neighbour() {
    let stage = Stage::new();
    let loads = stage.start([("COMPUTE=0.2 PRIORITY=low", hog()), ("COMPUTE=0.2", hog())]);
    assert_near(&split(&stage.measure(1500, &loads)), &[0.2, 0.8], 8.0);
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
