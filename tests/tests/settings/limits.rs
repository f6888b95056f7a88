//! The most GPUs that one process can use.

use super::*;
use gpufrac_policy::MAX_GPUS;

#[test]
fn a_process_uses_the_most_gpus_and_is_told_why_not_one_more() {
    let spec = Spec { gpus: MAX_GPUS + 1, context_bytes: 500 << 20, ..Spec::default() };
    let lab = Lab::on(&spec);
    let mut process = init(&mut lab.command("MEMORY=1000m"));
    let last = format!("open {}", MAX_GPUS - 1);
    expect(&mut process, &[(&last, "0"), ("alloc 400", "0"), ("alloc 400", "2")]);
    expect(&mut process, &[(&format!("open {MAX_GPUS}"), "101"), ("alloc 2", "0")]);
    assert_eq!([MAX_GPUS - 1, MAX_GPUS].map(|gpu| lab.held_mib(&process, gpu)), [902, 0]);
    assert!(process.stderr().contains("can use 128 GPUs at most"), "{}", process.stderr());
}
