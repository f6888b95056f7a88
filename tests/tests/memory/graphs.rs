//! Allocations in graphs, and captures that the quota must leave alone.

use crate::{CONTEXT, GIB, MIB, OUT_OF_MEMORY};
use gpufrac_tests::shell::{Lab, Shell};

/// Captures `sizes` as allocations, each freed before the next if `are_freed`. Returns the graph.
fn capture(shell: &mut Shell, stream: u64, sizes: &[u64], are_freed: bool) -> u64 {
    shell.ok(&format!("cuStreamBeginCapture_v2 {stream} 0"));
    for bytes in sizes {
        let address = shell.get(&format!("cuMemAllocAsync [0] {bytes} {stream}"));
        if are_freed {
            shell.ok(&format!("cuMemFreeAsync {address} {stream}"));
        }
    }
    shell.get(&format!("cuStreamEndCapture {stream} [0]"))
}

#[test]
fn a_captured_allocation_over_the_quota_is_refused_before_it_takes_anything() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=1GiB");
    let stream = shell.get("cuStreamCreate [0] 1");
    let graph = capture(&mut shell, stream, &[2 * GIB], true);
    let exec = shell.get(&format!("cuGraphInstantiateWithFlags [0] {graph} 0"));
    for function in ["cuGraphUpload", "cuGraphUpload_ptsz", "cuGraphLaunch", "cuGraphLaunch_ptsz"] {
        assert_eq!(
            shell.status(&format!("{function} {exec} {stream}")),
            OUT_OF_MEMORY,
            "{function}"
        );
    }
    let uploading = format!("cuGraphInstantiateWithParams [0] {graph} [2,{stream},7,7]");
    shell.ok(&format!("cuGraphExecDestroy {exec}"));
    // No node is blamed, and the result says that the status tells why.
    assert_eq!(shell.ask(&uploading), [OUT_OF_MEMORY, 0, 2, stream, 0, 1]);
    assert!(lab.rig.machine.record().process(shell.pid, 0).peak_bytes <= CONTEXT);
}

#[test]
fn allocations_in_a_child_graph_count_as_its_parents() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=2GiB");
    let stream = shell.get("cuStreamCreate [0] 1");
    for (bytes, status) in [(2 * GIB, OUT_OF_MEMORY), (GIB, 0)] {
        let child = capture(&mut shell, stream, &[bytes], true);
        let parent = shell.get("cuGraphCreate [0] 0");
        // A node that takes the child over, as one that allocates requires.
        shell.ok(&format!("cuGraphAddNode [0] {parent} 0 0 [4,0,{child},1]"));
        let exec = shell.get(&format!("cuGraphInstantiateWithFlags [0] {parent} 0"));
        assert_eq!(shell.status(&format!("cuGraphLaunch {exec} {stream}")), status);
    }
    assert_eq!(shell.charged(), CONTEXT + GIB);
    assert!(lab.rig.machine.record().process(shell.pid, 0).peak_bytes <= CONTEXT + GIB);
}

#[test]
fn a_graph_is_charged_for_its_peak_not_its_sum() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=2GiB");
    let stream = shell.get("cuStreamCreate [0] 1");
    let graph = capture(&mut shell, stream, &[GIB; 8], true);
    let exec = shell.get(&format!("cuGraphInstantiateWithFlags [0] {graph} 0"));
    shell.ok(&format!("repeat 100 cuGraphLaunch {exec} {stream}"));
    shell.ok("cuCtxSynchronize");
    assert_eq!(shell.charged(), CONTEXT + GIB);
    shell.assert_exact();

    // After a trim it needs its memory afresh.
    shell.ok("cuDeviceGraphMemTrim 0");
    shell.hold("plain", GIB);
    assert_eq!(shell.status(&format!("cuGraphLaunch {exec} {stream}")), OUT_OF_MEMORY);
    assert!(lab.rig.machine.record().process(shell.pid, 0).peak_bytes <= 2 * GIB);
}

#[test]
fn memory_that_one_graph_still_holds_is_not_counted_as_free_for_the_next() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=2GiB");
    shell.hold("graph", GIB);
    assert_eq!(shell.refusal("graph", 800 * MIB), OUT_OF_MEMORY);
    assert_eq!(shell.charged(), CONTEXT + GIB);
    shell.assert_exact();
}

#[test]
fn the_quotas_own_calls_spoil_no_capture() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=2GiB");
    let [stream, other] = [(); 2].map(|()| shell.get("cuStreamCreate [0] 1"));
    shell.hold("pool-default", MIB);
    shell.ok(&format!("cuStreamBeginCapture_v2 {stream} 0"));
    shell.ok(&format!("cuMemAllocAsync [0] {MIB} {stream}"));
    let module = shell.hold("module", 64 * MIB);
    shell.hold("library", 64 * MIB);
    shell.give(&module);
    assert_eq!(shell.refusal("module", 2 * GIB), OUT_OF_MEMORY);
    assert_eq!(shell.status(&format!("cuMemAllocAsync [0] {} {other}", 2 * GIB)), OUT_OF_MEMORY);
    // Long enough for the helper thread to take a sample.
    std::thread::sleep(std::time::Duration::from_millis(1300));
    shell.ok(&format!("cuStreamEndCapture {stream} [0]"));
}
