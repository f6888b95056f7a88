//! Local memory and lazily loaded code, which a launch takes.

use crate::{CONTEXT, GIB, MIB, OUT_OF_MEMORY};
use gpufrac_sim::Spec;
use gpufrac_tests::shell::{Lab, Shell};

const INVALID_VALUE: u64 = 1;
/// Two 32-bit ones, for a grid or a block.
const ONES: u64 = 1 | 1 << 32;
/// Frames of these sizes take 16.2 GiB, 1848 MiB, 792 MiB and nothing.
const HUGE: u64 = 64 << 10;
const DEEP: u64 = 8 << 10;
const MIDDLING: u64 = 4 << 10;
const SHALLOW: u64 = 64;

fn ptx(frame_bytes: u64) -> String {
    format!("'.version\t7.0\t.entry\tk{{.local\t.b8\tframe[{frame_bytes}];}}")
}

fn module_and_function(shell: &mut Shell, frame_bytes: u64) -> (u64, u64) {
    let module = shell.get(&format!("cuModuleLoadData [0] {}", ptx(frame_bytes)));
    (module, shell.get(&format!("cuModuleGetFunction [0] {module} 'k")))
}

fn function(shell: &mut Shell, frame_bytes: u64) -> u64 {
    module_and_function(shell, frame_bytes).1
}

/// A `CUkernel`, which no context has loaded yet.
fn kernel(shell: &mut Shell, ptx: &str) -> u64 {
    let library = shell.get(&format!("cuLibraryLoadData [0] {ptx} 0 0 0 0 0 0"));
    shell.get(&format!("cuLibraryGetKernel [0] {library} 'k"))
}

fn stream(shell: &mut Shell) -> u64 {
    shell.get("cuStreamCreate [0] 1")
}

fn launch(shell: &mut Shell, function: u64) -> u64 {
    shell.status(&format!("launch {function} 0"))
}

/// The words of a kernel node's parameters.
fn node_words(function: u64) -> String {
    format!("{function},{ONES},{ONES},{ONES},0,0,0,0,0")
}

/// A graph, and its one node.
fn graph(shell: &mut Shell, function: u64) -> (u64, u64) {
    let graph = shell.get("cuGraphCreate [0] 0");
    let add = format!("cuGraphAddKernelNode_v2 [0] {graph} 0 0 [{}]", node_words(function));
    (graph, shell.get(&add))
}

fn parent(shell: &mut Shell, child: u64) -> (u64, u64) {
    let graph = shell.get("cuGraphCreate [0] 0");
    (graph, shell.get(&format!("cuGraphAddChildGraphNode [0] {graph} 0 0 {child}")))
}

fn instantiate(graph: u64) -> String {
    format!("cuGraphInstantiateWithFlags [0] {graph} 0")
}

fn peak(lab: &Lab, shell: &Shell) -> u64 {
    lab.rig.machine.record().process(shell.pid, 0).peak_bytes
}

/// With NVML's figure by our own PID, by the host's, and with no NVML.
fn labs() -> [Lab; 3] {
    let foreign = Lab::new(&Spec { nvml_foreign_pids: true, ..Spec::default() });
    let without_nvml = Lab::default();
    std::fs::remove_file(without_nvml.rig.driver_dir().join("libnvidia-ml.so.1")).unwrap();
    [Lab::default(), foreign, without_nvml]
}

#[test]
fn no_launch_function_takes_local_memory_beyond_the_quota() {
    let lab = Lab::default();
    for settings in ["MEMORY=2GiB", "MEMORY=2GiB COMPUTE=0.5", "MEMORY=2GiB COMPUTE=off"] {
        let mut shell = lab.tenant(settings);
        let (f, own) = (function(&mut shell, HUGE), stream(&mut shell));
        let mut launches = vec![
            format!("cuLaunch {f}"),
            format!("cuLaunchGrid {f} 1 1"),
            format!("cuLaunchGridAsync {f} 1 1 {own}"),
            format!(
                "cuLaunchCooperativeKernelMultiDevice [{f},{ONES},{ONES},{ONES},0,{own},0] 1 0"
            ),
        ];
        for f in [f, kernel(&mut shell, &ptx(HUGE))] {
            for stream in [0, own] {
                launches.push(format!("launch {f} {stream}"));
                for twin in ["", "_ptsz"] {
                    let config = format!("[{ONES},{ONES},{ONES},0,{stream},0,0]");
                    launches.push(format!("cuLaunchKernelEx{twin} {config} {f} 0 0"));
                    launches.push(format!(
                        "cuLaunchCooperativeKernel{twin} {f} 1 1 1 1 1 1 0 {stream} 0"
                    ));
                }
            }
        }
        for launch in launches {
            assert_eq!(shell.status(&launch), OUT_OF_MEMORY, "{settings}: {launch}");
        }
        assert!(peak(&lab, &shell) < CONTEXT + 8 * MIB);
        let stderr = shell.process.stderr();
        assert!(
            stderr.lines().count() == 1 && stderr.contains("was refused 16.24 GiB"),
            "{stderr}"
        );
        shell.ok("deep 4096");
        shell.assert_exact();
    }
}

