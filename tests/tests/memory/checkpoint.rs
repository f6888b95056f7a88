//! The simulated driver's checkpoint API, with no shim.

use crate::{GIB, MIB, OUT_OF_MEMORY};
use gpufrac_sim::card::Card;
use gpufrac_sim::{CheckpointRecord, Fault, ProcessState, Spec, Timing};
use gpufrac_tests::shell::{Lab, Shell};
use gpufrac_tests::{Process, eventually};
use std::os::unix::process::ExitStatusExt;

const INVALID_VALUE: u64 = 1;
const NOT_INITIALIZED: u64 = 3;
const OPERATING_SYSTEM: u64 = 304;
const ILLEGAL_STATE: u64 = 401;
const NOT_READY: u64 = 600;
const NOT_SUPPORTED: u64 = 801;
const STEPS: [&str; 4] = ["Lock", "Checkpoint", "Restore", "Unlock"];

fn quick() -> Spec {
    Spec { timing: Timing::H100.with_faster_swaps(1000), ..Spec::of_model("RTX4090").unwrap() }
}

fn call(shell: &Shell, step: &str, arguments: &str) -> String {
    format!("cuCheckpointProcess{step} {} {arguments}", shell.pid)
}

#[track_caller]
fn step(shell: &mut Shell, step: &str) -> u64 {
    shell.status(&call(shell, step, "0"))
}

#[track_caller]
fn steps(shell: &mut Shell, steps: &[&str]) {
    for name in steps {
        assert_eq!(step(shell, name), 0, "{name}");
    }
}

fn state(shell: &mut Shell) -> u64 {
    shell.get(&call(shell, "GetState", "[0]"))
}

fn record(lab: &Lab, shell: &Shell) -> CheckpointRecord {
    lab.rig.machine.record().checkpoint(shell.pid)
}

/// What the host has lost, by the `meminfo` that the machine's variables point to.
fn host_use(lab: &Lab) -> u64 {
    let (_, root) = lab.rig.machine.env().into_iter().find(|it| it.0 == "GPUFRAC_SYSROOT").unwrap();
    let text = std::fs::read_to_string(std::path::Path::new(&root).join("proc/meminfo")).unwrap();
    let bytes = |name| {
        let line = text.lines().find_map(|line| line.strip_prefix(name)).unwrap();
        line.trim().strip_suffix(" kB").unwrap().parse::<u64>().unwrap() * 1024
    };
    assert_eq!(bytes("MemTotal:"), lab.rig.machine.spec().host_memory_bytes);
    bytes("MemTotal:") - bytes("MemAvailable:")
}

#[track_caller]
fn assert_blocks_for_ever(lab: &Lab, shell: &mut Shell) {
    shell.process.send("cuCtxSynchronize");
    eventually("a blocked call", || (record(lab, shell).blocked_cuda_calls == 1).then_some(()));
    assert_eq!(shell.process.try_line(), None);
}

#[test]
fn each_step_needs_its_state_and_may_come_from_any_thread() {
    let lab = Lab::new(&quick());
    let mut shell = lab.spawn(&mut lab.rig.bare(&lab.program));
    assert_eq!(step(&mut shell, "Lock"), NOT_INITIALIZED);
    shell.open(0);
    let allowed: [&[&str]; 4] =
        [&["Lock"], &["Checkpoint", "Unlock"], &["Restore"], &["Checkpoint", "Unlock"]];
    for ((next, allowed), after) in STEPS.into_iter().zip(allowed).zip([1, 2, 1, 0]) {
        for wrong in STEPS.into_iter().filter(|it| !allowed.contains(it)) {
            assert_eq!(step(&mut shell, wrong), ILLEGAL_STATE, "{wrong} in place of {next}");
        }
        assert_eq!(shell.status(&call(&shell, next, "[0,0,0,0,0,0,0,1]")), INVALID_VALUE);
        shell.ok(&format!("apart {}", call(&shell, next, "[0]")));
        assert_eq!(state(&mut shell), after);
    }
    let thread = shell.get(&call(&shell, "GetRestoreThreadId", "[0]"));
    assert!(std::fs::exists(format!("/proc/{}/task/{thread}", shell.pid)).unwrap());
    assert_eq!(shell.status(&call(&shell, "GetState", "0")), INVALID_VALUE);
    assert_eq!(shell.status("cuCheckpointProcessLock 0 0"), INVALID_VALUE);
    let other = lab.bare();
    assert_eq!(shell.status(&call(&other, "Lock", "0")), NOT_SUPPORTED);
}

