//! The load generator does what its shape says, by the simulator's record.

use gpufrac_bench::load::{Collective, Launch, Length, Load, Rest, Shape, Synchronise, Wait};
use gpufrac_sim::{Spec, Timing, Usage};
use gpufrac_tests::{Process, Rig, eventually, gpufrac};

const US: u64 = 1_000;
const MS: u64 = 1_000_000;
const NEVER_AGAIN: Rest = Rest::Sleep { ns: 3_600_000 * MS };

fn rig(gpus: usize) -> Rig {
    Rig::new(&Spec { gpus, timing: Timing::FREE, ..Spec::default() })
}

fn start(rig: &Rig, shape: &Shape) -> Load {
    let mut load = Load::spawn(&mut rig.bare(gpufrac()), shape).unwrap();
    load.go().unwrap();
    load
}

fn after_kernels(rig: &Rig, load: &Load, gpu: usize, kernels: u64) -> Usage {
    let usage = || rig.machine.record().process(load.pid(), gpu);
    eventually("kernels to finish", || Some(usage()).filter(|usage| usage.kernels >= kernels))
}

#[test]
fn every_launch_function_runs_the_kernels_asked_for() {
    let rig = rig(1);
    let graph = Launch::Graph { nodes: 3 };
    for (launch, kernels) in
        [(Launch::Kernel, 5), (Launch::Ex, 5), (Launch::Cooperative, 5), (graph, 15)]
    {
        for (per_thread, streams) in [(false, 0), (false, 1), (true, 0), (true, 1)] {
            let one_step = Shape { burst: 5, rest: NEVER_AGAIN, ..Shape::saturating(100 * US) };
            let shape = Shape { launch, per_thread, streams, ..one_step };
            let usage = after_kernels(&rig, &start(&rig, &shape), 0, kernels);
            assert_eq!((usage.kernels, usage.busy_ns), (kernels, kernels * 100 * US), "{shape:?}");
        }
    }
}

#[test]
fn every_way_of_synchronising_waits_for_the_kernel() {
    use Synchronise::*;
    let rig = rig(1);
    for how in [Stream, Context, Event, PollStream, PollEvent, Copy] {
        for (per_thread, streams) in [(false, 0), (false, 2), (true, 0)] {
            let shape = Shape {
                per_thread,
                streams,
                rest: NEVER_AGAIN,
                ..Shape::synchronising(5 * MS, how)
            };
            let mut load = start(&rig, &shape);
            let latency_ns = eventually("a step", || load.take_latencies_ns().unwrap().pop());
            assert!(latency_ns >= 5 * MS, "{shape:?} took {latency_ns} ns");
            assert_eq!(load.progress().unwrap().work_ns, 5 * MS * streams.max(1) as u64);
        }
    }
}

#[test]
fn a_paused_load_accounts_for_all_its_work_and_can_resume() {
    let rig = rig(1);
    let mut load = start(&rig, &Shape::saturating(5 * MS));
    after_kernels(&rig, &load, 0, 5);
    load.pause().unwrap();
    let steps = eventually("the queue to drain", || {
        let progress = load.progress().unwrap();
        let usage = rig.machine.record().process(load.pid(), 0);
        (progress.work_ns == usage.busy_ns && progress.steps == usage.kernels)
            .then_some(usage.kernels)
    });
    load.go().unwrap();
    after_kernels(&rig, &load, 0, steps + 5);
}

#[test]
fn progress_is_reported_while_a_launch_is_blocked() {
    let rig = rig(1);
    let mut load = start(&rig, &Shape { wait: Wait::Never, ..Shape::saturating(3_600_000 * MS) });
    let depth = Timing::FREE.queue_depth as u64;
    eventually("the queue to fill", || (load.progress().unwrap().steps == depth).then_some(()));
}

#[test]
fn a_launch_bound_load_does_not_make_up_for_lost_time() {
    let rig = rig(1);
    let mut load = start(&rig, &Shape::launch_bound(US, 10 * MS));
    after_kernels(&rig, &load, 0, 1);
    rig.machine.frozen(|| load.stop()).unwrap();
    std::thread::sleep(std::time::Duration::from_millis(200));
    let before = rig.machine.record();
    load.resume().unwrap();
    after_kernels(&rig, &load, 0, before.process(load.pid(), 0).kernels + 10);
    assert!(rig.machine.record().now_ns - before.now_ns >= 80 * MS);
}

#[test]
fn kernels_lengthen_partway() {
    let rig = rig(1);
    let length = Length::Changing { first_ns: 0, then_ns: 7 * MS, after_ns: 1000 * MS };
    let load = start(&rig, &Shape { length, ..Shape::phases(1, 0, MS) });
    let usage = eventually("long kernels", || {
        Some(rig.machine.record().process(load.pid(), 0)).filter(|usage| usage.busy_ns >= 21 * MS)
    });
    assert!(usage.kernels * 7 * MS > usage.busy_ns, "the first was long already: {usage:?}");
}

#[test]
fn a_rank_waits_for_its_peer() {
    let rig = rig(2);
    let collective = Some(Collective { job: 1, ranks: 2, ns: US });
    let rank = |gpu| Shape { collective, gpus: vec![gpu], ..Shape::saturating(100 * US) };
    let first = start(&rig, &rank(0));
    let stuck = eventually("a kernel to spin", || {
        Some(rig.machine.record().process(first.pid(), 0)).filter(|usage| usage.busy_ns > 20 * MS)
    });
    assert_eq!(stuck.kernels, 1);
    let second = start(&rig, &rank(1));
    after_kernels(&rig, &first, 0, 100);
    after_kernels(&rig, &second, 1, 100);
}

#[test]
fn filling_stops_at_the_refusal_and_can_be_undone() {
    let rig = Rig::new(&Spec { memory_bytes: 4 << 30, ..Spec::default() });
    let mut load = start(&rig, &Shape::default());
    let (pid, before) = (load.pid(), load.memory().unwrap());
    let used_bytes = || rig.machine.record().process(pid, 0).bytes;
    let start_bytes = used_bytes();
    assert!(!load.fill(1 << 30, 1).unwrap().refused);
    let filled = load.fill(1 << 30, usize::MAX).unwrap();
    assert_eq!((filled.held_bytes, filled.refused), (3 << 30, true));
    assert_eq!(used_bytes() - start_bytes, 3 << 30);
    load.free().unwrap();
    assert_eq!((load.memory().unwrap(), used_bytes()), (before, start_bytes));
}

#[test]
fn it_leaves_when_its_input_closes_even_with_work_in_flight() {
    let rig = rig(1);
    let mut load = Process::start(rig.bare(gpufrac()).args(["load", r#"{"persistent": true}"#]));
    assert!(load.line().contains("gpu_name"));
    assert!(load.ask("fly").starts_with(r#"{"Err":"not a request"#));
    assert_eq!(load.ask(r#""go""#), r#"{"Ok":null}"#);
    eventually("kernels", || {
        (rig.machine.record().process(load.pid(), 0).kernels > 0).then_some(())
    });
    assert_eq!(load.finish().succeeded().stderr, "");
}

#[test]
fn a_load_that_cannot_start_says_why() {
    let rig = rig(1);
    let cases = [
        (Shape { grid: 0, ..Shape::default() }, "the grid and the burst must be at least 1"),
        (Shape { gpus: vec![1], ..Shape::default() }, "cuDeviceGet returned 101"),
    ];
    for (shape, why) in cases {
        let error = Load::spawn(&mut rig.bare(gpufrac()), &shape).unwrap().go().unwrap_err();
        assert!(error.to_string().ends_with(why), "{error}");
    }
}
