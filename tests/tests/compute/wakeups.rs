//! Figures that depend on how soon the host wakes a process, so each of these tests runs alone.
//!
//! Tests start in the order of their names. These come last, so they hold none of the others up.

use super::*;
use crate::limits::{LIMIT, assert_limited};
use crate::shares::hog;
use gpufrac_bench::load::{Collective, Synchronise, Wait};
use gpufrac_tests::eventually;

#[test]
fn unlike_tenants_get_their_fractions_and_nothing_is_printed() {
    let stage = Stage::alone(1);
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
fn more_processes_or_streams_get_a_tenant_no_more() {
    let stage = Stage::alone(1);
    let many = || ("TENANT=many COMPUTE=0.3", hog());
    let streams = ("COMPUTE=0.3", Shape { streams: 8, ..hog() });
    let loads = stage.start([("COMPUTE=0.4", hog()), streams, many(), many(), many()]);
    assert_near(&split(&stage.measure(2000, &loads)), &[0.4, 0.3, 0.1, 0.1, 0.1], 5.0);
}

#[test]
fn no_way_of_waiting_escapes_it() {
    let ways = [Synchronise::Stream, Synchronise::Context, Synchronise::Event, Synchronise::Copy];
    let never = Shape { wait: Wait::Never, ..Shape::saturating(MS) };
    let streams = Shape { streams: 8, ..Shape::saturating(MS) };
    let polling = Shape::synchronising(200 * US, Synchronise::PollStream);
    let waiting = ways.map(|how| Shape::synchronising(MS, how));
    let shapes = [waiting.as_slice(), &[never, streams, polling]].concat();
    assert_limited(&Stage::alone(shapes.len()), &shapes);
}

#[test]
fn work_is_in_the_ratio_of_the_limits_from_the_start() {
    let stage = Stage::alone(2);
    let shape =
        |gpu| Shape { gpus: vec![gpu], ..Shape::synchronising(2 * MS, Synchronise::Stream) };
    let mut loads = [
        stage.prepare("COMPUTE_LIMIT=0.2", &shape(0)),
        stage.prepare("COMPUTE_LIMIT=0.8", &shape(1)),
    ];
    loads.iter_mut().for_each(|load| load.go().unwrap());
    let parts = stage.measure_on(500, &[(loads[0].pid(), 0), (loads[1].pid(), 1)]);
    assert_near(&split(&parts), &[0.2, 0.8], 5.0);
}

#[test]
fn ranks_that_wait_for_each_other_finish_under_limits() {
    let stage = Stage::alone(2);
    let collective = Some(Collective { job: 1, ranks: 2, ns: 100 * US });
    let rank = |gpu| {
        (
            LIMIT,
            Shape {
                gpus: vec![gpu],
                collective,
                ..Shape::synchronising(100 * US, Synchronise::Stream)
            },
        )
    };
    let mut loads = stage.start([rank(0), rank(1)]);
    eventually("1,000 steps", || (loads[0].progress().unwrap().steps >= 1000).then_some(()));
}

#[test]
fn a_tenant_that_waits_for_each_kernel_is_not_left_to_time_slices() {
    for how in [Synchronise::Stream, Synchronise::PollEvent, Synchronise::Copy] {
        let stage = Stage::alone(1);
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
    let stage = Stage::alone(1);
    let loads = stage.start([("COMPUTE=0.8", shape), ("COMPUTE=0.2", hog())]);
    let parts = stage.measure(1500, &loads);
    // Left to time slices, each copy would cost it the rest of one, and it would get 0.2.
    assert!(parts[0] > 0.6 && parts[1] > 0.15, "{parts:?}");
}