#[test]
fn a_round_trip_lends_all_the_memory_and_loses_nothing() {
    let lab = Lab::new(&Spec { timing: Timing::H100.with_faster_swaps(50), ..quick() });
    let mut shell = lab.bare();
    let pieces = ["plain", "vmm", "graph", "array"].map(|path| shell.hold(path, GIB));
    let address = pieces[0].handle;
    shell.ok(&format!("cuMemcpyHtoD_v2 {address} [7,8] 16"));
    let before = lab.rig.machine.record().process(shell.pid, 0);

    steps(&mut shell, &["Lock", "Checkpoint"]);
    let view = lab.rig.machine.view(Card::whole(0));
    assert_eq!((view.used_bytes, view.processes.len(), shell.true_use()), (0, 0, 0));
    assert_eq!((host_use(&lab), record(&lab, &shell).host_bytes), (before.bytes, before.bytes));
    lab.bare().hold("plain", 22 * GIB);

    steps(&mut shell, &["Restore", "Unlock"]);
    assert_eq!(lab.rig.machine.record().process(shell.pid, 0), before);
    assert_eq!(host_use(&lab), 0);
    assert_eq!(shell.ok(&format!("cuMemcpyDtoH_v2 [0,0] {address} 16")), [7, 8]);
    shell.ok("spin 1000");
    pieces.iter().for_each(|piece| shell.give(piece));
    let record = record(&lab, &shell);
    assert_eq!((record.checkpoints, record.restores, record.blocked_cuda_calls), (1, 1, 0));
    assert!(record.checkpoint_ns >= (130_000_000 + before.bytes / 3) / 50, "{record:?}");
    assert!(record.restore_ns >= (150_000_000 + before.bytes * 10 / 53) / 50, "{record:?}");
}

#[test]
fn a_lock_waits_for_work_or_times_out() {
    let lab = Lab::new(&quick());
    let mut shell = lab.bare();
    shell.ok("spin 100000000");
    steps(&mut shell, &["Lock"]);
    assert_eq!(lab.rig.machine.record().process(shell.pid, 0).kernels, 1);
    steps(&mut shell, &["Unlock"]);
    shell.ok("spin 1000000000000");
    assert_eq!(shell.status(&call(&shell, "Lock", "[20]")), NOT_READY);
    assert_eq!((state(&mut shell), shell.status("cuStreamQuery 0")), (0, NOT_READY));
}

#[test]
fn calls_block_until_the_unlock_but_not_in_a_forked_child() {
    for (lock_blocks_every_call, cuda_calls, unblocked) in
        [(false, 6, "device total version went on"), (true, 8, "version went on")]
    {
        let rig = gpufrac_tests::Rig::new(&Spec { lock_blocks_every_call, ..quick() });
        let program = rig.compile("locked_calls", &["-lcuda", "-lnvidia-ml"]);
        let mut process = Process::start(&mut rig.bare(program));
        assert_eq!(process.line(), "out");
        let blocked = |pid| {
            let record = rig.machine.record().checkpoint(pid);
            (record.blocked_cuda_calls, record.blocked_nvml_calls)
        };
        let pid = process.pid();
        eventually("the calls to block", || (blocked(pid) == (cuda_calls, 1)).then_some(()));
        assert_eq!(process.ask(&(9 - cuda_calls).to_string()), unblocked);
        process.finish().succeeded();
        assert_eq!(blocked(pid), (cuda_calls, 1));
    }
}

#[test]
fn a_restore_without_room_fails_for_good() {
    let lab = Lab::new(&quick());
    let (mut shell, mut neighbour) = (lab.bare(), lab.bare());
    shell.hold("plain", 16 * GIB);
    steps(&mut shell, &["Lock", "Checkpoint"]);
    let piece = neighbour.hold("plain", 12 * GIB);
    assert_eq!(step(&mut shell, "Restore"), OUT_OF_MEMORY);
    neighbour.give(&piece);
    assert_eq!(step(&mut shell, "Restore"), OPERATING_SYSTEM);
    assert_eq!((step(&mut shell, "Unlock"), state(&mut shell)), (ILLEGAL_STATE, 3));
    let record = record(&lab, &shell);
    assert_eq!((record.state, record.failed_restores), (ProcessState::Failed, 1));
    assert_blocks_for_ever(&lab, &mut shell);
}

/// The copies take a second each, and the process is stopped in the middle of them.
#[test]
fn the_card_changes_at_the_end_of_a_copy_so_a_latecomer_spoils_a_restore() {
    let second = 1_000_000_000;
    let lab = Lab::new(&Spec {
        timing: Timing { checkpoint_ns: second, restore_ns: second, ..quick().timing },
        ..quick()
    });
    let (mut shell, mut neighbour) = (lab.bare(), lab.bare());
    shell.hold("plain", 16 * GIB);
    steps(&mut shell, &["Lock"]);
    shell.process.send(&call(&shell, "Checkpoint", "0"));
    eventually("the copy to start", || (host_use(&lab) > 0).then_some(()));
    lab.rig.machine.frozen(|| shell.process.stop());
    assert_eq!(neighbour.refusal("plain", 12 * GIB), OUT_OF_MEMORY);
    shell.process.signal(libc::SIGCONT);
    assert_eq!(shell.process.line(), "0");

    shell.process.send(&call(&shell, "Restore", "0"));
    std::thread::sleep(std::time::Duration::from_millis(100));
    lab.rig.machine.frozen(|| shell.process.stop());
    neighbour.hold("plain", 12 * GIB);
    shell.process.signal(libc::SIGCONT);
    assert_eq!(shell.process.line(), OUT_OF_MEMORY.to_string());
}

