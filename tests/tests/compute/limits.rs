//! A ceiling on GPU time.

use super::*;
use gpufrac_bench::load::Launch;
use gpufrac_policy::{Gpu, Grant, Grants, Source, TenantName};
use gpufrac_settings::Layer;
use gpufrac_table::Folder;
use gpufrac_tests::Process;

pub const LIMIT: &str = "COMPUTE_LIMIT=0.3";

/// Runs each shape under the limit, on a GPU of its own.
pub fn assert_limited(stage: &Stage, shapes: &[Shape]) {
    let on_own_gpu = |(gpu, shape): (usize, &Shape)| Shape {
        gpus: vec![gpu.try_into().unwrap()],
        ..shape.clone()
    };
    let mut loads: Vec<_> =
        shapes.iter().enumerate().map(|each| stage.prepare(LIMIT, &on_own_gpu(each))).collect();
    loads.iter_mut().for_each(|load| load.go().unwrap());
    std::thread::sleep(Duration::from_millis(300));
    let places: Vec<_> = loads.iter().map(Load::pid).zip(0..).collect();
    assert_near(&stage.measure_on(1500, &places), &vec![0.3; shapes.len()], 4.0);
}

#[test]
fn every_launch_function_is_limited_alike() {
    let launches = [Launch::Kernel, Launch::Ex, Launch::Cooperative, Launch::Graph { nodes: 1 }];
    let shape =
        |launch, per_thread| Shape { launch, per_thread, streams: 0, ..Shape::saturating(2 * MS) };
    let shapes = launches.map(|launch| [shape(launch, false), shape(launch, true)]).concat();
    assert_limited(&Stage::with_gpus(shapes.len()), &shapes);
}

#[test]
fn the_oldest_launch_functions_are_limited_too() {
    let stage = Stage::new();
    let program = stage.rig.compile("compute/old_launches", &["-lcuda"]);
    for function in
        ["cuLaunch", "cuLaunchGrid", "cuLaunchGridAsync", "cuLaunchCooperativeKernelMultiDevice"]
    {
        let mut process = Process::start(stage.rig.tenant(&program, LIMIT).arg(function));
        assert_eq!(process.line(), "launching");
        assert_near(&stage.measure_on(600, &[(process.pid(), 0)]), &[0.3], 5.0);
    }
}

#[test]
fn it_holds_in_every_second_with_no_long_stall() {
    let stage = Stage::new();
    let loads = stage.start([(LIMIT, Shape::saturating(MS))]);
    let quarters: Vec<_> = (0..10).map(|_| stage.measure(250, &loads)[0]).collect();
    for second in quarters.windows(4) {
        assert_near(&[second.iter().sum::<f64>() / 4.0], &[0.3], 3.0);
    }
    assert!(quarters.iter().all(|&part| part > 0.1), "{quarters:?}");
}

#[test]
fn two_gpus_are_limited_independently() {
    let stage = Stage::with_gpus(2);
    let on = |gpu| {
        ("TENANT=a COMPUTE_LIMIT=0=0.2,1=0.6", Shape { gpus: vec![gpu], ..Shape::saturating(MS) })
    };
    let loads = stage.start([on(0), on(1)]);
    assert_near(
        &stage.measure_on(1000, &[(loads[0].pid(), 0), (loads[1].pid(), 1)]),
        &[0.2, 0.6],
        4.0,
    );
}

#[test]
fn a_tenants_processes_share_it() {
    let stage = Stage::new();
    let member = || ("TENANT=a COMPUTE_LIMIT=0.3", Shape::saturating(MS));
    let loads = stage.start([member(), member(), member()]);
    assert_near(&[stage.measure(1500, &loads).iter().sum()], &[0.3], 5.0);
}

#[test]
fn copies_are_not_billed() {
    let stage = Stage::new();
    // Each 1 ms kernel is followed by a copy of about 5 ms.
    let loads = stage.start([(LIMIT, Shape { copy_bytes: 256 << 20, ..Shape::saturating(MS) })]);
    assert!(stage.measure(1000, &loads)[0] > 0.12);
}

#[test]
fn observe_and_off_delay_nothing() {
    for settings in ["MODE=observe COMPUTE_LIMIT=0.1", "COMPUTE=off MEMORY=4G"] {
        let stage = Stage::new();
        let loads = stage.start([(settings, Shape::saturating(MS))]);
        assert!(stage.measure(500, &loads)[0] > 0.7, "{settings}");
        let events = stage.rig.machine.record().process(loads[0].pid(), 0).timed_events;
        assert_eq!(events > 0, settings.contains("observe"), "{settings}");
    }
}

/// Launches that are left alone are counted in runs of a thousand, which here is twenty seconds.
#[test]
fn a_limit_holds_for_a_running_tenant_whose_compute_was_off() {
    let stage = Stage::new();
    let folder = Folder::locate(Some(&stage.rig.table_dir()));
    let gpu = stage.rig.machine.record().gpus[0].uuid.parse().unwrap();
    let grant = |setting| {
        let layer = Layer::from_file(setting).unwrap();
        let limits = layer.limits_on(Gpu { uuid: gpu, index: None }, Source::Grant).unwrap();
        let grant = Grant { name: TenantName::lossy("a"), gpu, owner_uid: None, limits };
        folder.publish_grants(&Grants { entries: vec![grant], ..Grants::default() }).unwrap();
    };
    grant("GPUFRAC_COMPUTE=off");
    let loads = stage.start([("TENANT=a", Shape::saturating(20 * MS))]);
    assert!(stage.measure(500, &loads)[0] > 0.8);
    grant("GPUFRAC_COMPUTE_LIMIT=0.3");
    std::thread::sleep(Duration::from_secs(2));
    assert_near(&stage.measure(2000, &loads), &[0.3], 5.0);
}

/// The parts of two children of a program that has `settings`, each with more of its own.
fn measure_children(settings: &str, children: [&str; 2]) -> Vec<f64> {
    let stage = Stage::new();
    let mut parent = stage.rig.tenant("printenv", settings);
    let tree = Process::run(parent.arg("GPUFRAC_TREE")).succeeded().stdout;
    let mut loads = children.map(|more| {
        let mut child = stage.rig.tenant(gpufrac(), &format!("{settings} {more}"));
        Load::spawn(child.env("GPUFRAC_TREE", tree.trim()), &Shape::saturating(2 * MS)).unwrap()
    });
    loads.iter_mut().for_each(|load| load.ready().map(drop).and_then(|()| load.go()).unwrap());
    std::thread::sleep(Duration::from_millis(300));
    stage.measure(2000, &loads)
}

#[test]
fn a_programs_children_share_its_limit_and_one_can_be_given_less() {
    assert_near(&[measure_children(LIMIT, ["", ""]).iter().sum()], &[0.3], 4.0);
    let parts = measure_children("COMPUTE_LIMIT=0.5", ["", "COMPUTE_LIMIT=0.1"]);
    assert_near(&parts, &[0.4, 0.1], 4.0);
}

#[test]
fn a_child_can_be_given_a_smaller_share() {
    assert_near(&split(&measure_children("COMPUTE=0.9", ["", "COMPUTE=0.2"])), &[0.8, 0.2], 6.0);
}
