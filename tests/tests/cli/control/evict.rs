//! `gpufrac evict`.

use super::*;
use gpufrac_policy::{Bytes, Declaration, TenantKey};
use gpufrac_table::{Folder, Member, current_uid};

fn has_ended(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).map_or(true, |stat| stat.contains(") Z "))
}

#[test]
fn a_job_is_ended_whole_and_its_room_goes_to_the_queue() {
    let rig = one_gpu();
    let daemon = start_daemon(&rig, NO_TENANTS);
    let mut command = cli(&rig, "run --tenant hoarder --memory 28G sh -c");
    let script = r#"setsid env -i sleep 600 & echo $!; exec "$0""#;
    let mut hoarder = Process::start(command.arg(script).arg(program(&rig)));
    let (stray, _) = (hoarder.line(), hoarder.line());
    hoarder.stop();
    let mut bystander = Job::run(&rig, "--memory 2G");
    let mut next = waiting(&rig, "--memory 30G", 1);
    assert_eq!(ok(&rig, "evict hoarder --grace 1h"), "Ended 2 processes of tenant hoarder.\n");
    assert_eq!((signal_of(&mut hoarder), has_ended(&stray)), (Some(libc::SIGTERM), true));
    assert!(next.line().starts_with(&(30 * GIB).to_string()));
    assert_eq!(bystander.process.ask("100"), GRANTED);
    hear(&daemon, " evicted hoarder: SIGTERM to PID ");
    assert_refused(&Process::run(&mut cli(&rig, "evict hoarder")), 1, "there is no tenant hoarder");
}

#[test]
fn one_that_ignores_sigterm_is_killed_even_if_the_command_is_interrupted() {
    let rig = rig();
    let daemon = start_daemon(&rig, NO_TENANTS);
    let mut command = cli(&rig, "run --tenant deaf --memory 2G sh -c");
    let mut deaf = Job::start(command.arg(r#"trap '' TERM; exec "$0""#).arg(program(&rig)));
    let evict = Process::start(&mut cli(&rig, "evict deaf --grace 1h"));
    hear(&daemon, "SIGTERM");
    drop(evict);
    assert_eq!(deaf.process.ask("100"), GRANTED);
    let (code, left) = http(&rig, "PUT /v1/evictions/deaf", r#"{"grace_seconds": 0.1}"#);
    assert_eq!((code, &left["pids"]), (200, &json!([deaf.process.pid()])));
    assert_eq!(signal_of(&mut deaf.process), Some(libc::SIGKILL));
    assert_eq!(daemon.stderr().matches("SIGTERM").count(), 1);
    assert_eq!(http(&rig, "PUT /v1/evictions/deaf", r#"{"grace_seconds": -1}"#).0, 400);
}

#[test]
fn of_any_other_tenant_only_the_processes_on_a_gpu_end_with_or_without_the_daemon() {
    let rig = rig();
    let mut daemon = Some(start_daemon(&rig, "tenants.chat.memory = '4G'"));
    for _ in 0..2 {
        let mut command = cli(&rig, "run --tenant chat sh -c");
        let mut server = Job::start(command.arg(r#""$0"; echo $?"#).arg(program(&rig))).process;
        assert_eq!(ok(&rig, "evict chat"), "Ended 1 process of tenant chat.\n");
        assert_eq!(server.line(), (128 + libc::SIGTERM).to_string());
        assert_eq!(ok(&rig, "evict chat"), "Tenant chat has no process to end.\n");
        assert_eq!(granted(&rig), ["chat", "chat"]);
        daemon.take();
    }
}

#[test]
fn a_pid_in_the_table_that_is_another_processs_is_not_signalled() {
    let rig = rig();
    let _daemon = start_daemon(&rig, NO_TENANTS);
    let mut innocent = Process::start(&mut Command::new("cat"));
    let (name, uid) = ("stale".parse().unwrap(), current_uid());
    let slot = Declaration::new(TenantKey::named(uid, &name), name, uid, innocent.pid());
    let gpu = rig.machine.record().gpus[0].uuid.parse().unwrap();
    let folder = Folder::locate(Some(&rig.table_dir()));
    let _member = Member::join(&folder, gpu, Bytes(40 * GIB), slot).unwrap();
    assert_eq!(ok(&rig, "evict stale --grace 0"), "Tenant stale has no process to end.\n");
    assert_eq!(innocent.ask("alive"), "alive");
}

#[test]
#[ignore = "needs root, to make a PID namespace"]
fn a_tenant_in_a_pid_namespace_is_found() {
    let rig = rig();
    let _daemon = start_daemon(&rig, NO_TENANTS);
    let mut command = rig.tenant("unshare", "TENANT=boxed MEMORY=2G");
    command.args(["-pf", "--kill-child", "sh", "-c", r#""$0"; echo $?"#]).arg(program(&rig));
    let mut container = Job::start(&mut command).process;
    assert_eq!(ok(&rig, "evict boxed"), "Ended 1 process of tenant boxed.\n");
    assert_eq!(container.line(), (128 + libc::SIGTERM).to_string());
}
