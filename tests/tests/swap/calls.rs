//! What each kind of call does in a process that is swapped out.

use super::*;
use gpufrac_tests::{declared_functions, exports_of, shim};

#[test]
fn every_function_of_the_drivers_has_an_export_that_leads_through_the_gate() {
    let exports = exports_of(&shim());
    let missing: Vec<_> = declared_functions().filter(|name| !exports.contains(*name)).collect();
    assert_eq!(missing, ["nvmlErrorString"]);
}

#[test]
fn a_call_with_no_hook_brings_it_back_however_it_was_found() {
    let lab = lab();
    let program = lab.rig.compile("swap/unhooked", &["-lcuda"]);
    let mut shell = lab.spawn(&mut lab.rig.tenant(program, "SWAP=on"));
    assert_eq!(shell.process.line(), "ready");
    for (way, restores) in ["linked", "dlsym", "default", "resolver"].into_iter().zip(1..) {
        assert_eq!(swap_out(&lab, &shell), None);
        assert_eq!(shell.process.ask(way), "intact", "{way}");
        assert_eq!(record(&lab, &shell).restores, restores);
    }
    assert_unharmed(&lab, &shell);
}

#[test]
fn polling_is_answered_and_brings_nobody_back() {
    let lab = lab();
    let mut chat = Model::load(&lab, "chat", 16);
    let shell = &mut chat.shell;
    let event = shell.get("cuEventCreate [0] 0");
    shell.ok(&format!("cuEventRecord {event} 0"));
    shell.ok("cuCtxSynchronize");
    shell.ok("nvmlInit_v2");
    let gpu = shell.get("nvmlDeviceGetHandleByIndex_v2 0 [0]");
    let polls = [
        "cuMemGetInfo_v2 [0] [0]".into(),
        format!("cuEventQuery {event}"),
        "cuStreamQuery 0".into(),
        "cuCtxGetDevice [0]".into(),
        "cuDeviceTotalMem_v2 [0] 0".into(),
        "nvmlInit_v2".into(),
        "nvmlDeviceGetCount_v2 [0]".into(),
        "nvmlDeviceGetHandleByIndex_v2 0 [0]".into(),
        "nvmlDeviceGetHandleByIndex_v2 9 [0]".into(),
        format!("nvmlDeviceGetName {gpu} [0,0,0,0,0,0,0,0] 64"),
        format!("nvmlDeviceGetMemoryInfo {gpu} [0,0,0]"),
        format!("nvmlDeviceGetMemoryInfo {gpu} 0"),
        format!("nvmlDeviceGetEnforcedPowerLimit {gpu} [0]"),
        format!("nvmlDeviceGetUtilizationRates {gpu} [0]"),
        format!("nvmlDeviceGetComputeRunningProcesses_v3 {gpu} [0] 0"),
        "nvmlShutdown".into(),
    ];
    let resident = polls.each_ref().map(|poll: &String| shell.ask(poll));
    assert_eq!(swap_out(&lab, shell), None);
    assert_eq!(polls.each_ref().map(|poll| shell.ask(poll)), resident);
    assert!(is_out(&lab, shell));
    assert_unharmed(&lab, shell);

    // Neither a function nor a handle that the companion doesn't know can hang it.
    for (odd, restores) in
        [format!("nvmlDeviceGetMaxMigDeviceCount {gpu} [0]"), "nvmlDeviceGetIndex 8 [0]".into()]
            .iter()
            .zip(1..)
    {
        swap_out(&lab, shell);
        let woken = shell.ask(odd);
        assert_eq!((woken, record(&lab, shell).restores), (shell.ask(odd), restores));
    }
    chat.answer();
    assert_unharmed(&lab, &chat.shell);
}

#[test]
fn a_process_that_only_polls_is_idle() {
    // At this speed a turn would outlast the test's patience.
    let lab = Lab::new(&card(1));
    let mut fixed = lab.tenant("MEMORY=21GiB");
    fixed.assert_exact();
    let mut poller = Model::with(&lab, "SWAP=on", 1);
    poller.shell.process.send("repeat 100000000000 cuMemGetInfo_v2 [0] [0]");
    let _late = Model::with(&lab, "SWAP=on", 1);
    let polled = in_table(&lab, &poller.shell).swap;
    assert_eq!((polled.residence, polled.wait), (Residence::SwappedOut, None));
    assert!(polled.idle_at + 500 < gpufrac_table::now_ms());
    assert_unharmed(&lab, &poller.shell);
}

#[test]
fn a_driver_that_blocks_even_the_lightest_calls_hangs_nobody() {
    let lab = Lab::new(&Spec { lock_blocks_every_call: true, ..card(1000) });
    let mut chat = Model::load(&lab, "chat", 16);
    for _ in 0..3 {
        assert_eq!(swap_out(&lab, &chat.shell), None);
        assert_eq!(chat.shell.get("cuCtxGetDevice [0]"), 0);
    }
    assert_eq!(record(&lab, &chat.shell).blocked_cuda_calls, 1);
    chat.answer();
}

#[test]
fn no_call_of_any_thread_slips_into_a_locked_driver() {
    let lab = Lab::new(&card(100_000));
    let program = lab.rig.compile("swap/threads", &["-lcuda"]);
    let mut shell = lab.spawn(&mut lab.rig.tenant(program, "SWAP=on"));
    assert_eq!(shell.process.line(), "ready");
    for _ in 0..40 {
        assert_eq!(swap_out(&lab, &shell), None);
        wait_until(&lab, &shell, Residence::Resident);
    }
    assert_unharmed(&lab, &shell);
    assert_eq!(record(&lab, &shell).checkpoints, 40);
    shell.process.finish().succeeded();
}

#[test]
fn it_forks_and_exits_without_coming_back_and_has_no_child_to_wait_for() {
    let lab = lab();
    let mut chat = Model::load(&lab, "chat", 16);
    let pid = chat.shell.pid;
    assert_eq!(swap_out(&lab, &chat.shell), None);
    assert_eq!(chat.shell.ask("fork exit")[0], 0);
    for task in std::fs::read_dir(format!("/proc/{pid}/task")).unwrap() {
        let children = std::fs::read_to_string(task.unwrap().path().join("children"));
        assert_eq!(children.unwrap_or_default(), "");
    }
    assert_eq!(chat.shell.process.finish().succeeded().stderr, "");
    let ended = lab.rig.machine.record().checkpoint(pid);
    assert_eq!((ended.restores, ended.host_bytes), (0, 0));
}