#[test]
fn a_process_killed_in_any_state_leaks_nothing() {
    let lab = Lab::new(&quick());
    let mut witness = lab.bare();
    let free = witness.free();
    for done in 0..=STEPS.len() {
        for is_mid_step in [false, true] {
            let mut shell = lab.bare();
            shell.hold("plain", 16 * GIB);
            steps(&mut shell, &STEPS[..done]);
            if is_mid_step {
                shell.process.send(&call(&shell, STEPS[done % STEPS.len()], "0"));
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
            drop(shell);
            assert_eq!((witness.free(), host_use(&lab)), (free, 0), "after {done} steps");
        }
    }
}

#[test]
fn a_checkpoint_that_the_host_cannot_hold_is_killed() {
    let lab = Lab::new(&Spec { host_memory_bytes: 20 * GIB, ..quick() });
    let (mut first, mut second) = (lab.bare(), lab.bare());
    first.hold("plain", 16 * GIB);
    second.hold("plain", 4 * GIB);
    let held = first.true_use();
    steps(&mut first, &["Lock", "Checkpoint"]);
    steps(&mut second, &["Lock"]);
    second.process.send(&call(&second, "Checkpoint", "0"));
    assert_eq!(second.process.finish().status.signal(), Some(libc::SIGKILL));
    assert_eq!((lab.rig.machine.record().gpus[0].used_bytes, host_use(&lab)), (0, held));
}

#[test]
fn managed_and_shared_memory_spoil_a_checkpoint() {
    let lab = Lab::new(&quick());
    let mut managed = lab.bare();
    let piece = managed.hold("managed", MIB);
    managed.give(&piece);

    // Pinned memory on device 0, which can be exported as a file descriptor.
    let (mut vmm, mut pool) = (lab.bare(), lab.bare());
    let handle = vmm.get(&format!("cuMemCreate [0] {} [0x100000001,1] 0", 2 * MIB));
    steps(&mut vmm, &STEPS);
    vmm.ok(&format!("cuMemExportToShareableHandle [0] {handle} 1 0"));
    let handle = pool.get("cuMemPoolCreate [0] [0x100000001,1]");
    pool.ok(&format!("cuMemPoolExportToShareableHandle [0] {handle} 1 0"));
    for (mut shell, error) in
        [(managed, NOT_SUPPORTED), (vmm, OPERATING_SYSTEM), (pool, OPERATING_SYSTEM)]
    {
        steps(&mut shell, &["Lock"]);
        assert_eq!(step(&mut shell, "Checkpoint"), error);
        assert_eq!((step(&mut shell, "Unlock"), state(&mut shell)), (ILLEGAL_STATE, 3));
        assert_blocks_for_ever(&lab, &mut shell);
    }

    let mut ipc = lab.bare();
    let address = ipc.hold("plain", 2 * MIB).handle;
    ipc.ok(&format!("cuIpcGetMemHandle [0] {address}"));
    steps(&mut ipc, &["Lock"]);
    ipc.process.send(&call(&ipc, "Checkpoint", "0"));
    eventually("the hang", || (record(&lab, &ipc).failed_checkpoints == 1).then_some(()));
    assert_eq!((record(&lab, &ipc).state, ipc.process.try_line()), (ProcessState::Locked, None));
}

#[test]
fn drivers_before_570_lack_the_api() {
    for (driver_version, has_it) in [(12060, false), (12080, true)] {
        let lab = Lab::new(&Spec { driver_version, ..quick() });
        let mut shell = lab.bare();
        let found = shell.get("cuGetProcAddress_v2 'cuCheckpointProcessLock [0] 12080 0 [0]");
        assert_eq!(found != 0, has_it);
        assert_eq!(step(&mut shell, "Lock"), if has_it { 0 } else { NOT_SUPPORTED });
    }
}

#[test]
fn a_broken_driver_fails_for_good_and_an_injected_fault_only_once() {
    let lab = Lab::new(&Spec { checkpoint_broken: true, ..quick() });
    let mut shell = lab.bare();
    steps(&mut shell, &["Lock", "Checkpoint"]);
    assert_eq!((step(&mut shell, "Restore"), state(&mut shell)), (OPERATING_SYSTEM, 3));

    let lab = Lab::new(&quick());
    let mut shell = lab.bare();
    for name in STEPS {
        lab.rig.machine.inject(Fault::calls(&format!("cuCheckpointProcess{name}"), 999, 1));
        assert_eq!([step(&mut shell, name), step(&mut shell, name)], [999, 0]);
    }
}