#[test]
fn local_memory_is_claimed_by_the_difference_and_charged_once() {
    for lab in labs() {
        let [mut sibling, mut shell] = [(); 2].map(|()| lab.tenant("MEMORY=3GiB TENANT=a"));
        let [middling, deep, again] = [MIDDLING, DEEP, DEEP].map(|it| function(&mut shell, it));
        assert_eq!(launch(&mut shell, middling), 0);
        let block = shell.hold("plain", 512 * MIB);
        assert_eq!(launch(&mut shell, deep), OUT_OF_MEMORY);
        shell.give(&block);
        assert_eq!([deep, again, middling].map(|it| launch(&mut shell, it)), [0; 3]);
        // The sibling sees it at once, though the process has made no call since.
        let true_use = shell.true_use() + sibling.true_use();
        assert!((true_use..true_use + 4 * MIB).contains(&sibling.charged()));
    }
}

#[test]
fn a_kernel_that_just_fits_is_never_refused() {
    let lab = Lab::default();
    let frames = [1025, 1040, 3001, 3002, 3020, 5000];
    let mut roomy = lab.tenant("MEMORY=8GiB");
    let functions = frames.map(|frame| function(&mut roomy, frame));
    for (count, &last) in functions.iter().enumerate() {
        assert_eq!(launch(&mut roomy, last), 0);
        let mut tight = lab.tenant(&format!("MEMORY={}MiB", roomy.true_use().div_ceil(MIB)));
        for &each in &frames.map(|frame| function(&mut tight, frame))[..=count] {
            assert_eq!(launch(&mut tight, each), 0, "{}", tight.process.stderr());
        }
    }
}

#[test]
fn threads_that_launch_together_claim_local_memory_once() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=3GiB");
    let deep = function(&mut shell, DEEP);
    for _ in 0..20 {
        shell.ok(&format!("together 8 {deep}"));
        shell.assert_exact();
        shell.ok("cuCtxSetLimit 0 1024");
    }
}

#[test]
fn a_launch_that_the_driver_rejects_keeps_its_error_and_no_claim() {
    for lab in labs() {
        let mut shell = lab.tenant("MEMORY=3GiB");
        let [deep, impossible] = [DEEP, MIB].map(|frame| function(&mut shell, frame));
        assert_eq!(shell.status(&format!("cuLaunchGrid {deep} 0 0")), INVALID_VALUE);
        assert_eq!(launch(&mut shell, impossible), INVALID_VALUE);
        shell.assert_exact();
        shell.hold("plain", 2 * GIB);
        assert_eq!(launch(&mut shell, deep), OUT_OF_MEMORY);
    }
}

#[test]
fn the_stack_limit_pays_for_a_kernel_until_it_is_lowered() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=3GiB");
    let (deep, own) = (function(&mut shell, DEEP), stream(&mut shell));
    shell.ok(&format!("cuCtxSetLimit 0 {DEEP}"));
    shell.ok(&format!("repeat 100 launch {deep} {own}"));
    shell.ok("cuCtxSetLimit 0 1024");
    shell.hold("plain", GIB);
    assert_eq!(shell.status(&format!("launch {deep} {own}")), OUT_OF_MEMORY);
}

#[test]
fn a_handle_that_comes_back_as_another_kernels_is_checked_again() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=2GiB");
    let own = stream(&mut shell);
    let (module, shallow) = module_and_function(&mut shell, SHALLOW);
    shell.ok(&format!("repeat 100 launch {shallow} {own}"));
    shell.ok(&format!("cuModuleUnload {module}"));
    assert_eq!(function(&mut shell, HUGE), shallow);
    assert_eq!(shell.status(&format!("launch {shallow} {own}")), OUT_OF_MEMORY);
}

#[test]
fn a_kernel_is_checked_in_each_context_that_it_runs_in() {
    let lab = Lab::with_gpus(2);
    let mut shell = lab.tenant("MEMORY=4GiB");
    let deep = kernel(&mut shell, &ptx(DEEP));
    shell.ok(&format!("repeat 100 launch {deep} 0"));
    shell.ok("cuCtxCreate_v2 [0] 0 0");
    assert_eq!(launch(&mut shell, deep), OUT_OF_MEMORY);

    // The stream's context counts, not the thread's.
    shell.open(1);
    let (elsewhere, block) = (stream(&mut shell), shell.hold("plain", 2 * GIB));
    shell.open(0);
    assert_eq!(shell.status(&format!("launch {deep} {elsewhere}")), OUT_OF_MEMORY);
    shell.give(&block);
    shell.ok(&format!("launch {deep} {elsewhere}"));

    shell.ok("cuDevicePrimaryCtxReset_v2 0");
    shell.open(0);
    shell.hold("plain", 2 * GIB);
    assert_eq!(launch(&mut shell, deep), OUT_OF_MEMORY);
}

