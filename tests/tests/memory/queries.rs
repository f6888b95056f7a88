//! The GPU that a tenant sees through CUDA.

use crate::{CONTEXT, GIB, MIB, OUT_OF_MEMORY};
use gpufrac_sim::Spec;
use gpufrac_table::Folder;
use gpufrac_tests::shell::{Lab, numbers};

#[test]
fn total_and_free_never_exceed_the_cards() {
    let lab = Lab::new(&Spec { memory_bytes: 8 * GIB, ..Spec::default() });
    let mut shell = lab.tenant("MEMORY=1TiB");
    assert_eq!(shell.free_and_total(), (8 * GIB - CONTEXT, 8 * GIB));
    assert_eq!(shell.get("cuDeviceTotalMem_v2 [0] 0"), 8 * GIB);
    let mut unmanaged = lab.bare();
    unmanaged.hold("plain", 5 * GIB);
    assert_eq!(shell.free(), unmanaged.free());
    assert_eq!(shell.refusal("plain", 3 * GIB), OUT_OF_MEMORY);
    drop(unmanaged);
    shell.assert_exact();
}

#[test]
fn a_whole_compute_share_leaves_the_quota_in_force() {
    let lab = Lab::default();
    let mut shell = lab.tenant("COMPUTE=100% MEMORY=1GiB");
    assert_eq!(shell.free_and_total(), (GIB - CONTEXT, GIB));
    assert_eq!(shell.refusal("plain", 600 * MIB), OUT_OF_MEMORY);
}

#[test]
fn under_a_quota_shrunk_below_use_frees_work_and_allocations_fail() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=4GiB TENANT=a");
    let pieces = [GIB, GIB, 1000].map(|bytes| shell.hold("plain", bytes));
    // The strictest member sets the quota, from when it joins.
    let mut strict = lab.start("MEMORY=1GiB TENANT=a");
    strict.ok("cuInit 0");
    assert_eq!(strict.status("cuDevicePrimaryCtxRetain [0] 0"), OUT_OF_MEMORY);
    for piece in &pieces[..2] {
        assert_eq!(shell.free_and_total(), (0, GIB));
        assert_eq!(shell.refusal("plain", 1), OUT_OF_MEMORY);
        shell.give(piece);
    }
    shell.hold("plain", 400 * MIB);
    shell.assert_exact();
}

#[test]
fn charges_follow_the_physical_gpu() {
    let lab = Lab::with_gpus(2);
    let uuid = lab.rig.machine.record().gpus[1].uuid.clone();
    let settings = "MEMORY=0=8GiB,1=3GiB TENANT=a";
    let mut witness = lab.start(settings);
    witness.open(1);
    for (visible, is_set_late) in [("1", false), ("1,0", false), (&uuid, false), ("1", true)] {
        let mut command = lab.rig.tenant(&lab.program, settings);
        if !is_set_late {
            command.env("CUDA_VISIBLE_DEVICES", visible);
        }
        let mut shell = lab.spawn(&mut command);
        shell.ok(&format!("setenv CUDA_VISIBLE_DEVICES {visible}"));
        shell.open(0);
        shell.hold("plain", GIB);
        assert_eq!(shell.refusal("plain", GIB), OUT_OF_MEMORY, "{visible}");
        assert_eq!(shell.true_use_on(0), 0, "{visible}");
        assert_eq!(witness.free_and_total(), (2 * GIB - 2 * CONTEXT, 3 * GIB), "{visible}");
    }
}

#[test]
fn services_that_start_together_never_see_their_free_memory_move() {
    let lab = Lab::default();
    let mut services = ["0.2", "0.5", "0.3"].map(|part| lab.start(&format!("FRACTION={part}")));
    for command in ["cuInit 0", "cuCtxCreate_v2 [0] 0 0"] {
        services.iter_mut().for_each(|service| service.process.send(command));
        services.iter_mut().for_each(|service| assert_eq!(numbers(&service.process.line())[0], 0));
    }
    let mut expected = services.each_mut().map(|service| service.free_and_total());
    for index in 0..services.len() {
        let (free, total) = expected[index];
        assert_eq!(total - free, CONTEXT);
        let profile = services[index].hold("plain", total / 2);
        services[index].give(&profile);
        let budget = free / (2 * MIB) * (2 * MIB);
        services[index].hold("plain", budget);
        expected[index].0 -= budget;
        assert_eq!(services.each_mut().map(|service| service.free_and_total()), expected);
    }
}

#[test]
fn a_fraction_becomes_bytes_without_nvmls_help() {
    let cases = [
        Spec { nvml_memory_unsupported: true, ..Spec::default() },
        Spec { mig_uuid: true, ..Spec::default() },
    ];
    for spec in cases {
        let lab = Lab::new(&spec);
        let mut shell = lab.tenant("FRACTION=0.25");
        assert_eq!(shell.free_and_total().1, spec.memory_bytes / 4);
        shell.assert_exact();
    }
}

#[test]
fn asking_a_gpus_size_takes_no_slot_there() {
    let lab = Lab::with_gpus(2);
    let mut shell = lab.start("FRACTION=0.25");
    shell.ok("cuInit 0");
    let spec = lab.rig.machine.spec();
    assert_eq!(shell.get("cuDeviceTotalMem_v2 [0] 1"), spec.memory_bytes / 4);
    let uuid = lab.rig.machine.record().gpus[1].uuid.parse().unwrap();
    let folder = Folder::locate(Some(&lab.rig.table_dir()));
    assert!(folder.snapshot(uuid, None, &Default::default(), None).unwrap().tenants.is_empty());
}
