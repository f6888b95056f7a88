//! The simulated driver keeps to `cuda.h`, so that a shim which doesn't is found out.

use crate::{GIB, MIB};
use gpufrac_tests::shell::{Lab, Shell};

const INVALID_VALUE: u64 = 1;
const NOT_INITIALIZED: u64 = 3;
const INVALID_DEVICE: u64 = 101;
const INVALID_CONTEXT: u64 = 201;
const NOT_SUPPORTED: u64 = 801;
const STREAM_DETACHED: u64 = 917;
const PAGE: u64 = 2 * MIB;
/// A format and a number of channels, as one word.
const FLOATS: u64 = 0x20 | 1 << 32;

/// In each call, `?` stands first for a word that the header forbids, and then for one that it allows.
#[track_caller]
fn assert_rules(shell: &mut Shell, rules: &[(String, &str, u64, &str)]) {
    for (call, bad, error, good) in rules {
        assert_eq!(shell.status(&call.replace('?', bad)), *error, "{call} with {bad}");
        shell.ok(&call.replace('?', good));
    }
}

/// The commonest rule.
fn invalid<'a>(
    call: impl Into<String>,
    bad: &'a str,
    good: &'a str,
) -> (String, &'a str, u64, &'a str) {
    (call.into(), bad, INVALID_VALUE, good)
}

#[test]
fn nothing_but_look_ups_works_before_cuinit() {
    let lab = Lab::default();
    let mut shell = lab.spawn(&mut lab.rig.bare(&lab.program));
    for call in gpufrac_tests::bad_calls(&lab.rig.driver_dir(), "3") {
        if !call.starts_with("cuInit") && !call.starts_with("cuGetProcAddress") {
            let status = shell.status(&call);
            assert!([NOT_INITIALIZED, NOT_SUPPORTED].contains(&status), "{call}: {status}");
        }
    }
    shell.ok("cuDriverGetVersion [0]");
}

#[test]
fn reserved_and_unknown_flags_are_rejected() {
    let lab = Lab::default();
    let mut shell = lab.bare();
    let (block, host) = (shell.hold("plain", MIB).handle, shell.get("cuMemHostAlloc [0] 64 2"));
    let managed = shell.hold("managed", MIB).handle;
    let shareable = shell.get(&format!("cuMemCreate [0] {PAGE} [{},1] 0", 1_u64 | 1 << 32));
    let base = shell.get(&format!("cuMemAddressReserve [0] {PAGE} 0 0 0"));
    let graph = shell.get("cuGraphCreate [0] 0");
    let rules = [
        invalid(format!("cuMemCreate [0] {PAGE} [1,1] ?"), "1", "0"),
        invalid(format!("cuMemAddressReserve [0] {PAGE} 0 0 ?"), "1", "0"),
        invalid(format!("cuMemMap {base} {PAGE} 0 {shareable} ?"), "1", "0"),
        invalid(format!("cuMemExportToShareableHandle [0] {shareable} 1 ?"), "1", "0"),
        invalid("cuMemGetAllocationGranularity [0] [1,1] ?", "2", "1"),
        invalid("cuMemHostAlloc [0] 64 ?", "8", "7"),
        invalid(format!("cuMemHostGetDevicePointer_v2 [0] {host} ?"), "1", "0"),
        invalid(format!("cuMemPrefetchAsync_v2 {managed} 64 1 ? 0"), "1", "0"),
        invalid(format!("cuStreamAttachMemAsync 0 {managed} 0 ?"), "4", "1"),
        invalid(format!("cuStreamWriteValue32_v2 0 {block} 1 ?"), "2", "1"),
        invalid(format!("cuStreamWaitValue32_v2 0 {block} 1 ?"), "4", "1"),
        invalid("cuStreamBatchMemOp_v2 0 1 [6] ?", "1", "0"),
        invalid("cuGraphCreate [0] ?", "1", "0"),
        invalid(format!("cuGraphInstantiateWithFlags [0] {graph} ?"), "2", "9"),
        invalid("cuCtxSetFlags ?", "3", "2"),
        invalid("cuCtxAttach [0] ?", "1", "0"),
    ];
    assert_rules(&mut shell, &rules);
}

