//! A process's first context, whose size is known only once it is there.

use crate::{CONTEXT, GIB, MIB, OUT_OF_MEMORY};
use gpufrac_sim::Fault;
use gpufrac_tests::eventually;
use gpufrac_tests::shell::Lab;

#[test]
fn a_context_that_does_not_fit_never_reaches_the_card() {
    let lab = Lab::default();
    let mut sibling = lab.tenant("MEMORY=2GiB TENANT=a");
    let block = sibling.hold("plain", GIB);
    let mut late = lab.start("MEMORY=2GiB TENANT=a");
    late.ok("cuInit 0");
    assert_eq!(late.status("cuDevicePrimaryCtxRetain [0] 0"), OUT_OF_MEMORY);
    assert_eq!(lab.rig.machine.record().process(late.process.pid(), 0).peak_bytes, 0);
    sibling.give(&block);
    sibling.hold("plain", 2 * GIB - 2 * CONTEXT);
    late.open(0);
    assert_eq!(late.free(), 0);
}

#[test]
fn what_was_estimated_while_nvml_failed_is_measured_once_it_answers() {
    for function in
        ["nvmlInit", "nvmlDeviceGetHandleByUUID", "nvmlDeviceGetComputeRunningProcesses"]
    {
        let lab = Lab::default();
        // Beside its memory, the card's own figure says nothing about the context.
        let mut unmanaged = lab.bare();
        unmanaged.hold("plain", GIB);
        for failing in [function, "nvmlDeviceGetMemoryInfo"] {
            lab.rig.machine.inject(Fault::calls(failing, 999, u64::MAX));
        }
        let mut shell = lab.tenant("MEMORY=2GiB");
        assert!(shell.charged() > CONTEXT + 100 * MIB, "{function}");
        lab.rig.machine.clear_faults();
        eventually(function, || (shell.charged() <= CONTEXT).then_some(()));
        shell.hold("module", 100 * MIB);
        shell.assert_exact();
    }
}

#[test]
fn an_estimate_is_given_up_though_nvml_fails_again_as_it_is_replaced() {
    let labs = [(); 5].map(|()| Lab::default());
    let mut cases = Vec::new();
    for (passed, lab) in (0..).zip(&labs) {
        let mut unmanaged = lab.bare();
        unmanaged.hold("plain", GIB);
        for failing in ["nvmlDeviceGetComputeRunningProcesses", "nvmlDeviceGetMemoryInfo"] {
            lab.rig.machine.inject(Fault::calls(failing, 999, u64::MAX));
        }
        let shell = lab.tenant("MEMORY=2GiB");
        lab.rig.machine.clear_faults();
        lab.rig.machine.inject(Fault::NvmlCall { passed, code: 999 });
        cases.push((passed, shell, unmanaged));
    }
    // The helper's first sample comes within this, and queries would use the fault up.
    std::thread::sleep(std::time::Duration::from_millis(2200));
    for (passed, shell, _) in &mut cases {
        eventually(&format!("call {passed}"), || (shell.charged() <= CONTEXT).then_some(()));
    }
}
