//! A quota that several processes share, and what their deaths do to it.

use crate::{CONTEXT, GIB, MIB, OUT_OF_MEMORY};
use gpufrac_sim::{Spec, Timing};
use gpufrac_table::MAX_PROCESSES;
use gpufrac_tests::eventually;
use gpufrac_tests::shell::{Lab, Shell, numbers};

/// Kills it, and waits until it is dead without reaping it.
fn kill(shell: &Shell) {
    shell.process.signal(libc::SIGKILL);
    eventually("a zombie", || {
        let status = std::fs::read_to_string(format!("/proc/{}/status", shell.pid)).unwrap();
        (status.contains("State:\tZ") && status.contains("Threads:\t1\n")).then_some(())
    });
}

#[test]
fn of_two_requests_that_cannot_both_fit_exactly_one_wins() {
    let lab = Lab::default();
    let settings = format!("MEMORY={} TENANT=a", 2 * CONTEXT + GIB);
    let mut rivals = [(); 2].map(|()| lab.tenant(&settings));
    assert_eq!(rivals[0].free(), GIB);
    for (path, rounds) in [("plain", 1000), ("vmm", 200), ("pool-default", 200)] {
        let file = lab.rig.dir().join(path);
        let command = format!("race {path} {} {rounds} {}", 600 * MIB, file.display());
        rivals.iter_mut().for_each(|rival| rival.process.send(&command));
        let wrong_rounds = rivals.each_mut().map(|rival| numbers(&rival.process.line())[1]);
        assert_eq!(wrong_rounds, [0, 0], "{path}");
    }
}

#[test]
fn a_killed_process_leaves_its_memory_to_the_next_request_though_unreaped() {
    let lab = Lab::default();
    let mut sibling = lab.tenant("MEMORY=4GiB TENANT=a");
    for path in ["plain", "pool-default", "vmm"] {
        let mut victim = lab.tenant("MEMORY=4GiB TENANT=a");
        victim.hold(path, 3 * GIB - CONTEXT - MIB);
        assert_eq!(sibling.refusal("plain", 3 * GIB), OUT_OF_MEMORY);
        kill(&victim);
        let piece = sibling.hold("plain", 3 * GIB);
        sibling.assert_exact();
        sibling.give(&piece);
    }
}

#[test]
fn a_process_killed_in_the_middle_of_its_calls_leaves_the_totals_right() {
    let lab = Lab::default();
    let mut sibling = lab.tenant("MEMORY=4GiB TENANT=a");
    for delay_us in (0..20).map(|step| 500 + step * 130) {
        let mut victim = lab.tenant("MEMORY=4GiB TENANT=a");
        victim.process.send("churn plain 2 100000000");
        std::thread::sleep(std::time::Duration::from_micros(delay_us));
        kill(&victim);
        assert_eq!(sibling.charged(), CONTEXT);
    }
    sibling.hold("plain", 4 * GIB - CONTEXT - MIB);
}

#[test]
fn a_forked_child_neither_frees_its_parents_memory_nor_keeps_it() {
    let lab = Lab::default();
    let [mut sibling, mut parent] = [(); 2].map(|()| lab.tenant("MEMORY=4GiB TENANT=a"));
    parent.hold("plain", 2 * GIB);
    parent.ok("fork exit");
    assert_eq!(sibling.charged(), 2 * CONTEXT + 2 * GIB);
    let child = parent.get("fork stay");
    kill(&parent);
    sibling.hold("plain", 3 * GIB);
    assert!(std::path::Path::new(&format!("/proc/{child}/fd/0")).exists());
}

#[test]
fn workers_forked_before_any_context_share_their_tenants_budget() {
    let lab = Lab::default();
    let mut first = lab.tenant("MEMORY=3GiB TENANT=a");
    first.hold("plain", GIB);
    let mut parent = lab.start("MEMORY=3GiB TENANT=a");
    // Frameworks count GPUs through NVML before they fork, which starts the shim.
    parent.ok("nvmlInit_v2");
    for _ in 0..2 {
        parent.ok("fork serve");
        parent.open(0);
        assert_eq!(parent.refusal("plain", GIB), OUT_OF_MEMORY);
        parent.hold("plain", 900 * MIB);
        assert_eq!(first.charged(), 2 * CONTEXT + GIB + 900 * MIB);
        parent.ok("quit");
    }
    assert_eq!(first.charged(), CONTEXT + GIB);
}

