//! `swap-out` and `swap-in`, and what `status` shows of them.

use super::*;
use gpufrac_bench::load::{Load, Shape};
use gpufrac_policy::swap::{Obstacle, Residence};
use gpufrac_policy::{Bytes, Declaration, Grants, Source, Sourced, Swap, TenantKey};
use gpufrac_table::{Folder, Member, SwapRequest, current_uid};
use gpufrac_tests::PrivateRoot;
use serde_json::json;

fn small_card() -> Rig {
    Rig::new(&Spec { memory_bytes: 4 * GIB, ..Spec::default() })
}

/// A process of the swappable tenant `chat`, with a pattern in its memory.
fn chat(rig: &Rig, settings: &str) -> Load {
    let mut command = rig.tenant(gpufrac(), &format!("TENANT=chat MEMORY=2G SWAP=on {settings}"));
    let mut load = Load::spawn(&mut command, &Shape::default()).unwrap();
    assert!(!load.fill(8 << 20, 2).unwrap().refused);
    load.write_pattern().unwrap();
    load
}

fn on_card(rig: &Rig, load: &Load) -> u64 {
    rig.machine.record().process(load.pid(), 0).bytes
}

fn run(rig: &Rig, words: &str) -> Finished {
    Process::run(&mut cli(rig, words))
}

