use super::*;
use std::fs;
use std::os::unix::fs::PermissionsExt;

const CONFIG: &str = "reserve = '8GiB'\n[tenants.chat]\nfraction = '25%'";

#[test]
fn a_named_tenant_gets_its_grant_and_can_only_ask_for_less() {
    let rig = rig();
    let _daemon = start_daemon(&rig, CONFIG);
    let mut job = Job::run(&rig, "--tenant chat --fraction 1");
    assert_eq!(job.total_bytes, 8 * GIB);
    assert_eq!([job.process.ask("7000"), job.process.ask("1000")], [GRANTED, OUT_OF_MEMORY]);
    assert!(rig.machine.record().process(job.process.pid(), 0).peak_bytes <= 8 * GIB);
    drop(job);
    assert_eq!(Job::run(&rig, "--tenant chat --memory 2G").total_bytes, 2 * GIB);
}

#[test]
fn grants_outlive_it_however_it_ends() {
    for (signal, code) in [(libc::SIGTERM, Some(0)), (libc::SIGINT, Some(0)), (libc::SIGKILL, None)]
    {
        let rig = rig();
        let daemon = start_daemon(&rig, CONFIG);
        assert_eq!(status(&rig)["daemon"]["pid"], daemon.pid());
        daemon.signal(signal);
        assert_eq!(daemon.finish().status.code(), code);
        assert_eq!(status(&rig)["daemon"], Value::Null);
        assert_eq!(Job::run(&rig, "--tenant chat").total_bytes, 8 * GIB);
        start_daemon(&rig, CONFIG);
    }
}

#[test]
fn a_refused_daemon_leaves_the_grants_as_they_were() {
    let rig = rig();
    let first = start_daemon(&rig, CONFIG);
    let run = |config| Process::run(&mut with_config(&rig, "daemon", config));
    let running = format!("a daemon (PID {}) already serves", first.pid());
    assert_refused(&run("tenants.chat.fraction = 1"), 1, &running);
    drop(first);
    assert_refused(&run("\ntenants.chat.fractoin = 1"), 1, "daemon.toml\": line 2: unknown key");
    let over = "[tenants]\nchat.memory = '30G'\nother.memory.1 = '11G'";
    assert_refused(
        &run(over),
        1,
        "on GPU 1 add up to 41 GiB of memory, 1 GiB more than the 40 GiB",
    );
    if !std::path::Path::new("/etc/gpufrac/daemon.toml").exists() {
        assert_refused(&Process::run(&mut cli(&rig, "daemon")), 1, "give --config");
    }
    assert_eq!(Job::run(&rig, "--tenant chat").total_bytes, 8 * GIB);
}

#[test]
fn deleted_grants_and_a_deleted_folder_come_back() {
    let rig = rig();
    let (dir, grants) = (rig.table_dir(), rig.table_dir().join("grants"));
    fs::create_dir(&dir).unwrap();
    fs::set_permissions(&dir, fs::Permissions::from_mode(0o1777)).unwrap();
    let daemon = start_daemon(&rig, CONFIG);
    fs::remove_file(&grants).unwrap();
    eventually("the grants", || grants.exists().then_some(()));
    fs::rename(&dir, rig.dir().join("gone")).unwrap();
    eventually("the folder", || grants.exists().then_some(()));
    assert_eq!(fs::metadata(&dir).unwrap().permissions().mode() & 0o7777, 0o1777);
    assert_eq!(status(&rig)["daemon"]["pid"], daemon.pid());
    assert_eq!(Job::run(&rig, "--tenant chat").total_bytes, 8 * GIB);
}

#[test]
fn the_example_checks_out_and_checking_publishes_nothing() {
    let rig = rig();
    let mut command = cli(&rig, "daemon --check --config");
    // A shell that preloads the shim must not shrink the card that the daemon divides.
    command.env("LD_PRELOAD", gpufrac_tests::shim()).env("GPUFRAC_FRACTION", "0.1");
    let checked = Process::run(command.arg(gpufrac_tests::repository().join("deploy/daemon.toml")));
    assert_eq!(
        checked.succeeded().stdout,
        "GPU 0: chat: memory 19.5 GiB, share 50.0%, high priority\n\
         GPU 0: training: memory 11.7 GiB, share 30.0%, low priority\n\
         GPU 0: notebook: memory 2 GiB, share 20.0%, limit 50.0%\n"
    );
    assert!(!rig.table_dir().exists());
}

#[test]
fn a_restart_with_a_changed_file_reaches_running_jobs() {
    let rig = rig();
    let first = start_daemon(&rig, CONFIG);
    let mut job = Job::run(&rig, "--tenant chat");
    assert_eq!(job.process.ask("9000"), OUT_OF_MEMORY);
    drop(first);
    let _second = start_daemon(&rig, "tenants.chat.memory = '10G'");
    assert_eq!([job.process.ask("9000"), job.process.ask("1000")], [GRANTED, OUT_OF_MEMORY]);
}

#[test]
fn what_a_killed_daemon_had_half_written_is_cleared_away() {
    let rig = rig();
    drop(start_daemon(&rig, "[tenants]"));
    let left = [".daemon-a1", "state/.daemon-b2"].map(|name| rig.table_dir().join(name));
    left.iter().for_each(|path| std::fs::write(path, "{").unwrap());
    let _daemon = start_daemon(&rig, "[tenants]");
    assert_eq!(left.map(|path| path.exists()), [false; 2]);
}
