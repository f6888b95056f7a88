//! Memory that passes no allocation hook.

use crate::{CONTEXT, GIB, MIB, OUT_OF_MEMORY};
use gpufrac_sim::{Fault, Spec};
use gpufrac_tests::eventually;
use gpufrac_tests::shell::{Lab, assert_close};

/// A launch with this much local memory a thread takes 1848 MiB.
const DEEP: &str = "deep 8192";

fn local_memory_is_counted_before_the_next_allocation(lab: &Lab) {
    let mut shell = lab.tenant("MEMORY=3GiB");
    shell.assert_exact();
    shell.ok(DEEP);
    assert!(shell.true_use() > 2 * GIB);
    assert_eq!(shell.refusal("plain", GIB), OUT_OF_MEMORY);
    shell.hold("plain", 600 * MIB);
    shell.assert_exact();
}

#[test]
fn local_memory_is_counted_by_nvml() {
    local_memory_is_counted_before_the_next_allocation(&Lab::default());
}

#[test]
fn local_memory_is_counted_where_nvml_gives_the_hosts_pids() {
    let lab = Lab::new(&Spec { nvml_foreign_pids: true, ..Spec::default() });
    let _neighbour = lab.tenant("MEMORY=1GiB");
    local_memory_is_counted_before_the_next_allocation(&lab);
}

#[test]
fn local_memory_is_counted_where_nvml_is_missing() {
    let lab = Lab::default();
    std::fs::remove_file(lab.rig.driver_dir().join("libnvidia-ml.so.1")).unwrap();
    let _neighbour = lab.tenant("MEMORY=1GiB");
    local_memory_is_counted_before_the_next_allocation(&lab);
}

#[test]
fn with_launches_left_alone_it_is_counted_in_time_though_the_program_makes_no_call() {
    let lab = Lab::default();
    let [mut sibling, mut shell] = [(); 2].map(|()| lab.tenant("MEMORY=4GiB TENANT=a COMPUTE=off"));
    shell.ok(DEEP);
    let true_use = shell.true_use() + sibling.true_use();
    let charged = eventually("a sample", || Some(sibling.charged()).filter(|&it| it >= true_use));
    assert_close(charged, true_use);
}

#[test]
fn the_charge_survives_nvml_failing_and_coming_back() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=2GiB");
    lab.rig.machine.inject(Fault::calls("nvmlDeviceGetComputeRunningProcesses", 999, u64::MAX));
    let module = shell.hold("module", GIB);
    assert_eq!(shell.refusal("module", GIB), OUT_OF_MEMORY);
    shell.assert_exact();
    lab.rig.machine.clear_faults();
    shell.hold("module", 100 * MIB);
    shell.assert_exact();
    shell.give(&module);
    shell.assert_exact();
    assert!(shell.charged() < CONTEXT + 110 * MIB);
}

/// A real reading of NVML takes as long as a hundred launches.
#[test]
fn new_grids_of_a_known_kernel_cost_allocations_no_reading_of_nvml() {
    const MAX_NVML_CALLS: u64 = 100;
    let lab = Lab::default();
    let (mut shell, mut monitor) =
        (lab.tenant("FRACTION=0.5"), lab.spawn(&mut lab.rig.bare(&lab.program)));
    monitor.ok("nvmlInit_v2");
    let module = shell.get("cuModuleLoadData [0] '.version\t7.0\t.entry\tidle{}");
    let kernel = shell.get(&format!("cuModuleGetFunction [0] {module} 'idle"));

    lab.rig.machine.inject(Fault::NvmlCall { passed: MAX_NVML_CALLS, code: 999 });
    let two_ones = 1_u64 | 1 << 32;
    for grid in two_ones..two_ones + 2000 {
        let block = shell.get(&format!("cuMemAllocAsync [0] {MIB} 0"));
        shell.ok(&format!("cuLaunchKernelEx [{grid},{two_ones},{two_ones}] {kernel} 0 0"));
        shell.ok(&format!("cuMemFreeAsync {block} 0"));
    }
    shell.assert_exact();
    drop(shell);
    // The fault is left for the monitor only if the tenant didn't get that far.
    let is_left = (0..=MAX_NVML_CALLS).any(|_| monitor.status("nvmlDeviceGetCount_v2 [0]") == 999);
    assert!(is_left, "the tenant made more than {MAX_NVML_CALLS} calls to NVML");
}

fn warnings_of(shell: &gpufrac_tests::shell::Shell) -> usize {
    shell.process.stderr().matches("can't be guaranteed").count()
}

#[test]
fn a_process_outside_the_table_gets_one_warning_and_tenants_get_none() {
    let specs =
        [false, true].map(|nvml_foreign_pids| Spec { nvml_foreign_pids, ..Spec::default() });
    let (crowded, healthy) = (specs.each_ref().map(Lab::new), specs.each_ref().map(Lab::new));
    let calm = healthy.each_ref().map(|lab| lab.tenant("FRACTION=0.5"));
    let _neighbours = healthy.each_ref().map(|lab| lab.tenant("FRACTION=0.2"));
    let _unmanaged = crowded.each_ref().map(Lab::bare);
    let without_share = crowded[0].tenant("MEMORY=1GiB");
    let warned = crowded.each_ref().map(|lab| lab.tenant("FRACTION=0.5"));
    let come_and_go = || healthy.iter().for_each(|lab| drop(lab.tenant("FRACTION=0.1")));
    for shell in &warned {
        eventually("a warning", || {
            come_and_go();
            std::thread::sleep(std::time::Duration::from_millis(100));
            (warnings_of(shell) > 0).then_some(())
        });
    }
    // Another sample.
    std::thread::sleep(std::time::Duration::from_millis(2200));
    assert_eq!(warned.each_ref().map(warnings_of), [1, 1]);
    assert_eq!(calm.each_ref().map(|shell| shell.process.stderr()), ["", ""]);
    assert_eq!(without_share.process.stderr(), "");
}
