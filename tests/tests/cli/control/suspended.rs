//! A daemon that is there but silent, as after Ctrl-Z.

use super::*;

#[test]
fn commands_say_that_the_daemon_is_suspended_and_leave_nothing_behind() {
    let rig = rig();
    let daemon = start_daemon(&rig, NO_TENANTS);
    ok(&rig, "set kept --memory 8GiB");
    let before = http(&rig, "GET /v1/grants", "").1;
    daemon.stop();
    let advice = format!("the daemon is suspended (`kill -CONT {}`", daemon.pid());
    let asking = ["set new --memory 1GiB", "set kept --memory 1GiB", "remove kept", "pick"]
        .map(|words| Process::start(&mut cli(&rig, words)));
    let needy = Process::start(&mut cli(&rig, "run --gpus 2 --memory 1GiB true"));
    let jobs = [("--memory 4GiB", 4), ("--tenant kept", 8)].map(|(flags, gib)| {
        let job = Job::run(&rig, flags);
        assert_eq!(job.total_bytes, gib * GIB);
        hear(&job.process, &advice);
        job
    });
    asking.into_iter().for_each(|process| assert_refused(&process.finish(), 1, &advice));
    assert_eq!(needy.finish().status.code(), Some(125));

    daemon.signal(libc::SIGCONT);
    // The first answer may overtake the abandoned requests.
    for _ in 0..2 {
        assert_eq!(http(&rig, "GET /v1/grants", "").1, before);
    }
    drop(jobs);
}

#[test]
fn a_job_that_waits_outlasts_a_suspended_daemon() {
    let rig = rig();
    let daemon = start_daemon(&rig, NO_TENANTS);
    daemon.stop();
    let mut run = cli(&rig, "run --wait --tenant patient --memory 4GiB --");
    let mut job = Process::start(run.arg(program(&rig)));
    hear(&job, "the daemon is suspended");
    hear(&job, "waiting for it");
    daemon.signal(libc::SIGCONT);
    assert!(job.line().starts_with(&(4 * GIB).to_string()));
    assert_eq!(granted(&rig), ["patient"]);
}