#[test]
fn shapes_places_and_ranges_are_checked() {
    let lab = Lab::default();
    let mut shell = lab.bare();
    let (block, managed) = (shell.hold("plain", MIB).handle, shell.hold("managed", MIB).handle);
    let (plain_word, managed_word) = (block.to_string(), managed.to_string());
    let (module, stream) = (shell.hold("module", 64).handle, shell.get("cuStreamCreate [0] 1"));
    let kernel = shell.get(&format!("cuModuleGetFunction [0] {module} 'mark"));
    let array = shell.get(&format!("cuArray3DCreate_v2 [0] [64,64,0,{FLOATS},128]"));
    let [ordinary, tiles] = [0, 1 << 16]
        .map(|usage| shell.get(&format!("cuMemCreate [0] {PAGE} [1,1,0,{usage}] 0")).to_string());
    let (sharing, stream) = (1_u64 | 1 << 32, stream.to_string());
    let batch = format!("cuMemcpyBatchAsync_v2 [{block}] [{managed}] [8] 1");
    let several = |stream| format!("[{kernel},{sharing},{sharing},{sharing},0,{stream},0]");
    let rules = [
        invalid(format!("cuArray3DCreate_v2 [0] [8,8,?,{FLOATS},4]"), "5", "6"),
        invalid(format!("cuArray3DCreate_v2 [0] [8,?,12,{FLOATS},5]"), "4", "8"),
        invalid(format!("cuArray3DCreate_v2 [0] [8,0,4,{FLOATS},?]"), "0", "1"),
        invalid(format!("cuArray3DCreate_v2 [0] [8,8,?,{FLOATS},8]"), "2", "0"),
        invalid(format!("cuMemCreate [0] {PAGE} [1,?] 0"), "4", "3"),
        invalid(format!("cuMemCreate [0] {PAGE} [{sharing},?] 0"), "2", "3"),
        invalid(format!("cuMemPoolCreate [0] [{sharing},?]"), "2", "1"),
        invalid("cuMemAddressReserve [0] ? 0 0 0", "1000", "65536"),
        invalid(format!("cuMemMapArrayAsync [0,{array},0,0,0,0,0,1,?,0,1] 1 0"), &ordinary, &tiles),
        invalid(format!("cuMemMapArrayAsync [0,{array},0,0,0,0,0,1,{tiles},0,?] 1 0"), "2", "1"),
        invalid(format!("cuMemMapArrayAsync [0,{array},0,0,0,0,0,2,?,0,1] 1 0"), &tiles, "0"),
        invalid(format!("cuModuleGetGlobal_v2 0 ? {module} 'table"), "0", "[0]"),
        invalid(format!("cuFuncSetAttribute {kernel} 8 ?"), "1048576", "65536"),
        invalid("cuPointerGetAttribute [0] 4 ?", &plain_word, &managed_word),
        invalid("cuStreamWriteValue32_v2 0 ? 1 0", &managed_word, &plain_word),
        invalid(format!("cuStreamAttachMemAsync 0 {managed} ? 1"), "64", "0"),
        (format!("cuMemPrefetchAsync {managed} 64 ? 0"), "9", INVALID_DEVICE, "0"),
        invalid(format!("cuMemsetD2D32_v2 {block} ? 0 4 2"), "18", "20"),
        invalid(
            format!("cuMemcpy2D_v2 [?,0,2,0,{block},0,64,0,0,2,0,{managed},0,64,32,2]"),
            "33",
            "32",
        ),
        invalid(format!("{batch} [1] [0] 1 ?"), "0", &stream),
        invalid(format!("{batch} [?] [0] 1 {stream}"), "0", "1"),
        invalid(format!("{batch} [1] [?] 1 {stream}"), "1", "0"),
        invalid(format!("cuLaunchCooperativeKernelMultiDevice {} 1 0", several("?")), "2", &stream),
        invalid(format!("cuLaunchCooperativeKernelMultiDevice {} ? 0", several(&stream)), "2", "1"),
    ];
    assert_rules(&mut shell, &rules);
}

#[test]
fn graphs_keep_the_rules_of_their_nodes() {
    let lab = Lab::default();
    let mut shell = lab.bare();
    let [graph, other] = [(); 2].map(|()| shell.get("cuGraphCreate [0] 0"));
    let block = shell.hold("plain", MIB).handle.to_string();
    let description = format!("1,1,0,0,0,0,0,0,0,0,0,0,0,{GIB},0");
    let added = shell.ok(&format!("cuGraphAddMemAllocNode [0] {graph} 0 0 [{description}]"));
    let (node, address) = (added[0], added[15].to_string());
    let rules = [
        invalid(format!("cuGraphAddEmptyNode [0] {graph} [{node},{node}] ?"), "2", "1"),
        invalid(format!("cuGraphAddMemFreeNode [0] {graph} [{node}] 1 ?"), &block, &address),
        invalid(format!("cuGraphGetEdges {graph} ? [0] [1]"), "0", "[0]"),
        invalid(format!("cuGraphGetEdges_v2 {graph} 0 0 ? [1]"), "[0]", "0"),
        invalid(format!("cuGraphInstantiateWithFlags [0] {graph} ?"), "4", "0"),
    ];
    assert_rules(&mut shell, &rules);
    for freer in [graph, other] {
        let again = format!("cuGraphAddMemFreeNode [0] {freer} 0 0 {address}");
        assert_eq!(shell.status(&again), INVALID_VALUE);
    }
    let resize = format!("cuGraphNodeSetParams {node} [10,0,{description}]");
    assert_eq!(shell.status(&resize), NOT_SUPPORTED);
}

#[test]
fn a_context_that_is_not_its_own_peer_or_not_current_is_refused() {
    let lab = Lab::with_gpus(2);
    let mut shell = lab.bare();
    let [first, second] = [0, 1].map(|device| shell.get(&format!("cuCtxCreate_v2 [0] 0 {device}")));
    let [first, second] = [first, second].map(|context| context.to_string());
    let rules = [
        ("cuCtxEnablePeerAccess ? 0".into(), &*second, INVALID_CONTEXT, &*first),
        ("cuCtxDetach ?".into(), &*first, INVALID_CONTEXT, &*second),
    ];
    assert_rules(&mut shell, &rules);
}

#[test]
fn default_streams_follow_a_green_context_and_its_own_outlive_it_only_to_be_destroyed() {
    let lab = Lab::default();
    let mut shell = lab.bare();
    let (green, context) = crate::contexts::enter_green(&mut shell);
    assert_eq!(shell.get("cuStreamGetCtx 0 [0]"), context);
    assert_eq!(shell.get("cuStreamGetGreenCtx 0 [0]"), green);
    assert_eq!(
        shell.get("cuGreenCtxGetId 0 [0]"),
        shell.get(&format!("cuGreenCtxGetId {green} [0]"))
    );
    let stream = shell.get("cuStreamCreate [0] 1");
    shell.ok(&format!("cuGreenCtxDestroy {green}"));
    assert_eq!(shell.status(&format!("cuStreamGetCtx {stream} [0]")), STREAM_DETACHED);
    shell.ok(&format!("cuStreamDestroy_v2 {stream}"));
}
