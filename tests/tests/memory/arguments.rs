//! A call that the driver rejects gets the driver's own answer, whatever the state of the quota.

use crate::{GIB, MIB, OUT_OF_MEMORY};
use gpufrac_tests::bad_calls;
use gpufrac_tests::shell::{Lab, Shell};

const ROOMY: &str = "MEMORY=2GiB COMPUTE_LIMIT=0.5";
/// Less than a context, so that anything which takes memory is over it.
const FULL: &str = "MEMORY=100MiB LOG=error";
const ILLEGAL_ADDRESS: u64 = 700;

fn open(shell: &mut Shell) {
    shell.open(0);
}

fn open_and_fault(shell: &mut Shell) {
    shell.open(0);
    fault(shell);
}

fn fault(shell: &mut Shell) {
    let module = shell.get("cuModuleLoadData [0] '.version\t7.0\t.entry\tsim_fault{}");
    let kernel = shell.get(&format!("cuModuleGetFunction [0] {module} 'sim_fault"));
    shell.ok(&format!("cuLaunchCooperativeKernel {kernel} 1 1 1 1 1 1 0 0 0"));
    assert_eq!(shell.status("cuCtxSynchronize"), ILLEGAL_ADDRESS);
}

/// Makes every bad call that fails without the shim, once `prepare` has run. Returns the tenant.
fn assert_same_errors<'a>(lab: &'a Lab, settings: &str, prepare: fn(&mut Shell)) -> Shell<'a> {
    let start = |mut shell| {
        prepare(&mut shell);
        shell
    };
    let bare = || start(lab.spawn(&mut lab.rig.bare(&lab.program)));
    let (mut judge, mut tenant) = (bare(), start(lab.start(settings)));
    let (true_use, mut differences) = (tenant.true_use(), Vec::new());
    for call in bad_calls(&lab.rig.driver_dir(), "3") {
        match judge.status(&call) {
            // It may have left a state that the tenant is not in.
            0 if ["Init", "Ctx", "Capture"].iter().any(|word| call.contains(word)) => {
                judge = bare();
            }
            0 => {}
            error => match tenant.status(&call) {
                status if status == error => {}
                // Only the driver knows what is wrong with these, and to ask could take memory.
                OUT_OF_MEMORY
                    if settings == FULL
                        && ["cuCtxCreate", "cuMemAlloc "]
                            .iter()
                            .any(|name| call.starts_with(name)) => {}
                status => differences.push(format!("{call}: {status}, not {error}")),
            },
        }
    }
    assert!(differences.is_empty(), "{differences:#?}");
    assert_eq!(tenant.true_use(), true_use);
    tenant
}

#[test]
fn every_hook_gives_the_drivers_error_before_cuinit_and_without_a_context() {
    let lab = Lab::default();
    assert_same_errors(&lab, ROOMY, |_| {});
    assert_same_errors(&lab, ROOMY, |shell| _ = shell.ok("cuInit 0"));
}

#[test]
fn every_hook_gives_the_drivers_error_for_bad_arguments_and_charges_nothing() {
    assert_same_errors(&Lab::default(), ROOMY, open).assert_exact();
}

#[test]
fn every_hook_gives_the_drivers_error_for_bad_arguments_at_a_full_quota() {
    assert_same_errors(&Lab::default(), FULL, open);
}

#[test]
fn every_hook_gives_the_drivers_error_after_a_kernel_has_faulted() {
    assert_same_errors(&Lab::default(), ROOMY, open_and_fault);
}