fn text(rig: &Rig) -> String {
    let text = run(rig, "status --interval-ms 0").succeeded().stdout;
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn folder(rig: &Rig) -> Folder {
    Folder::locate(Some(&rig.table_dir()))
}

fn has_request(rig: &Rig) -> bool {
    let gpu = rig.machine.record().gpus[0].uuid.parse().unwrap();
    let tenants = folder(rig).snapshot(gpu, None, &Grants::default(), None).unwrap().tenants;
    tenants.iter().flat_map(|it| &it.processes).any(|it| it.swap_request.is_some())
}

/// Puts the test itself in the table as `chat`, to hold states that a shim only passes through.
fn stand_in(rig: &Rig, uid: u32) -> Member {
    let name = "chat".parse().unwrap();
    let mut ours = Declaration::new(TenantKey::named(uid, &name), name, uid, std::process::id());
    ours.limits.swap = Some(Sourced::new(Swap::On, Source::Environment));
    let gpu = rig.machine.record().gpus[0].uuid.parse().unwrap();
    let member = Member::join(&folder(rig), gpu, Bytes(4 * GIB), ours).unwrap();
    member.charge(Bytes(GIB));
    member.update_swap_status(|status| status.obstacle = None);
    member
}

#[test]
fn every_process_of_a_tenant_goes_out_and_comes_back_by_hand() {
    let rig = small_card();
    let mut loads = [chat(&rig, ""), chat(&rig, "")];
    let _unmanaged = Job::start(&mut rig.bare(program(&rig)));
    let held: u64 = loads.iter().map(|load| on_card(&rig, load)).sum();
    assert_eq!(run(&rig, "swap-in chat").succeeded().stdout, "chat: nothing to swap in\n");

    let report = json(&mut cli(&rig, "swap-out chat --json"));
    assert_eq!(loads.each_ref().map(|load| on_card(&rig, load)), [0, 0]);
    assert!(report["bytes"].as_u64().unwrap().abs_diff(held) < 32 << 20, "{report} {held}");
    assert_eq!(report["processes"][1]["outcome"], "swapped");
    assert_eq!(run(&rig, "swap-out chat").succeeded().stdout, "chat: nothing to swap out\n");
    let gpu = status(&rig)["gpus"][0].take();
    let tenant = &gpu["tenants"][0];
    assert_eq!(tenant["settings"]["swap"], json!({ "value": true, "source": "environment" }));
    assert_eq!(
        [&tenant["used_bytes"], &tenant["swap"]["swapped_out_bytes"]],
        [&report["bytes"]; 2]
    );
    assert_eq!(tenant["processes"][0]["swap"]["residence"], "swapped_out");
    // NVML no longer lists the tenant's processes, which is no sign of foreign PIDs.
    assert_eq!(gpu["unmanaged_is_uncertain"], false);
    assert!(text(&rig).contains(" 518 MiB is on the card, and 1.0"), "{}", text(&rig));

    assert!(run(&rig, "swap-in chat").succeeded().stdout.starts_with("chat: swapped in 1.0"));
    assert_eq!(loads.iter().map(|load| on_card(&rig, load)).sum::<u64>(), held);
    assert!(loads.iter_mut().all(|load| load.has_pattern().unwrap()));
    assert!(text(&rig).contains("swaps: 2 out and 2 in, taking"), "{}", text(&rig));
}

#[test]
fn a_busy_program_comes_straight_back_from_a_swap_out() {
    let rig = small_card();
    let mut load = chat(&rig, "");
    load.go().unwrap();
    assert!(run(&rig, "swap-out chat").succeeded().stdout.starts_with("chat: swapped out "));
    let steps = load.progress().unwrap().steps;
    eventually("more work", || (load.progress().unwrap().steps > steps + 10).then_some(()));
    assert!(on_card(&rig, &load) > 0);
}

#[test]
fn a_swap_in_waits_for_room_and_a_timeout_or_a_signal_takes_it_back() {
    use std::os::unix::process::ExitStatusExt;
    const WAITING: &str = "tenant chat is waiting for room";
    let rig = small_card();
    let mut load = chat(&rig, "");
    run(&rig, "swap-out chat").succeeded();
    let mut hog = Job::start(&mut rig.bare(program(&rig)));
    assert_eq!(hog.process.ask("3200"), GRANTED);
    let waiting = || {
        let command = Process::start(&mut cli(&rig, "swap-in chat"));
        eventually("it to wait", || command.stderr().contains(WAITING).then_some(()));
        command
    };
    let is_waiting = || text(&rig).contains("swapped out, waiting for room");

    let late = run(&rig, "swap-in chat --timeout 1");
    assert!(late.status.code() == Some(1) && late.stderr.contains("had no room"), "{late:?}");
    assert!(!has_request(&rig));
    let interrupted = waiting();
    assert!(is_waiting());
    interrupted.signal(libc::SIGINT);
    assert_eq!(interrupted.finish().status.signal(), Some(libc::SIGINT));
    assert!(!has_request(&rig));
    eventually("it to stop waiting", || (!is_waiting()).then_some(()));

    let patient = waiting();
    drop(hog);
    patient.finish().succeeded();
    assert!(on_card(&rig, &load) > 0 && load.has_pattern().unwrap());
}

#[test]
fn a_process_that_stays_resident_says_why_until_the_obstacle_has_gone() {
    let rig = small_card();
    let root = rig.dir().join("sysroot");
    std::fs::create_dir_all(root.join("proc")).unwrap();
    let set_available = |kib: u64| {
        let text = format!("MemTotal: 67108864 kB\nMemAvailable: {kib} kB\n");
        std::fs::write(root.join("proc/meminfo"), text).unwrap();
    };
    set_available(60 << 20);
    let load = chat(&rig, &format!("SYSROOT={}", root.display()));
    set_available(1024);
    let why = format!("stays resident because {}", Obstacle::HostMemory);
    assert_refused(&run(&rig, "swap-out chat"), 1, &why);
    assert!(text(&rig).contains(&format!("{} {why}", load.pid())));
    let process = status(&rig)["gpus"][0]["tenants"][0]["processes"][0].take();
    assert_eq!(process["swap"]["obstacle"], "host_memory");
    set_available(60 << 20);
    run(&rig, "swap-out chat").succeeded();
}

#[test]
fn a_fixed_tenant_is_refused_and_one_that_started_fixed_is_not_waited_for() {
    let rig = small_card();
    assert_refused(&run(&rig, "swap-out chat"), 1, "there is no tenant chat");
    let _daemon = start_daemon(&rig, "[tenants]");
    run(&rig, "set chat --memory 2G").succeeded();
    let _job = Job::run(&rig, "--tenant chat");
    for command in ["swap-out chat", "swap-in chat"] {
        assert_refused(&run(&rig, command), 1, "tenant chat is fixed");
    }
    assert!(!status(&rig)["gpus"].to_string().contains("swap") && !text(&rig).contains("swap"));
    run(&rig, "set chat --swap").succeeded();
    assert_refused(&run(&rig, "swap-out chat"), 1, "it started before swap was turned on");
    assert!(!has_request(&rig));
}

#[test]
fn a_stopped_process_is_not_waited_for() {
    let rig = small_card();
    let mut load = chat(&rig, "");
    rig.machine.frozen(|| load.stop().unwrap());
    assert_refused(&run(&rig, "swap-out chat"), 1, "stays resident because it is stopped");
    assert!(!has_request(&rig) && text(&rig).contains(", stopped)"));
}

#[test]
fn only_root_may_swap_another_users_tenant() {
    let rig = small_card();
    let Some(root) = PrivateRoot::new(&rig) else { return };
    let member = stand_in(&rig, 4321);
    let command = cli(&rig, "swap-out chat");
    assert_refused(&Process::run(&mut root.enter_as(1234, &command)), 1, "only root may");
    assert!(!has_request(&rig));
    member.update_swap_status(|status| status.residence = Residence::SwappedOut);
    for mut allowed in [root.enter_as(4321, &command), root.enter(&command)] {
        Process::run(&mut allowed).succeeded();
    }
}

#[test]
fn a_request_that_vanishes_is_a_success_only_if_a_swap_was_made() {
    let rig = small_card();
    let member = stand_in(&rig, current_uid());
    for has_swapped in [false, true] {
        let command = Process::start(&mut cli(&rig, "swap-out chat"));
        eventually("the request", || member.upkeep().ok().and(member.swap_request()));
        if has_swapped {
            member.count_swap(SwapRequest::Out, 1);
        }
        member.finish_swap_request(SwapRequest::Out);
        let finished = command.finish();
        let wanted = if has_swapped { "came back" } else { "another command" };
        assert!(finished.status.success() == has_swapped, "{finished:?}");
        assert!(finished.stderr.contains(wanted), "{finished:?}");
    }
}

#[test]
fn the_child_of_a_trial_is_not_unmanaged() {
    let mut spec = Spec::default();
    spec.timing.checkpoint_ns = 3_000_000_000;
    let rig = Rig::new(&spec);
    let mut load =
        Load::spawn(&mut rig.tenant(gpufrac(), "MEMORY=2G SWAP=on"), &Shape::default()).unwrap();
    eventually("the child's context", || {
        (rig.machine.record().gpus[0].used_bytes > 0).then_some(())
    });
    let gpu = status(&rig)["gpus"][0].take();
    assert_eq!(gpu["tenants"][0]["processes"][0]["swap"]["residence"], "on_trial");
    assert_eq!(gpu["unmanaged"], json!([]));
    load.ready().unwrap();
}