#[test]
fn a_launch_that_loads_code_beyond_the_quota_is_refused() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=1GiB COMPUTE=off");
    let large =
        kernel(&mut shell, &format!("'.version\t7.0\t.global\t.b8\tt[{GIB}];.entry\tk{{}}"));
    assert_eq!(launch(&mut shell, large), OUT_OF_MEMORY);
    let library = shell.get(&format!("cuKernelGetLibrary [0] {large}"));
    shell.ok(&format!("cuLibraryUnload {library}"));
    assert_eq!(shell.charged(), CONTEXT);
}

#[test]
fn observing_refuses_no_kernel_and_says_that_it_would_have() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=2GiB MODE=observe");
    shell.ok(&format!("deep {HUGE}"));
    assert!(shell.true_use() > 16 * GIB);
    assert!(shell.process.stderr().contains("would have been refused 16.24 GiB"));
}

#[test]
fn no_check_of_local_memory_spoils_a_capture() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=2GiB");
    let [capturing, other] = [(); 2].map(|()| stream(&mut shell));
    let [huge, middling] = [HUGE, MIDDLING].map(|frame| kernel(&mut shell, &ptx(frame)));
    shell.ok(&format!("cuStreamBeginCapture_v2 {capturing} 0"));
    shell.ok(&format!("launch {huge} {capturing}"));
    assert_eq!(shell.status(&format!("launch {huge} {other}")), OUT_OF_MEMORY);
    shell.ok(&format!("launch {middling} {other}"));
    let graph = shell.get(&format!("cuStreamEndCapture {capturing} [0]"));
    assert_eq!(shell.ask(&instantiate(graph)), [OUT_OF_MEMORY, 0]);
    shell.assert_exact();
}

#[test]
fn a_graphs_local_memory_is_checked_when_it_is_instantiated_uploaded_and_launched() {
    for lab in labs() {
        let mut shell = lab.tenant("MEMORY=3GiB");
        let deep = function(&mut shell, DEEP);
        let inner = graph(&mut shell, deep).0;
        for graph in [inner, parent(&mut shell, inner).0] {
            let exec = shell.get(&instantiate(graph));
            let block = shell.hold("plain", GIB);
            let launch = format!("cuGraphLaunch {exec} 0");
            for call in [&instantiate(graph), &format!("cuGraphUpload {exec} 0"), &launch] {
                assert_eq!(shell.status(call), OUT_OF_MEMORY, "{call}");
            }
            shell.give(&block);
            shell.ok(&launch);
            shell.assert_exact();
            shell.ok("cuCtxSetLimit 0 1024");
        }
        assert!(peak(&lab, &shell) <= 3 * GIB);
    }
}

#[test]
fn a_graphs_local_memory_follows_every_kind_of_update() {
    const UPDATE_ERROR: u64 = 1;
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=3GiB");
    let functions = [SHALLOW, DEEP].map(|frame| function(&mut shell, frame));
    let [(shallow, node), (deep, _)] = functions.map(|function| graph(&mut shell, function));
    let (outer, child) = parent(&mut shell, shallow);
    let words = functions.map(node_words);
    let spare = ["0"; 20].join(",");
    // Each changes a graph to the shallow kernel, and to the deep one.
    let updates = [
        (shallow, "cuGraphExecUpdate", [shallow, deep].map(|it| format!("{it} [0] [0]"))),
        (shallow, "cuGraphExecUpdate_v2", [shallow, deep].map(|it| format!("{it} [0,0,0]"))),
        (
            shallow,
            "cuGraphExecKernelNodeSetParams",
            words.clone().map(|it| format!("{node} [{it}]")),
        ),
        (
            shallow,
            "cuGraphExecKernelNodeSetParams_v2",
            words.clone().map(|it| format!("{node} [{it}]")),
        ),
        (shallow, "cuGraphExecNodeSetParams", words.map(|it| format!("{node} [0,0,{it},{spare}]"))),
        (
            outer,
            "cuGraphExecChildGraphNodeSetParams",
            [shallow, deep].map(|it| format!("{child} {it}")),
        ),
    ];
    for (graph, name, arguments) in updates {
        let exec = shell.get(&instantiate(graph));
        let [to_shallow, to_deep] = arguments.map(|it| format!("{name} {exec} {it}"));
        let launch = format!("cuGraphLaunch {exec} 0");
        shell.ok(&launch);
        shell.ok(&to_deep);
        let block = shell.hold("plain", GIB);
        assert_eq!(shell.status(&launch), OUT_OF_MEMORY, "{name}");
        shell.ok(&to_shallow);
        shell.ok(&launch);
        let refused = shell.ask(&to_deep);
        assert_eq!(refused[0], OUT_OF_MEMORY, "{name}");
        assert!(
            !name.contains("Update")
                || refused[1..].iter().any(|it| it & 0xffff_ffff == UPDATE_ERROR)
        );
        shell.ok(&launch);
        shell.give(&block);
    }
    assert!(peak(&lab, &shell) < 2 * GIB);
}
