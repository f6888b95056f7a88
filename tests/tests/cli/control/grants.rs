use super::*;
use gpufrac_bench::load::{Load, Shape};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::time::Duration;

#[test]
fn a_running_jobs_quota_grows_and_shrinks_and_nothing_is_killed() {
    let rig = rig();
    let _daemon = start_daemon(&rig, NO_TENANTS);
    let mut job = Job::run(&rig, "--tenant job --memory 4G --compute 0.2").process;
    assert_eq!(job.ask("6000"), OUT_OF_MEMORY);
    assert!(ok(&rig, "set job --memory 30G").starts_with("GPU 0: job: memory 30 GiB, share 20.0%"));
    assert_eq!(job.ask("25000"), GRANTED);
    ok(&rig, "set job --memory 2G");
    assert_eq!(job.ask("2"), OUT_OF_MEMORY);
    assert!(rig.machine.record().process(job.pid(), 0).bytes > 25_000 << 20);
    assert!(Job::run(&rig, "--memory 20G").is_on(&rig, 1));
    assert_refused(&Process::run(&mut cli(&rig, "set job --gpu 1")), 1, "has processes on GPU 0");
    drop(job);
    eventually("the grant to end with its job", || granted(&rig).is_empty().then_some(()));
}

#[test]
fn a_running_tenants_limit_changes_when_set_returns() {
    let rig = rig();
    let _daemon = start_daemon(&rig, NO_TENANTS);
    ok(&rig, "set hog --compute-limit 0.1");
    let mut command = rig.tenant(gpufrac_tests::gpufrac(), "TENANT=hog");
    let mut load = Load::spawn(&mut command, &Shape::saturating(2_000_000)).unwrap();
    load.ready().unwrap();
    load.go().unwrap();
    let busy = || {
        let before = rig.machine.record();
        std::thread::sleep(Duration::from_secs(1));
        let (after, pid) = (rig.machine.record(), load.pid());
        (after.process(pid, 0).busy_ns - before.process(pid, 0).busy_ns) as f64
            / (after.now_ns - before.now_ns) as f64
    };
    busy();
    let limited = busy();
    ok(&rig, "set hog --compute-limit 0.8");
    let raised = busy();
    assert!(limited < 0.2 && raised > 0.3, "{limited} then {raised}");
}

#[test]
fn every_grant_comes_back_after_a_kill_and_after_a_reboot() {
    let rig = rig();
    let config = format!("state_dir = {:?}", rig.dir().join("state"));
    let daemon = start_daemon(&rig, &config);
    ok(&rig, "set chat --fraction 1/3 --priority high --gpus 2 --label pod=web-0");
    ok(&rig, "set gone --memory 1G");
    ok(&rig, "remove gone");
    let mut job = Job::run(&rig, "--memory 4G").process;
    let before = http(&rig, "GET /v1/grants", "");
    drop(daemon);
    assert_eq!(job.ask("3000"), GRANTED);
    let daemon = start_daemon(&rig, &config);
    assert_eq!(http(&rig, "GET /v1/grants", ""), before);
    assert_eq!((job.stderr(), job.ask("3000")), (String::new(), OUT_OF_MEMORY.into()));

    drop((daemon, job));
    fs::remove_dir_all(rig.table_dir()).unwrap();
    let _daemon = start_daemon(&rig, &config);
    assert_eq!(http(&rig, "GET /v1/grants", "").1, json!([before.1[0]]));
}

