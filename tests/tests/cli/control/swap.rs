//! Swappable grants: what they set aside, where they go, and how they are stored.

use super::*;
use gpufrac_policy::{Bytes, Declaration, TenantKey, TenantName};
use gpufrac_table::{Folder, Member, current_uid};

/// `command` on a host with this much memory.
fn on_host(rig: &Rig, gib: u64, mut command: Command) -> Command {
    let root = rig.dir().join("host");
    fs::create_dir_all(root.join("proc")).unwrap();
    let meminfo = format!("MemTotal:       {} kB\nMemFree:        1 kB\n", gib << 20);
    fs::write(root.join("proc/meminfo"), meminfo).unwrap();
    command.env("GPUFRAC_SYSROOT", root);
    command
}

fn daemon(rig: &Rig, host_gib: u64, config: &str) -> Process {
    serving(&mut on_host(rig, host_gib, with_config(rig, "daemon", config)))
}

fn grant(rig: &Rig, name: &str) -> Value {
    http(rig, &format!("GET /v1/grants/{name}"), "").1["gpus"][0].clone()
}

#[track_caller]
fn refused(rig: &Rig, words: &str, wanted: &str) {
    let code = if words.starts_with("run") { 125 } else { 1 };
    assert_refused(&Process::run(&mut cli(rig, words)), code, wanted);
}

#[test]
fn a_swappable_grant_sets_aside_its_time_and_not_its_memory() {
    let rig = rig();
    let _daemon = daemon(&rig, 100, "tenants.chat = { gpu = 0, memory = '30G', swap = true }");
    let said = ok(&rig, "set image --gpu 0 --memory 25G --compute 0.6 --swap");
    assert_eq!(said, "GPU 0: image: memory 25 GiB, swappable, share 60.0%\n");
    let gpu = &http(&rig, "GET /v1/gpus", "").1[0];
    let found = [&gpu["ungranted_bytes"], &gpu["swappable_bytes"], &gpu["free_compute"]];
    assert_eq!(found, [&json!(40 * GIB), &json!(55 * GIB), &json!(0.4)]);
    refused(&rig, "set more --gpu 0 --memory 1G --compute 0.5 --swap", "40% of its time free");
    refused(&rig, "set more --memory 40G --swap", "never fit: GPU 0 has 39.75 GiB");
}

#[test]
fn a_fixed_grant_leaves_room_for_each_swappable_one() {
    let rig = rig();
    let _daemon = daemon(&rig, 100, NO_TENANTS);
    let chat = Job::run(&rig, "--tenant chat --gpu 0 --memory 30G --swap");
    assert_eq!(chat.total_bytes, 30 * GIB);
    let why = "9.75 GiB and 100% of its time free, beside the 30 GiB that swappable tenant chat";
    refused(&rig, "set fixed --gpu 0 --memory 10G", why);
    refused(&rig, "run --gpu 0 --memory 10G true", why);
    ok(&rig, "set fixed --gpu 0 --memory 9984m");
    refused(&rig, "set chat --memory 31G", "30 GiB and 100% of its time free for a swappable");
    ok(&rig, "remove fixed");

    let mut waiting = Process::start(&mut cli(&rig, "run --wait --gpu 0 --memory 10G echo began"));
    hear(&waiting, why);
    drop(chat);
    assert_eq!(waiting.line(), "began");
}

#[test]
fn what_a_swappable_tenant_holds_is_free_unless_it_has_to_stay() {
    let rig = rig();
    let _daemon = daemon(&rig, 100, "tenants.chat = { gpu = 0, memory = '30G', swap = true }");
    let process = Declaration::new(TenantKey(1), TenantName::lossy("chat"), current_uid(), 1);
    let (folder, gpu) = (Folder::locate(Some(&rig.table_dir())), &rig.machine.record().gpus[0]);
    let process = Declaration { is_named: true, ..process };
    let chat = Member::join(&folder, gpu.uuid.parse().unwrap(), Bytes(40 * GIB), process).unwrap();
    chat.charge(Bytes(29 * GIB));
    refused(&rig, "run --gpu 0 --memory 20G --swap true", "GPU 0 has 10.75 GiB");
    chat.update_swap_status(|status| status.obstacle = None);
    assert_eq!(http(&rig, "GET /v1/gpus", "").1[0]["free_bytes"], 40 * GIB);
    ok(&rig, "run --gpu 0 --memory 39G --swap true");
}

#[test]
fn a_whole_swappable_quota_is_the_most_that_is_possible() {
    let rig = rig();
    let _daemon = daemon(&rig, 100, "tenants.fixed.memory = { 0 = '20G', 1 = '10G' }");
    let job = Job::run(&rig, "--tenant all --fraction 1 --swap");
    let most = 30 * GIB - (256 << 20);
    assert!(job.is_on(&rig, 1));
    assert_eq!((job.total_bytes, &grant(&rig, "all")["memory_bytes"]), (most, &json!(most)));
    refused(&rig, "set more --gpu 1 --memory 1G", "swappable tenant all");
}

