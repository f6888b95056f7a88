//! Programs that metering could break. Each runs limited, beside a hog, so that it is throttled.

use super::*;
use gpufrac_sim::Fault;
use gpufrac_tests::Process;

/// Runs one case of `compute/hazards.c`, which checks its own results, and returns what it printed.
fn survives(case: &str) -> String {
    let stage = Stage::new();
    let program = stage.rig.compile("compute/hazards", &["-lcuda"]);
    let hog = stage.start([("COMPUTE=0.5", Shape::saturating(MS))]);
    let process = Process::start(stage.rig.tenant(&program, "COMPUTE_LIMIT=0.5").arg(case));
    let pid = process.pid();
    let finished = process.finish().succeeded();
    assert_eq!(finished.stderr, "");
    assert_eq!(stage.rig.machine.record().misuses(pid), 0, "a destroyed handle was used");
    assert!(stage.measure(500, &hog)[0] > 0.7, "the neighbour did not carry on");
    finished.stdout
}

#[test]
fn a_global_capture_stays_valid_while_another_thread_launches() {
    assert_eq!(survives("capture"), "10000 nodes\n");
}

#[test]
fn a_capture_that_went_with_its_stream_or_context_is_not_asked_about_again() {
    let stage = Stage::new();
    let program = stage.rig.compile("compute/hazards", &["-lcuda"]);
    let mut process = Process::start(stage.rig.tenant(&program, "COMPUTE=0.5").arg("abandoned"));
    assert_eq!(process.line(), "abandoned");
    stage.rig.machine.inject(Fault::calls("cuStreamIsCapturing", 999, 1));
    process.finish().succeeded();
    assert!(stage.rig.machine.has_faults(), "a launch still asked");
}

#[test]
fn a_faulting_kernel_gives_the_program_the_drivers_own_error() {
    assert_eq!(survives("fault"), "700 700\n");
}

#[test]
fn streams_can_be_destroyed_with_work_in_flight() {
    survives("streams");
}

#[test]
fn contexts_can_be_destroyed_or_reset_with_work_in_flight() {
    survives("contexts");
}

#[test]
fn a_program_can_exit_with_work_in_flight_and_threads_launching() {
    survives("exit");
}

#[test]
fn threads_can_share_a_stream_and_come_and_go() {
    survives("threads");
}

#[test]
fn a_kernel_can_wait_for_a_launch_on_another_stream() {
    survives("pairs");
}

#[test]
fn a_kernel_can_wait_for_a_launch_that_comes_a_thousand_later() {
    survives("late_peer");
}
