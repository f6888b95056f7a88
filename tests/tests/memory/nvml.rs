//! The GPU that a tenant sees through NVML.

use crate::{CONTEXT, GIB};
use gpufrac_sim::Spec;
use gpufrac_table::Folder;
use gpufrac_tests::eventually;
use gpufrac_tests::shell::{Lab, Shell};

const UNINITIALIZED: u64 = 1;
const NO_PERMISSION: u64 = 4;
const NOT_FOUND: u64 = 6;
const INSUFFICIENT_SIZE: u64 = 7;

fn device(shell: &mut Shell, index: u32) -> u64 {
    shell.ok("nvmlInit_v2");
    shell.get(&format!("nvmlDeviceGetHandleByIndex_v2 {index} [0]"))
}

/// Total, free and used, on which both versions must agree.
#[track_caller]
fn memory(shell: &mut Shell, device: u64) -> [u64; 3] {
    let old = shell.ok(&format!("nvmlDeviceGetMemoryInfo {device} [0,0,0]"));
    let new = shell.ok(&format!("nvmlDeviceGetMemoryInfo_v2 {device} [{},0,0,0,0]", 40 | 2 << 24));
    assert_eq!(old, [new[1], new[3], new[2] + new[4]]);
    [new[1], new[3], new[4]]
}

/// PIDs and their memory, on which every version must agree.
#[track_caller]
fn processes(shell: &mut Shell, device: u64) -> Vec<(u64, u64)> {
    let lists = [("", 2), ("_v2", 3), ("_v3", 3)].map(|(version, entry_words)| {
        let function = format!("nvmlDeviceGetComputeRunningProcesses{version}");
        let answer = shell.ok(&format!("{function} {device} [4] [{}]", ["0"; 12].join(",")));
        let entries = answer[1..].chunks(entry_words).take(answer[0].try_into().unwrap());
        entries.map(|entry| (entry[0] & 0xffff_ffff, entry[1])).collect::<Vec<_>>()
    });
    assert!(lists.iter().all(|list| *list == lists[0]), "{lists:?}");
    lists[0].clone()
}

#[test]
fn every_query_gives_the_same_figures_inside_and_outside_the_process() {
    for mig_uuid in [false, true] {
        let lab = Lab::new(&Spec { mig_uuid, ..Spec::default() });
        let quota = lab.rig.machine.spec().memory_bytes / 5;
        let mut monitor = lab.start("FRACTION=0.2 TENANT=a");
        let seen = device(&mut monitor, 0);
        assert_eq!(memory(&mut monitor, seen), [quota, quota, 0]);

        let _neighbour = lab.tenant("FRACTION=0.5");
        let mut shell = lab.tenant("FRACTION=0.2 TENANT=a");
        shell.hold("plain", GIB);
        let own = device(&mut shell, 0);
        let expected = [quota, quota - CONTEXT - GIB, CONTEXT + GIB];
        assert_eq!([memory(&mut shell, own), memory(&mut monitor, seen)], [expected; 2]);
        assert_eq!(shell.free_and_total(), (expected[1], quota));
        assert_eq!(shell.get("cuDeviceTotalMem_v2 [0] 0"), quota);
    }
}

#[test]
fn a_monitor_takes_no_slot_and_no_memory() {
    let lab = Lab::default();
    let _neighbour = lab.tenant("FRACTION=0.5");
    let mut monitor = lab.start("FRACTION=0.5 TENANT=a");
    let seen = device(&mut monitor, 0);
    memory(&mut monitor, seen);
    assert_eq!(processes(&mut monitor, seen), []);
    let record = lab.rig.machine.record();
    let folder = Folder::locate(Some(&lab.rig.table_dir()));
    let snapshot =
        folder.snapshot(record.gpus[0].uuid.parse().unwrap(), None, &Default::default(), None);
    assert_eq!((snapshot.unwrap().tenants.len(), record.processes.len()), (1, 1));
}

