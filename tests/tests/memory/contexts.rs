//! Contexts, and the memory that goes with them.

use crate::{CONTEXT, GIB, MIB, OUT_OF_MEMORY};
use gpufrac_sim::Fault;
use gpufrac_tests::shell::{Lab, Shell, assert_close};

/// What `other` is charged, as seen by `sibling`, a process of the same tenant.
#[track_caller]
fn assert_sibling_sees_truth(sibling: &mut Shell, other: &Shell) {
    let charged = sibling.charged();
    assert_close(charged, sibling.true_use() + other.true_use());
}

/// Makes a green context on GPU 0 current. Returns it, and its handle as a context.
pub fn enter_green(shell: &mut Shell) -> (u64, u64) {
    let blank = format!("[{}]", ["0"; 32].join(","));
    let resource = shell.ok(&format!("cuDeviceGetDevResource 0 {blank} 1"));
    let resource: Vec<_> = resource.iter().map(u64::to_string).collect();
    let description =
        shell.get(&format!("cuDevResourceGenerateDesc [0] [{}] 1", resource.join(",")));
    let green = shell.get(&format!("cuGreenCtxCreate [0] {description} 0 1"));
    let context = shell.get(&format!("cuCtxFromGreenCtx [0] {green}"));
    shell.ok(&format!("cuCtxSetCurrent {context}"));
    (green, context)
}

#[test]
fn a_primary_context_is_charged_until_its_last_release() {
    let lab = Lab::default();
    let [mut sibling, mut shell] = [(); 2].map(|()| lab.tenant("MEMORY=4GiB TENANT=a"));
    shell.open(0);
    shell.hold("plain", GIB);
    shell.ok("cuDevicePrimaryCtxRelease_v2 0");
    assert_eq!(sibling.charged(), 2 * CONTEXT + GIB);
    shell.ok("cuDevicePrimaryCtxRelease_v2 0");
    assert_eq!((sibling.charged(), shell.true_use()), (CONTEXT, 0));
    shell.open(0);
    assert_eq!(sibling.charged(), 2 * CONTEXT);
}

#[test]
fn a_failed_retain_costs_nothing() {
    let lab = Lab::default();
    let mut sibling = lab.tenant("MEMORY=4GiB TENANT=a");
    let mut shell = lab.start("MEMORY=4GiB TENANT=a");
    shell.ok("cuInit 0");
    lab.rig.machine.inject(Fault::calls("cuDevicePrimaryCtxRetain", 999, 1));
    assert_eq!(shell.status("cuDevicePrimaryCtxRetain [0] 0"), 999);
    assert_eq!(sibling.charged(), CONTEXT);
}

#[test]
fn a_reset_frees_what_the_context_owns_but_not_pools_or_vmm() {
    let lab = Lab::default();
    let [mut sibling, mut shell] = [(); 2].map(|()| lab.tenant("MEMORY=8GiB TENANT=a"));
    for path in ["plain", "managed", "array", "mipmap", "module", "stack", "pool-default", "vmm"] {
        shell.hold(path, 256 * MIB);
        shell.hold(path, 1000);
    }
    shell.ok("cuDevicePrimaryCtxReset_v2 0");
    assert_eq!(shell.true_use(), (288 + 258) * MIB);
    assert_sibling_sees_truth(&mut sibling, &shell);
    shell.open(0);
    shell.hold("plain", 1000);
    assert_sibling_sees_truth(&mut sibling, &shell);
}