#[test]
fn set_never_overcommits_and_stands_in_for_the_config_until_removed() {
    let rig = rig();
    let config = "tenants.chat = { gpu = 0, fraction = 0.75 }";
    let daemon = start_daemon(&rig, config);
    let run = |words| Process::run(&mut cli(&rig, words));
    assert_refused(&run("set other --gpu 0 --compute 0.3"), 1, "10 GiB and 25% of its time free");
    assert_refused(&run("remove chat"), 1, "comes from the config");
    assert_refused(&run("remove chta"), 1, "has no grant");
    ok(&rig, "set chat --fraction 0.25");
    ok(&rig, "set other --gpu 0 --fraction 0.5");
    assert_refused(&run("remove chat"), 1, "add up to 125% of its time");
    drop(daemon);
    let daemon = start_daemon(&rig, config);
    assert!(daemon.stderr().contains("`set` overrides the config for chat"));
    assert_eq!(Job::run(&rig, "--tenant chat").total_bytes, 10 * GIB);
    ok(&rig, "remove other");
    ok(&rig, "remove chat");
    assert_eq!(Job::run(&rig, "--tenant chat").total_bytes, 30 * GIB);
}

#[test]
fn sighup_reloads_and_a_bad_file_changes_nothing() {
    let rig = rig();
    let path = rig.dir().join("daemon.toml");
    let slices = |a| format!("slices = 20\n[tenants]\na.slices = {a}\nb.slices = 10\nc.slices = 2");
    fs::write(&path, slices(4)).unwrap();
    let daemon = serving(cli(&rig, "daemon --config").arg(&path));
    let reload = |text: &str, answer| {
        fs::write(&path, text).unwrap();
        daemon.signal(libc::SIGHUP);
        hear(&daemon, answer);
    };
    let mut job = Job::run(&rig, "--tenant a");
    assert_eq!(job.total_bytes, 8 * GIB);
    ok(&rig, "set live --fraction 2/20");
    reload(&slices(6).replace("b.slices", "b.slice"), "line 4: unknown key \"slice\"");
    reload(&slices(8), "a 40% (line 3), b 50% (line 4), c 10% (line 5), live 10%");
    assert_eq!(job.process.ask("10000"), OUT_OF_MEMORY);
    reload(&format!("\u{feff}{}", slices(6).replace('\n', "\r\n")), "reloaded");
    assert_eq!([job.process.ask("10000"), job.process.ask("2000")], [GRANTED, OUT_OF_MEMORY]);
}

#[test]
fn a_change_that_cannot_be_stored_is_undone() {
    let rig = rig();
    let _daemon = start_daemon(&rig, NO_TENANTS);
    fs::create_dir(rig.table_dir().join("state/grants.json")).unwrap();
    assert_refused(&Process::run(&mut cli(&rig, "set a --memory 1G")), 1, "cannot write");
    assert!(granted(&rig).is_empty());
}

#[test]
fn links_under_our_names_are_replaced_and_an_open_state_folder_is_refused() {
    let rig = rig();
    let (dir, target) = (rig.table_dir(), rig.dir().join("target"));
    fs::create_dir_all(dir.join("state")).unwrap();
    let set_mode = |mode| fs::set_permissions(dir.join("state"), PermissionsExt::from_mode(mode));
    set_mode(0o777).unwrap();
    let refused = Process::run(&mut with_config(&rig, "daemon", NO_TENANTS));
    assert_refused(&refused, 1, "others could forge grants");
    set_mode(0o755).unwrap();
    for name in ["control.sock", "grants", "state-path", "state/grants.json"] {
        symlink(&target, dir.join(name)).unwrap();
    }
    let _daemon = start_daemon(&rig, NO_TENANTS);
    ok(&rig, "set a --memory 1G");
    assert!(!target.exists());
}

#[test]
fn the_socket_works_in_a_deep_folder_and_comes_back_if_deleted() {
    let rig = rig();
    let dir = rig.dir().join(" deep".repeat(40));
    let _daemon = serving(with_config(&rig, "daemon", NO_TENANTS).env("GPUFRAC_DIR", &dir));
    fs::remove_file(dir.join("control.sock")).unwrap();
    eventually("the socket", || dir.join("control.sock").exists().then_some(()));
    Process::run(cli(&rig, "set a --memory 1G").env("GPUFRAC_DIR", &dir)).succeeded();
}