#[test]
fn process_lists_show_the_tenant_alone_by_its_own_pids() {
    for nvml_foreign_pids in [false, true] {
        let lab = Lab::new(&Spec { nvml_foreign_pids, ..Spec::default() });
        let _others = (lab.bare(), lab.tenant("MEMORY=1GiB"));
        let [mut first, second] = [(); 2].map(|()| lab.tenant("MEMORY=4GiB TENANT=a"));
        first.hold("managed", GIB);
        let mut monitor = lab.start("MEMORY=4GiB TENANT=a");
        let seen = device(&mut monitor, 0);
        let expected = [(first.pid.into(), CONTEXT + GIB), (second.pid.into(), CONTEXT)];
        assert_eq!(processes(&mut monitor, seen), expected);
        let probe = format!("nvmlDeviceGetComputeRunningProcesses_v3 {seen} [0] 0");
        assert_eq!(monitor.ask(&probe), [INSUFFICIENT_SIZE, 2]);
        drop(first);
        assert_eq!(processes(&mut monitor, seen), expected[1..]);
    }
}

#[test]
fn a_mig_device_shows_the_quota_and_its_ids_and_its_card_shows_nvmls_own_sums() {
    for nvml_foreign_pids in [false, true] {
        let lab = Lab::new(&Spec { nvml_foreign_pids, ..Spec::default() });
        let machine = &lab.rig.machine;
        machine.set_mig_mode(0, true).unwrap();
        let profile = machine.spec().model.profiles.iter().find(|it| it.name == "3g.40gb").unwrap();
        let instance = machine.create_gpu_instance(0, profile, None).unwrap();
        let part = machine.create_compute_instance(instance, 3, None).unwrap();
        let mut shell = lab.tenant("FRACTION=0.5");
        let card = device(&mut shell, 0);
        let own = shell.get(&format!("nvmlDeviceGetMigDeviceHandleByIndex {card} 0 [0]"));
        assert_eq!(memory(&mut shell, own)[0], instance.memory_bytes() / 2);
        let listed =
            shell.ok(&format!("nvmlDeviceGetComputeRunningProcesses_v3 {own} [1] [0,0,0]"));
        let ids = u64::from(instance.id) | u64::from(part.id) << 32;
        assert_eq!((listed[1] & 0xffff_ffff, listed[3]), (shell.pid.into(), ids));

        let mut bare = lab.spawn(&mut lab.rig.bare(&lab.program));
        assert_eq!(device(&mut bare, 0), card);
        assert_eq!(memory(&mut shell, card), memory(&mut bare, card));
        assert_eq!(processes(&mut shell, card), processes(&mut bare, card));
        machine.deny_privileges(true);
        for kind in ["Compute", "Graphics"] {
            let list = format!("nvmlDeviceGet{kind}RunningProcesses_v3 {card} [0] 0");
            assert_eq!([shell.status(&list), bare.status(&list)], [NO_PERMISSION; 2]);
        }

        // `nvidia-smi mig -lci` shows 0:4 for this profile.
        machine.deny_privileges(false);
        let parent = bare.get(&format!("nvmlDeviceGetGpuInstanceById {card} {} [0]", instance.id));
        let places =
            format!("nvmlGpuInstanceGetComputeInstancePossiblePlacements {parent} 2 [0] [0]");
        assert_eq!(bare.ok(&places), [4 << 32, 1]);
    }
}

#[test]
fn utilisation_is_the_tenants_own() {
    let lab = Lab::default();
    let mut idle = lab.tenant("MEMORY=1GiB TENANT=idle");
    let mut busy = lab.tenant("MEMORY=1GiB TENANT=busy COMPUTE=off");
    busy.ok("spin 600000000000");
    let [idle_device, busy_device] = [&mut idle, &mut busy].map(|shell| device(shell, 0));
    let rates = |device| format!("nvmlDeviceGetUtilizationRates {device} [0]");
    let samples = |device| format!("nvmlDeviceGetProcessUtilization {device} [0] [2] 0");
    eventually("a busy sample", || {
        (busy.get(&rates(busy_device)) & 0xffff_ffff > 90).then_some(())
    });
    let found = busy.ok(&samples(busy_device));
    assert_eq!((found[0] & 0xffff_ffff, found[1]), (busy.pid.into(), 1));
    assert_eq!(idle.get(&rates(idle_device)), 0);
    assert_eq!(idle.status(&samples(idle_device)), NOT_FOUND);
}