#[test]
fn every_version_of_create_is_charged_and_every_destroy_credits() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=2GiB");
    let cases = [
        ("cuCtxCreate [0] 0 0", "cuCtxDestroy"),
        ("cuCtxCreate_v2 [0] 0 0", "cuCtxDestroy_v2"),
        ("cuCtxCreate_v3 [0] 0 0 0 0", "cuCtxDetach"),
        ("cuCtxCreate_v4 [0] 0 0 0", "cuCtxDestroy_v2"),
    ];
    for (create, destroy) in cases {
        let context = shell.get(create);
        shell.hold("plain", 600 * MIB);
        assert_eq!(shell.charged(), 2 * CONTEXT + 600 * MIB, "{create}");
        assert_eq!(shell.status(create), OUT_OF_MEMORY, "{create}");
        assert_eq!(shell.get("cuCtxGetCurrent [0]"), context);
        shell.ok(&format!("{destroy} {context}"));
        assert_eq!(shell.charged(), CONTEXT, "{destroy}");
    }
    assert_eq!(lab.rig.machine.record().misuses(shell.pid), 0);
}

#[test]
fn an_attached_context_is_charged_until_its_last_detach() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=2GiB");
    let context = shell.get("cuCtxCreate_v2 [0] 0 0");
    assert_eq!(shell.get("cuCtxAttach [0] 0"), context);
    for contexts in [2, 1] {
        shell.ok(&format!("cuCtxDetach {context}"));
        assert_eq!(shell.charged(), contexts * CONTEXT);
        shell.assert_exact();
    }
}

#[test]
fn a_green_context_keeps_the_primary_one_charged() {
    let lab = Lab::default();
    let mut sibling = lab.tenant("MEMORY=4GiB TENANT=a");
    let mut shell = lab.start("MEMORY=4GiB TENANT=a");
    shell.ok("cuInit 0");
    let (green, _) = enter_green(&mut shell);
    shell.hold("plain", GIB);
    assert!(shell.true_use() > GIB + 500 * MIB);
    assert_sibling_sees_truth(&mut sibling, &shell);
    assert_eq!(shell.refusal("plain", 2 * GIB), OUT_OF_MEMORY);
    shell.ok(&format!("cuGreenCtxDestroy {green}"));
    assert_eq!((sibling.charged(), shell.true_use()), (CONTEXT, 0));
}

#[test]
fn a_quota_below_a_context_gets_one_and_nothing_more() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=100MiB");
    assert_eq!(shell.free_and_total(), (0, 100 * MIB));
    for path in ["plain", "pool-default", "vmm", "array", "context"] {
        assert_eq!(shell.refusal(path, 1), OUT_OF_MEMORY, "{path}");
    }
    assert_eq!(shell.true_use(), lab.rig.machine.spec().context_bytes);
}

#[test]
fn more_processes_are_no_way_past_a_tenants_quota() {
    let lab = Lab::default();
    let mut first = lab.tenant("MEMORY=2GiB TENANT=a");
    let piece = first.hold("plain", 1200 * MIB);
    let mut second = lab.start("MEMORY=2GiB TENANT=a");
    second.ok("cuInit 0");
    assert_eq!(second.status("cuDevicePrimaryCtxRetain [0] 0"), OUT_OF_MEMORY);
    assert_eq!((second.true_use(), first.charged()), (0, CONTEXT + 1200 * MIB));
    first.give(&piece);
    second.open(0);
    assert_eq!(first.charged(), 2 * CONTEXT);
}

#[test]
fn a_gpu_that_the_settings_leave_out_can_be_listed_but_not_used() {
    let lab = Lab::with_gpus(2);
    let mut shell = lab.tenant("MEMORY=0=2GiB");
    assert_eq!(shell.get("cuDeviceTotalMem_v2 [0] 1"), lab.rig.machine.spec().memory_bytes);
    assert_eq!(shell.process.stderr(), "");
    let on_gpu_1 = format!("cuMemCreate [0] {} [1,{}] 0", 2 * MIB, 1_u64 | 1 << 32);
    for command in ["cuDevicePrimaryCtxRetain [0] 1", "cuCtxCreate_v2 [0] 0 1", &on_gpu_1] {
        assert_ne!(shell.status(command), 0, "{command}");
    }
    assert_eq!(lab.rig.machine.record().process(shell.pid, 1).peak_bytes, 0);
}
