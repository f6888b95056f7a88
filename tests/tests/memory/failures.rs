//! The driver fails the shim's own calls. No memory goes uncharged, and no charge is lost or kept.

use crate::{CONTEXT, GIB, MIB, OUT_OF_MEMORY};
use gpufrac_sim::Fault;
use gpufrac_tests::shell::Lab;

const UNKNOWN: u32 = 999;
const ILLEGAL_ADDRESS: u32 = 700;

/// Each way of allocating that makes no such call itself, and what the shim asks on the way.
/// It asks for a stream's GPU only where there are several.
const QUESTIONS: &[(&str, &[&str])] = &[
    ("plain", &["cuCtxGetDevice"]),
    ("pitched", &["cuCtxGetDevice", "cuDeviceGetAttribute"]),
    ("array", &["cuCtxGetDevice", "cuArray3DCreate", "cuArrayGetMemoryRequirements"]),
    ("mipmap", &["cuMipmappedArrayGetMemoryRequirements"]),
    ("module", &["cuCtxGetDevice"]),
    ("pool-default", &["cuStreamIsCapturing", "cuStreamGetDevice", "cuDeviceGetMemPool"]),
    ("pool-per-thread", &["cuCtxGetDevice"]),
    ("graph", &["cuGraphGetNodes", "cuGraphNodeGetType", "cuGraphMemAllocNodeGetParams"]),
];

#[test]
fn a_question_that_fails_once_changes_nothing() {
    let lab = Lab::with_gpus(2);
    let mut shell = lab.tenant("MEMORY=2GiB");
    let afterwards = [
        "cuCtxGetCurrent",
        "cuDeviceGetGraphMemAttribute",
        "cuMemPoolGetAttribute",
        "cuThreadExchangeStreamCaptureMode",
    ];
    for (path, questions) in QUESTIONS {
        for question in questions.iter().chain(&afterwards) {
            let fail = || {
                lab.rig.machine.clear_faults();
                lab.rig.machine.inject(Fault::calls(question, UNKNOWN, 1));
            };
            fail();
            assert_eq!(shell.refusal(path, 2 * GIB), OUT_OF_MEMORY, "{path}, {question}");
            fail();
            let piece = shell.hold(path, 256 * MIB);
            shell.assert_exact();
            shell.give(&piece);
            assert_eq!(shell.charged(), CONTEXT, "{path}, {question}");
        }
    }
}

#[test]
fn a_question_that_keeps_failing_fails_the_request() {
    let lab = Lab::with_gpus(2);
    let mut shell = lab.tenant("MEMORY=1GiB");
    for (path, questions) in QUESTIONS {
        for question in *questions {
            lab.rig.machine.inject(Fault::calls(question, UNKNOWN, u64::MAX));
            assert_eq!(shell.refusal(path, GIB), UNKNOWN.into(), "{path}, {question}");
            lab.rig.machine.clear_faults();
        }
    }
    assert!(lab.rig.machine.record().process(shell.pid, 0).peak_bytes <= CONTEXT);
    lab.rig.machine.inject(Fault::calls("cuCtxGetDevice", UNKNOWN, u64::MAX));
    assert_eq!(shell.status("cuMemGetInfo_v2 [0] [0]"), UNKNOWN.into());
    lab.rig.machine.clear_faults();
    assert_eq!(shell.charged(), CONTEXT);
}

#[test]
fn a_context_that_the_driver_will_not_name_is_not_charged_as_a_new_one() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=2GiB");
    for path in ["plain", "array"] {
        lab.rig.machine.inject(Fault::calls("cuCtxGetCurrent", UNKNOWN, u64::MAX));
        shell.hold(path, 256 * MIB);
        lab.rig.machine.clear_faults();
        shell.assert_exact();
    }
    shell.ok("cuDevicePrimaryCtxReset_v2 0");
    shell.open(0);
    assert_eq!(shell.charged(), CONTEXT);
}

#[test]
fn a_failed_free_or_destroy_keeps_its_charge_until_one_succeeds() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=4GiB");
    for (path, function) in [
        ("plain", "cuMemFree"),
        ("array", "cuArrayDestroy"),
        ("mipmap", "cuMipmappedArrayDestroy"),
        ("pool-default", "cuMemFreeAsync"),
        ("pool-destroyed", "cuMemFreeAsync"),
        ("vmm", "cuMemRelease"),
        ("vmm-released", "cuMemUnmap"),
        ("module", "cuModuleUnload"),
        ("library", "cuLibraryUnload"),
        ("context", "cuCtxDestroy"),
    ] {
        let number = shell.get(&format!("take {path} {}", 256 * MIB));
        let charged = shell.charged();
        lab.rig.machine.inject(Fault::calls(function, ILLEGAL_ADDRESS, 1));
        assert_eq!(shell.status(&format!("give {number}")), ILLEGAL_ADDRESS.into());
        assert_eq!(shell.charged(), charged, "{path}");
        shell.ok(&format!("give {number}"));
        assert_eq!(shell.charged(), CONTEXT, "{path}");
    }
}

#[test]
fn a_primary_context_that_the_driver_will_not_describe_stays_charged() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=2GiB");
    shell.hold("managed", GIB);
    for question in ["cuCtxGetId", "cuDevicePrimaryCtxGetState"] {
        shell.open(0);
        lab.rig.machine.inject(Fault::calls(question, ILLEGAL_ADDRESS, 1));
        shell.ok("cuDevicePrimaryCtxRelease_v2 0");
        assert_eq!(shell.charged(), CONTEXT + GIB, "{question}");
    }
}

#[test]
fn a_question_that_fails_spoils_no_capture() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=2GiB COMPUTE_LIMIT=0.5");
    let stream = shell.get("cuStreamCreate [0] 1");
    let module = shell.get("cuModuleLoadData [0] '.version\t7.0\t.entry\tidle{}");
    let kernel = shell.get(&format!("cuModuleGetFunction [0] {module} 'idle"));
    shell.ok(&format!("cuStreamBeginCapture_v2 {stream} 0"));
    lab.rig.machine.inject(Fault::calls("cuStreamIsCapturing", UNKNOWN, u64::MAX));
    shell.ok(&format!("repeat 500 cuLaunchCooperativeKernel {kernel} 1 1 1 1 1 1 0 {stream} 0"));
    lab.rig.machine.clear_faults();
    lab.rig.machine.inject(Fault::calls("cuThreadExchangeStreamCaptureMode", UNKNOWN, 1));
    shell.hold("module", 4 * MIB);
    assert_eq!(shell.ok("cuThreadExchangeStreamCaptureMode [0]"), [0]);
    let graph = shell.get(&format!("cuStreamEndCapture {stream} [0]"));
    assert_eq!(shell.get(&format!("cuGraphGetNodes {graph} 0 [0]")), 500);
}
