use super::*;
use std::fs;
use std::os::unix::process::ExitStatusExt;

/// Its private folder goes in `tmp` under the rig's.
fn start(rig: &Rig, words: &str) -> Process {
    let tmp = rig.dir().join("tmp");
    fs::create_dir(&tmp).unwrap();
    // What a shell may have exported must not reach the demo's tenants.
    Process::start(cli(rig, words).env("TMPDIR", tmp).env("GPUFRAC_MEMORY", "1MiB"))
}

fn leftovers(rig: &Rig) -> usize {
    fs::read_dir(rig.dir().join("tmp")).unwrap().count()
}

/// The state and the parent of a process, if it exists.
fn stat(pid: u32) -> Option<(char, u32)> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some((fields.next()?.parse().ok()?, fields.next()?.parse().ok()?))
}

/// Waits for the first step, and returns the daemon and the tenants.
fn children(demo: &mut Process) -> Vec<u32> {
    while !demo.line().starts_with("1. ") {}
    let pids =
        fs::read_dir("/proc").unwrap().filter_map(|e| e.ok()?.file_name().to_str()?.parse().ok());
    let children: Vec<u32> =
        pids.filter(|pid| stat(*pid).is_some_and(|(_, parent)| parent == demo.pid())).collect();
    assert_eq!(children.len(), 4);
    children
}

#[test]
fn it_uses_the_machines_own_driver_if_there_is_one() {
    let rig = rig();
    let mut demo = start(&rig, "demo");
    assert!(demo.line().ends_with("share one GPU"));
    assert!(demo.line().ends_with("Times come from completed work."));
    let (children, record) = (children(&mut demo), rig.machine.record());
    assert_eq!(children.iter().filter(|pid| record.process(**pid, 0).contexts == 1).count(), 3);
    let first_second = demo.line();
    assert!(!first_second.contains(" 0.0%"), "{first_second}");
    assert!(!rig.table_dir().exists());
}

#[test]
fn a_signal_leaves_no_process_and_no_folder() {
    for signal in [libc::SIGINT, libc::SIGTERM] {
        let rig = rig();
        let mut demo = start(&rig, "demo --simulate");
        let children = children(&mut demo);
        demo.signal(signal);
        assert_eq!(demo.finish().status.signal(), Some(signal));
        assert!(children.into_iter().all(|pid| stat(pid).is_none()));
        assert_eq!(leftovers(&rig), 0);
    }
}

#[test]
fn its_children_die_when_it_is_killed() {
    let rig = rig();
    let mut demo = start(&rig, "demo --simulate");
    let children = children(&mut demo);
    demo.signal(libc::SIGKILL);
    for pid in children {
        eventually("a child to die", || {
            stat(pid).is_none_or(|(state, _)| state == 'Z').then_some(())
        });
    }
}
