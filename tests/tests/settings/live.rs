//! A grant that changes under a running tenant.

use super::*;
use gpufrac_bench::load::{Load, Shape};
use gpufrac_tests::{eventually, gpufrac};
use std::time::{Duration, Instant};

#[test]
fn a_quota_changes_for_the_next_allocation_and_shrinking_takes_nothing_away() {
    let lab = Lab::new();
    let set = |amounts| publish(&lab.rig.table_dir(), [lab.grant_of("a", None, amounts)]);
    set("MEMORY=1000M");
    let mut process = lab.open("TENANT=a");
    expect(&mut process, &[("alloc 2000", "2")]);
    set("MEMORY=3000M");
    expect(&mut process, &[("alloc 2000", "0"), ("total 0", "0 3000")]);
    set("MEMORY=1000M");
    expect(&mut process, &[("alloc 2", "2"), ("total 0", "0 1000")]);
    assert_eq!(lab.held_mib(&process, 0), 2500);
    expect(&mut process, &[("close 0", "0"), ("open 0", "0"), ("alloc 500", "0")]);
    process.finish().succeeded();
}

/// At 0.1%, each kernel of 20 ms is paid for by a wait of 20 s.
#[test]
fn a_raised_limit_ends_the_wait_that_the_old_one_began() {
    let lab = Lab::new();
    let set = |amounts| publish(&lab.rig.table_dir(), [lab.grant_of("a", None, amounts)]);
    set("COMPUTE_LIMIT=0.001");
    let mut command = lab.rig.tenant(gpufrac(), "TENANT=a");
    let mut load = Load::spawn(&mut command, &Shape::saturating(20_000_000)).unwrap();
    load.ready().unwrap();
    load.go().unwrap();
    let busy_ns = || lab.rig.machine.record().process(load.pid(), 0).busy_ns;
    let before = eventually("the limit to bite", || {
        let earlier = busy_ns();
        std::thread::sleep(Duration::from_millis(300));
        (earlier > 0 && busy_ns() == earlier).then_some(earlier)
    });
    let since = Instant::now();
    set("COMPUTE_LIMIT=0.9");
    eventually("more work", || (busy_ns() > before).then_some(()));
    assert!(since.elapsed() < Duration::from_secs(5), "{:?}", since.elapsed());
}