#[test]
fn a_crowd_that_starts_together_makes_one_table_and_shares_one_budget() {
    const CROWD: u64 = 256;
    let context_bytes = 64 * MIB;
    let lab = Lab::new(&Spec { context_bytes, context_unlisted_bytes: 0, ..Spec::default() });
    let mut crowd: Vec<_> = (0..CROWD).map(|_| lab.start("MEMORY=40GiB TENANT=a")).collect();
    for call in ["cuInit 0", "cuCtxCreate_v2 [0] 0 0"] {
        crowd.iter_mut().for_each(|shell| shell.process.send(call));
        for shell in &mut crowd {
            assert_eq!(numbers(&shell.process.line())[0], 0, "{}", shell.process.stderr());
        }
    }
    assert_eq!(lab.rig.table_dir().read_dir().unwrap().count(), 1);
    // Those whose measurement a neighbour spoiled allow 9 MiB for what NVML might leave out.
    let true_use = CROWD * context_bytes;
    let charged = crowd[0].charged();
    assert!((true_use..=true_use + CROWD * 9 * MIB).contains(&charged), "{charged}");
}

#[test]
fn running_jobs_rejoin_a_deleted_table_with_what_they_hold() {
    let lab = Lab::default();
    let mut first = lab.tenant("MEMORY=4GiB TENANT=a");
    let piece = first.hold("plain", 2 * GIB);
    // Moved, since the job may be making a new one before a deletion is through.
    std::fs::rename(lab.rig.table_dir(), lab.rig.dir().join("deleted")).unwrap();
    assert_eq!(first.refusal("plain", 2 * GIB), OUT_OF_MEMORY);
    let mut second = lab.tenant("MEMORY=4GiB TENANT=a");
    eventually("the rejoin", || (second.charged() == 2 * CONTEXT + 2 * GIB).then_some(()));
    assert_eq!(second.refusal("plain", GIB), OUT_OF_MEMORY);
    first.give(&piece);
    second.hold("plain", 2 * GIB);
}

/// A tenant that is PID 1 of a namespace of its own. `None`, with a note, where it can't be.
fn contained<'a>(lab: &'a Lab, settings: &str) -> Option<Shell<'a>> {
    let flags = ["-rpf", "--kill-child", "--mount-proc"];
    let probe = std::process::Command::new("unshare").args(flags).arg("true").output();
    if !probe.is_ok_and(|probe| probe.status.success()) {
        eprintln!("skipped: this user can't have a PID namespace");
        return None;
    }
    let mut shell = lab.spawn(lab.rig.tenant("unshare", settings).args(flags).arg(&lab.program));
    shell.open(0);
    Some(shell)
}

#[test]
fn a_new_process_with_a_dead_ones_pid_neither_inherits_its_memory_nor_keeps_it_charged() {
    let lab = Lab::default();
    let start = || contained(&lab, "MEMORY=5GiB TENANT=a");
    let [Some(mut sibling), Some(mut victim)] = [start(), start()] else { return };
    victim.hold("plain", 3 * GIB);
    assert_eq!(sibling.refusal("plain", 3 * GIB), OUT_OF_MEMORY);
    drop(victim);
    let mut successor = start().unwrap();
    // Only `unshare` has been waited for, and the victim dies a moment after it.
    eventually("the victim's memory", || sibling.take("plain", 3 * GIB).ok());
    // NVML shows namesakes, so a context is charged what the card lost, not rounded up.
    assert!(successor.charged().abs_diff(2 * CONTEXT + 3 * GIB) < MIB);
    assert_eq!(successor.refusal("plain", GIB), OUT_OF_MEMORY);
}

#[test]
#[ignore = "starts a thousand processes, which takes 8 s"]
fn more_processes_are_killed_than_the_table_has_slots() {
    let lab = Lab::new(&Spec { timing: Timing::FREE, ..Spec::default() });
    let mut survivor = lab.tenant("MEMORY=5GiB TENANT=a");
    survivor.hold("plain", 256 * MIB);
    for _ in 0..MAX_PROCESSES + 50 {
        // It fits only if the one before it has been credited. Dropping it sends SIGKILL.
        lab.tenant("MEMORY=5GiB TENANT=a").hold("plain", 3 * GIB);
    }
    survivor.hold("plain", 4 * GIB);
    survivor.assert_exact();
    assert_eq!(survivor.refusal("plain", GIB), OUT_OF_MEMORY);
}

#[test]
fn containers_whose_processes_have_one_pid_are_accounted_separately() {
    let lab = Lab::default();
    let [Some(first), Some(second)] = [(); 2].map(|()| contained(&lab, "MEMORY=2GiB")) else {
        return;
    };
    let mut shells = [first, second];
    let used = || lab.rig.machine.record().gpus[0].used_bytes;
    for (shell, path) in shells.iter_mut().zip(["plain", "module"]) {
        let before = used();
        shell.hold(path, GIB);
        gpufrac_tests::shell::assert_close(shell.charged(), CONTEXT - MIB / 2 + used() - before);
        assert_eq!(shell.refusal(path, GIB), OUT_OF_MEMORY);
    }
}
