//! Who may see and end whose jobs, and the config's terms for a group.

use super::*;

impl Lab {
    /// One GPU of 24 GiB, and `terms` for the students.
    fn with_terms(terms: &str) -> Self {
        let lab = Self::on(&Spec { gpus: 1, memory_bytes: 24 * GIB, ..Spec::default() });
        let config = CONFIG.replace("'20GiB'", &format!("'20GiB'\n{terms}"));
        lab.write("/etc/gpufrac/daemon.toml", &config);
        lab
    }

    fn start(&self, uid: u32, words: &str) -> Process {
        Process::start(&mut self.shell(uid, &format!("exec gpufrac run {words}")))
    }

    fn job(&self, uid: u32, flags: &str) -> Process {
        let mut job = self.start(uid, &format!("{flags} tenant"));
        job.line();
        job
    }
}

#[test]
#[ignore = "needs root, to be several users"]
fn only_its_owner_or_an_administrator_ends_a_job_and_the_log_says_who() {
    let lab = Lab::with_terms("");
    let daemon = lab.daemon();
    let mut jobs = [lab.job(2000, "--tenant big --memory 16G"), lab.job(2001, "")];
    let waiter = lab.start(2002, "--wait --tenant next --memory 20G tenant");
    hear(&waiter, "number 1");
    for (words, wanted) in [
        ("evict big", "u2000's, so only they and root or group staff can evict"),
        ("evict big --user u2000", "is u2000's"),
        ("evict user:u2001", "is u2001's"),
        ("evict next", "is u2002's"),
        ("evict u2001", "that user's own is user:u2001"),
        ("cancel next", "only root or group staff can cancel"),
    ] {
        assert_refused(&lab.run(2003, &format!("gpufrac {words}")), 1, wanted);
    }
    assert!(jobs.iter_mut().all(|job| job.ask("1") == GRANTED));
    lab.run(ADMIN, "gpufrac cancel next && gpufrac evict big").succeeded();
    lab.run(2001, "gpufrac evict user:u2001 && gpufrac set mine --memory 1G").succeeded();
    assert!(jobs.iter_mut().all(|job| signal_of(job) == Some(libc::SIGTERM)));
    daemon.signal(libc::SIGHUP);
    for line in [
        "u2000 started big: memory 16 GiB on GPU 0",
        "u2002 queued next: memory 20 GiB",
        "u3000 cancelled next",
        "u3000 evicted big",
        "u2000's job big ended",
        "u2001 evicted user:u2001",
        "u2001 set mine: memory 1 GiB on GPU 0",
        "root reloaded the config",
    ] {
        hear(&daemon, line);
    }
}

#[test]
#[ignore = "needs root, to be several users"]
fn a_name_that_two_users_have_chosen_ends_only_one_of_them() {
    let lab = Lab::with_terms("");
    let mut jobs = [GUEST, ADMIN].map(|uid| lab.job(uid, "--tenant same --memory 1G"));
    let _daemon = lab.daemon();
    assert_refused(&lab.run(ROOT, "gpufrac evict same"), 1, "u3000, u3001; choose with --user");
    assert_refused(&lab.run(2000, "gpufrac evict same"), 1, "may end only their own");
    lab.run(GUEST, "gpufrac evict same").succeeded();
    assert_eq!((signal_of(&mut jobs[0]), &*jobs[1].ask("1")), (Some(libc::SIGTERM), GRANTED));
}

#[test]
#[ignore = "needs root, to be several users"]
fn command_lines_are_shown_only_to_those_whom_proc_shows_them() {
    let lab = Lab::with_terms("");
    let _daemon = lab.daemon();
    let mut running = lab.start(2000, "--memory 16G tenant first-secret");
    running.line();
    let waiter = lab.start(2002, "--wait --memory 20G tenant second-secret");
    hear(&waiter, "number 1");
    let seen = |uid: u32, hidepid: u32| {
        let line = format!(
            "mount -t proc -o hidepid={hidepid} proc /proc && setpriv --reuid {uid} --regid {uid} \
             --clear-groups sh -c 'gpufrac status --json && gpufrac status && gpufrac queue'"
        );
        let text = lab.run(ROOT, &line).succeeded().stdout;
        assert!(text.contains("user: u2000") && text.contains("u2002"), "{text}");
        ["first-secret", "second-secret"].map(|secret| text.contains(secret))
    };
    assert_eq!(seen(2001, 0), [true, true]);
    for hidepid in [1, 2] {
        let seen = [2001, 2000, ROOT].map(|uid| seen(uid, hidepid));
        assert_eq!(seen, [[false, false], [true, false], [true, true]]);
    }
}