#[test]
fn a_monitors_first_query_gives_the_load_where_nvml_gives_the_hosts_pids() {
    let lab = Lab::new(&Spec { nvml_foreign_pids: true, ..Spec::default() });
    let _idle = lab.tenant("FRACTION=0.2 TENANT=idle");
    let mut busy = lab.tenant("FRACTION=0.5 TENANT=busy");
    busy.process.send("repeat 1000000 spin 5000000");
    let mut bare = lab.spawn(&mut lab.rig.bare(&lab.program));
    let rates = format!("nvmlDeviceGetUtilizationRates {} [0]", device(&mut bare, 0));
    eventually("a busy card", || (bare.get(&rates) & 0xffff_ffff > 50).then_some(()));

    // Each with the place of the percentage in its answer.
    let queries = [
        ("nvmlDeviceGetUtilizationRates DEVICE [0]", 1),
        ("nvmlDeviceGetProcessUtilization DEVICE [0,0,0,0] [1] 0", 3),
        ("nvmlDeviceGetSamples DEVICE 1 0 [0] [1] [0,0]", 4),
    ];
    for (query, place) in queries {
        let [of_busy, of_idle] = ["busy", "idle"].map(|name| {
            let mut monitor = lab.start(&format!("FRACTION=0.5 TENANT={name}"));
            let seen = device(&mut monitor, 0).to_string();
            monitor.ask(&query.replace("DEVICE", &seen))[place] & 0xffff_ffff
        });
        assert!((30..=100).contains(&of_busy) && of_idle == 0, "{query}: {of_busy}, {of_idle}");
    }
}

#[test]
fn a_gpu_that_the_tenant_may_not_use_has_no_room() {
    let lab = Lab::with_gpus(2);
    let mut monitor = lab.start("MEMORY=0=2GiB");
    let [allowed, left_out] = [0, 1].map(|index| device(&mut monitor, index));
    assert_eq!(memory(&mut monitor, allowed), [2 * GIB, 2 * GIB, 0]);
    assert_eq!(memory(&mut monitor, left_out), [lab.rig.machine.spec().memory_bytes, 0, 0]);
    monitor.ok("repeat 2 nvmlShutdown");
    assert_eq!(monitor.status("nvmlDeviceGetCount_v2 [0]"), UNINITIALIZED);
}

#[test]
fn the_programs_shutdowns_are_counted_apart_from_ours() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=2GiB");
    assert_eq!(shell.status("nvmlShutdown"), UNINITIALIZED);
    // Each of these calls a later form inside NVML, and still counts once.
    shell.ok("nvmlInit");
    shell.ok("nvmlInit_v2");
    let device = device(&mut shell, 0);
    let queries = [
        "nvmlDeviceGetCount_v2 [0]".to_owned(),
        "nvmlDeviceGetHandleByIndex_v2 0 [0]".to_owned(),
        format!("nvmlDeviceGetMemoryInfo {device} [0,0,0]"),
        format!("nvmlDeviceGetUtilizationRates {device} [0]"),
        format!("nvmlDeviceGetGraphicsRunningProcesses_v3 {device} [0] 0"),
    ];
    queries.iter().for_each(|query| _ = shell.ok(query));
    shell.ok("repeat 3 nvmlShutdown");
    for query in queries.iter().map(String::as_str).chain(["nvmlShutdown"]) {
        assert_eq!(shell.status(query), UNINITIALIZED, "{query}");
    }
    // Only NVML shows what a launch took.
    shell.ok("deep 2048");
    eventually("a sample", || (shell.charged() >= shell.true_use()).then_some(()));
}
