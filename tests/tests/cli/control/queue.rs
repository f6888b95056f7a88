//! Seeing the queue, its order, and leaving it.

use super::*;

#[test]
fn it_lists_who_waits_for_what_and_cancel_takes_a_job_out() {
    let rig = one_gpu();
    assert_refused(&Process::run(&mut cli(&rig, "queue")), 1, "no daemon answers");
    let daemon = start_daemon(&rig, NO_TENANTS);
    assert_eq!(ok(&rig, "queue"), "No job is waiting.\n");
    let _running = Job::run(&rig, "--tenant running --memory 30G");
    let mut command = cli(&rig, "run --wait --tenant large --memory 20G --compute 0.5 -- echo");
    let large = Process::start(command.args(["$(a b)", "\x1b[2J"]));
    hear(&large, "large is waiting, number 1");
    let mut small = waiting(&rig, "--tenant small --memory 5G", 2);

    assert_eq!(queue(&rig), ["large room", "small turn"]);
    let job = status(&rig)["queue"][0].take();
    assert_eq!([&job["position"], &job["pid"]], [1, large.pid()]);
    assert_eq!(job["uid"], gpufrac_table::current_uid());
    assert!(job["waited_seconds"].as_f64().is_some_and(|it| it > 0.0 && it < 600.0), "{job}");
    for words in ["queue", "status"] {
        let text = ok(&rig, words);
        for wanted in ["asks for: memory 20 GiB, share 0.5", "command: echo '$(a b)' '?[2J'"] {
            assert!(text.contains(wanted), "{text}");
        }
        assert!(text.lines().all(|line| line.chars().count() <= 80), "{text}");
    }
    assert!(ok(&rig, "status").contains("10 GiB and 100% of its time, kept for a waiting job"));
    let published = fs::read_to_string(rig.table_dir().join("queue.json")).unwrap();
    assert!(!published.contains("a b"), "{published}");

    assert_refused(&Process::run(&mut cli(&rig, "cancel running")), 1, "`gpufrac evict` ends");
    assert_refused(&Process::run(&mut cli(&rig, "cancel typo")), 1, "no job typo is waiting");
    assert_refused(&Process::run(&mut cli(&rig, "evict large")), 1, "`gpufrac cancel` takes it");
    ok(&rig, "cancel large");
    hear(&large, "job large was taken out of the queue");
    assert!(small.line().starts_with(&(5 * GIB).to_string()));
    for line in ["queued large: memory 20 GiB", "cancelled large", "started small: memory 5 GiB"] {
        hear(&daemon, line);
    }
}

#[test]
fn priority_orders_it_and_its_order_and_times_outlast_a_restart() {
    let rig = one_gpu();
    let daemon = start_daemon(&rig, NO_TENANTS);
    let running = Job::run(&rig, "--memory 30G");
    let _low = waiting(&rig, "--tenant low --memory 20G --priority low", 1);
    let _normal = waiting(&rig, "--tenant normal --memory 30G", 1);
    let mut high = waiting(&rig, "--tenant high --memory 30G --priority high", 1);
    let waited = || status(&rig)["queue"][2]["waited_seconds"].as_f64().unwrap();
    let before = waited();
    drop(daemon);
    let _daemon = start_daemon(&rig, NO_TENANTS);
    assert_eq!(queue(&rig), ["high room", "normal room", "low room"]);
    assert!(waited() > before);
    drop(running);
    assert!(high.line().starts_with(&(30 * GIB).to_string()));
    // It passes jobs of lower priority even without waiting.
    ok(&rig, "run --memory 1G --priority high true");
    let hasty = Process::run(&mut cli(&rig, "run --memory 1G true"));
    assert_refused(&hasty, 125, "kept for a waiting job");
}

#[test]
fn a_low_job_that_has_waited_long_enough_is_passed_by_nobody() {
    let rig = one_gpu();
    let _daemon = start_daemon(&rig, "queue_ageing = '1s'");
    let _running = Job::run(&rig, "--memory 30G");
    let _low = waiting(&rig, "--tenant low --memory 20G --priority low", 1);
    let waited = || status(&rig)["queue"][0]["waited_seconds"].as_f64().unwrap();
    eventually("two periods of ageing", || (waited() > 2.0).then_some(()));
    let _high = waiting(&rig, "--tenant high --memory 1G --priority high", 2);
    assert_eq!(queue(&rig), ["low room", "high turn"]);
}

#[test]
fn a_suspended_job_keeps_its_place_and_holds_nobody_up() {
    let rig = one_gpu();
    let _daemon = start_daemon(&rig, NO_TENANTS);
    let running = Job::run(&rig, "--memory 30G");
    let mut first = waiting(&rig, "--tenant first --memory 38G", 1);
    let mut second = waiting(&rig, "--tenant second --memory 5G", 2);
    first.stop();
    assert!(second.line().starts_with(&(5 * GIB).to_string()));
    drop((running, second));
    assert_eq!(queue(&rig), ["first resume"]);
    ok(&rig, "run --memory 40G true");
    first.signal(libc::SIGCONT);
    assert!(first.line().starts_with(&(38 * GIB).to_string()));
}

#[test]
fn a_tenants_max_jobs_queues_its_later_jobs_but_not_one_inside_another() {
    let (rig, config) = (one_gpu(), "tenants.chat = { memory = '4G', max_jobs = 1 }");
    let daemon = start_daemon(&rig, config);
    let mut nested = cli(&rig, "run --tenant chat sh -c");
    let script = r#""$0" run --wait --tenant chat "$1"; true"#;
    let first = Job::start(nested.arg(script).arg(gpufrac()).arg(program(&rig)));
    let refused = Process::run(&mut cli(&rig, "run --tenant chat true"));
    assert_refused(&refused, 125, "tenant chat may run 1 job at once. --wait would queue it");
    let mut second = waiting(&rig, "--tenant chat", 1);
    drop(daemon);
    let _daemon = start_daemon(&rig, config);
    assert_eq!(queue(&rig), [format!("chat/{} allowance", second.pid())]);
    first.process.finish();
    assert!(second.line().starts_with(&(4 * GIB).to_string()));
}