#[test]
#[ignore = "needs root, to be several users"]
fn a_groups_idle_timeout_takes_back_notebooks_jobs_and_unused_grants() {
    let lab = Lab::with_terms("idle_timeout = '1s'\non_idle = 'evict'");
    let daemon = lab.daemon();
    let mut notebook = lab.job(2000, "");
    let mut shell = lab.start(2001, "--tenant shell --memory 6G cat");
    shell.ask("started");
    lab.run(2002, "gpufrac set unused --memory 6G").succeeded();
    let mut admins = lab.job(ADMIN, "--memory 4G");
    let mut next = lab.start(2003, "--wait --memory 20G tenant");
    assert!(next.line().starts_with(&(20 * GIB).to_string()));
    assert_eq!([signal_of(&mut notebook), signal_of(&mut shell)], [Some(libc::SIGTERM); 2]);
    assert_eq!(admins.ask("1"), GRANTED);
    hear(&daemon, "idle_timeout removed unused");
}

#[test]
#[ignore = "needs root, to be several users"]
fn a_groups_max_jobs_and_max_time_hold_for_each_member() {
    let lab = Lab::with_terms("max_jobs = 1\nmax_time = '5s'");
    let daemon = lab.daemon();
    let mut first = lab.start(2000, "--tenant first --memory 2G cat");
    first.ask("started");
    let refused = lab.run(2000, "gpufrac run --memory 2G true");
    assert_refused(&refused, 125, "group students allows you 1 job at once");
    let mut second = lab.start(2000, "--wait --memory 2G tenant");
    lab.run(2001, "gpufrac run --memory 2G true").succeeded();
    assert_eq!(signal_of(&mut first), Some(libc::SIGTERM));
    // Its time in the queue doesn't count.
    second.line();
    assert_eq!(second.ask("1"), GRANTED);
    hear(&daemon, "max_time evicted first after 5s");
}

#[test]
#[ignore = "needs root, to be several users"]
fn check_prints_one_line_for_a_group() {
    let lab = Lab::open();
    let config = CONFIG.replace("'20GiB'", "'20GiB'\nidle_timeout = '30m'\non_idle = 'evict'");
    lab.write("/etc/gpufrac/daemon.toml", &config);
    let wanted = "group students (12 users): memory 8 GiB on GPUs 0, 1, 2, 3; may ask for 20 GiB; \
        evicted after 30m idle if a job waits\neveryone else: may ask for 0 B\n";
    assert_eq!(lab.run(ROOT, "gpufrac daemon --check").succeeded().stdout, wanted);
}

#[test]
#[ignore = "needs root, to be several users"]
fn a_program_that_a_script_restarts_does_not_get_its_room_back_first() {
    let lab = Lab::with_terms("idle_timeout = '1s'\non_idle = 'evict'");
    let daemon = lab.daemon();
    let script = "for try in 1 2; do gpufrac run --gpu 0 tenant; done; echo gave up";
    let mut looping = Job::start(&mut lab.shell(2000, script)).process;
    let mut next = lab.start(2001, "--wait --tenant next --memory 20G tenant");
    assert_eq!(looping.line(), "gave up");
    assert!(next.line().starts_with(&(20 * GIB).to_string()));
    assert_eq!(daemon.stderr().matches("evicted").count(), 1);
    drop(next);
    lab.job(2000, "");
}

#[test]
#[ignore = "needs root, to be several users"]
fn an_idle_swappable_job_is_ended_if_the_host_could_not_hold_it() {
    let lab = Lab::with_terms("swap = true\nidle_timeout = '1s'\non_idle = 'evict'");
    let host = "mkdir -p /etc/host/proc && echo 'MemTotal: 1048576 kB' >/etc/host/proc/meminfo";
    let daemon = format!("{host} && GPUFRAC_SYSROOT=/etc/host exec gpufrac daemon");
    let _daemon = serving(&mut lab.shell(ROOT, &daemon));
    let mut idle = lab.job(2000, "--memory 16G");
    lab.job(ADMIN, "--wait --memory 20G");
    assert_eq!(signal_of(&mut idle), Some(libc::SIGTERM));
}