#[test]
fn a_request_that_is_both_bad_and_over_the_quota_is_called_bad() {
    let lab = Lab::default();
    let [bare, tenant] = [lab.bare(), lab.tenant("MEMORY=1GiB")].map(|mut shell| {
        let blocking = shell.get("cuStreamCreate [0] 0");
        let statuses = [
            format!("cuMemAlloc_v2 0 {GIB}"),
            format!("cuMemAllocPitch_v2 [0] 0 {MIB} 1024 4"),
            format!("cuMemAllocPitch_v2 [0] [0] {MIB} 1024 3"),
            format!("cuMemAllocManaged [0] {GIB} 0"),
            format!("cuMemAllocAsync [0] {GIB} 12345"),
            format!("cuMemCreate 0 {GIB} [1,1] 0"),
            format!("cuMemCreate [0] {GIB} [1,1] 1"),
            format!("cuMemCreate [0] {} [1,1] 0", GIB + 1),
            format!("cuArrayCreate_v2 0 [16384,16384,{}]", 0x20_u64 | 1 << 32),
            format!("cuCtxSetLimit 0 {GIB}"),
            "cuCtxCreate_v2 0 0 0".into(),
            // The legacy stream can't be used during this capture.
            format!("cuStreamBeginCapture_v2 {blocking} 0"),
            format!("cuMemAllocAsync [0] {GIB} 0"),
        ]
        .map(|call| shell.status(&call));
        (statuses, shell.process.stderr())
    });
    assert!(!bare.0.contains(&OUT_OF_MEMORY));
    assert_eq!(tenant, bare);
}

#[test]
fn after_a_fault_a_request_over_the_quota_reports_the_fault() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=1GiB");
    let stream = shell.get("cuStreamCreate [0] 1");
    fault(&mut shell);
    for call in [
        format!("cuMemAlloc_v2 [0] {GIB}"),
        format!("cuMemAllocManaged [0] {GIB} 1"),
        format!("cuMemAllocAsync [0] {GIB} {stream}"),
        format!("cuMemCreate [0] {GIB} [1,1] 0"),
        "cuCtxSetLimit 0 8192".into(),
    ] {
        assert_eq!(shell.status(&call), ILLEGAL_ADDRESS, "{call}");
    }
    assert_eq!(shell.process.stderr(), "");
}

#[test]
fn what_a_refusal_takes_back_leaves_no_handle_behind() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=1GiB");
    let image = format!("'.version\t7.0\t.global\t.b8\ttable[{GIB}];");
    assert_eq!(shell.ask(&format!("cuModuleLoadData [7] {image}")), [OUT_OF_MEMORY, 0]);
    // These rows would fit, but for a pitch that the shim can't learn beforehand.
    lab.rig.machine.inject(gpufrac_sim::Fault::calls("cuDeviceGetAttribute", 1, 1));
    let rows = shell.free() / 300;
    let answer = shell.ask(&format!("cuMemAllocPitch_v2 [7] [0] 100 {rows} 4"));
    assert_eq!(answer[..2], [OUT_OF_MEMORY, 0]);
    // One that never reaches the driver writes nothing.
    assert_eq!(shell.ask(&format!("cuMemAlloc_v2 [7] {GIB}")), [OUT_OF_MEMORY, 7]);
    shell.assert_exact();
}

#[test]
fn a_failed_look_up_does_not_let_a_lazy_library_in_unmeasured() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=1GiB");
    let image = format!("'.version\t7.0\t.global\t.b8\ttable[{GIB}];");
    let library = shell.get(&format!("cuLibraryLoadData [0] {image} 0 0 0 0 0 0"));
    lab.rig.machine.inject(gpufrac_sim::Fault::calls("cuLibraryGetGlobal", 1, 1));
    let look_up = format!("cuLibraryGetGlobal [0] [0] {library} 'table");
    assert_eq!([shell.status(&look_up), shell.status(&look_up)], [1, OUT_OF_MEMORY]);
}

#[test]
fn a_limit_that_no_card_could_give_is_still_held_to_the_quota() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=1GiB");
    let heap_bytes = shell.get("cuCtxGetLimit [0] 2");
    assert_eq!(shell.status(&format!("cuCtxSetLimit 2 {}", 1024 * GIB)), OUT_OF_MEMORY);
    assert_eq!(shell.get("cuCtxGetLimit [0] 2"), heap_bytes);
}