#[test]
fn a_grant_goes_where_the_least_is_swapped() {
    let rig = rig();
    let _daemon = daemon(&rig, 100, NO_TENANTS);
    let steps = [("20G --swap", 0), ("10G --swap", 0), ("12G", 1), ("20G --swap", 1)];
    let overflowing = [("20G --swap", 0), ("20G --swap", 1)];
    for (number, (flags, gpu)) in steps.into_iter().chain(overflowing).enumerate() {
        ok(&rig, &format!("set t{number} --memory {flags}"));
        assert_eq!(grant(&rig, &format!("t{number}"))["index"], gpu, "step {number}");
    }
}

#[test]
fn swappable_grants_exceed_their_cards_by_the_hosts_memory_at_most() {
    let rig = rig();
    // Each card leaves 39.75 GiB, so this is 10.25 GiB too much for each.
    let config =
        "[tenants]\na = { memory = '25G', swap = true }\nb = { memory = '25G', swap = true }";
    let check =
        |gib| Process::run(&mut on_host(&rig, gib, with_config(&rig, "daemon --check", config)));
    assert_refused(&check(20), 1, "exceed their GPUs by 20.5 GiB, and the host has only 20 GiB");
    assert!(check(21).succeeded().stdout.starts_with("GPU 0: a: memory 25 GiB, swappable\n"));

    let _daemon = daemon(&rig, 22, config);
    ok(&rig, "set c --memory 1536m --swap");
    for words in ["set d --memory 1G --swap", "set d --memory 1G", "run --memory 1G --swap true"] {
        refused(&rig, words, "by 23 GiB, and the host has only 22 GiB of memory to swap to");
    }
    let mut waiting = Process::start(&mut cli(&rig, "run --wait --memory 1G --swap echo began"));
    hear(&waiting, "the host has only 22 GiB");
    let jobs = fs::read_to_string(rig.table_dir().join("state/jobs.json")).unwrap();
    assert_eq!(jobs.parse::<Value>().unwrap()["grants"][0]["waiting"]["swap"], true);
    ok(&rig, "remove c");
    assert_eq!(waiting.line(), "began");
}

#[test]
fn swap_is_turned_on_and_off_and_outlasts_a_restart() {
    let rig = rig();
    let first = daemon(&rig, 100, NO_TENANTS);
    let stored = || fs::read_to_string(rig.table_dir().join("state/grants.json")).unwrap();
    ok(&rig, "set chat --gpu 0 --memory 30G");
    assert!(!stored().contains("swap"));
    let job = Job::run(&rig, "--tenant chat");
    let said = Process::run(&mut cli(&rig, "set chat --swap")).succeeded().stderr;
    assert!(said.contains("stay resident until they are restarted"), "{said}");
    drop((job, first));

    let _daemon = daemon(&rig, 100, NO_TENANTS);
    let said = Process::run(&mut cli(&rig, "set chat --compute 0.5 --swap")).succeeded().stderr;
    ok(&rig, "set chat --compute 0.4");
    assert_eq!((&*said, &grant(&rig, "chat")["swap"]), ("", &json!(true)));
    let (status, _) =
        http(&rig, "PUT /v1/grants/image", r#"{"memory": "20G", "gpu": [0], "swap": true}"#);
    assert_eq!(status, 200);
    refused(&rig, "set chat --swap=off", "swappable tenant image");
    ok(&rig, "set chat --swap=off --memory 19G");
    assert_eq!(grant(&rig, "chat")["swap"], false);
    assert_eq!(http(&rig, "PATCH /v1/grants/chat", r#"{"swap": "maybe"}"#).0, 400);
}

#[test]
fn a_swappable_job_has_the_variable_with_or_without_a_grant() {
    let rig = rig();
    let run = |flags| Process::run(&mut cli(&rig, &format!("run {flags} env"))).succeeded();
    let is_on = |flags| run(flags).stdout.lines().any(|line| line == "GPUFRAC_SWAP=on");
    assert!(is_on("--memory 1G --swap") && !is_on("--memory 1G"));
    let _daemon = daemon(&rig, 100, "tenants.fixed.memory = '1G'");
    assert!(is_on("--memory 1G --swap"));
    let mut by_variable = cli(&rig, "run --tenant job --memory 1G");
    let _job = Job::start(by_variable.env("GPUFRAC_SWAP", "on").arg(program(&rig)));
    assert_eq!(grant(&rig, "job")["swap"], true);
    let said = run("--tenant fixed --swap").stderr;
    assert!(said.contains("swap stays off for tenant fixed, as its grant has it"), "{said}");
}

#[test]
fn a_grant_on_a_mig_device_is_fixed() {
    let rig = Rig::new(&"H100".parse().unwrap());
    ok(&rig, "mig enable");
    ok(&rig, "mig create 2g.20gb");
    let _daemon = daemon(&rig, 100, NO_TENANTS);
    assert_eq!(ok(&rig, "set a --memory 15G --swap"), "GPU 0: a: memory 15 GiB\n");
    refused(&rig, "set b --memory 15G --swap", "no room");
}
