//! Idle times, and the config's terms for a tenant. Those for groups are tested in `lab`.

use super::*;
use gpufrac_bench::load::{Load, Shape};

fn idle_seconds(rig: &Rig, name: &str) -> Option<f64> {
    let tenants = status(rig)["gpus"][0]["tenants"].take();
    tenants.as_array().unwrap().iter().find(|it| it["name"] == name)?["idle_seconds"].as_f64()
}

#[track_caller]
fn await_idle(rig: &Rig, name: &str, seconds: f64) {
    eventually("idleness", || idle_seconds(rig, name).filter(|idle| *idle > seconds));
}

/// A process of a tenant of the config's, which holds `gib`.
fn holding(rig: &Rig, name: &str, gib: u64) -> Process {
    let mut job = Job::run(rig, &format!("--tenant {name}")).process;
    assert_eq!(job.ask(&(gib << 10).to_string()), GRANTED);
    job
}

#[test]
fn a_long_kernel_or_a_throttled_tenant_is_not_idle_and_an_unmetered_one_is_unknown() {
    let rig = one_gpu();
    let busy = |settings: &str, kernel_ns| {
        let mut command = rig.tenant(gpufrac(), settings);
        let mut load = Load::spawn(&mut command, &Shape::saturating(kernel_ns)).unwrap();
        load.go().unwrap();
        load
    };
    let _throttled = busy("TENANT=throttled COMPUTE_LIMIT=0.001", 200_000_000);
    let _long = busy("TENANT=long MEMORY=2G", 100_000_000_000);
    let _idle = ["--tenant off --memory 2G --compute off", "--tenant idle --memory 2G"]
        .map(|flags| Job::run(&rig, flags));
    await_idle(&rig, "idle", 4.0);
    for name in ["throttled", "long"] {
        assert!(idle_seconds(&rig, name).unwrap() < 3.0, "{name}");
    }
    assert_eq!(idle_seconds(&rig, "off"), None);
}

#[test]
fn an_idle_tenant_is_evicted_only_for_a_waiting_job_and_only_if_that_is_enough() {
    let rig = one_gpu();
    let terms = "compute = 0.1, idle_timeout = '1s'";
    let config = format!(
        "[tenants]\noldest = {{ {terms}, on_idle = 'evict' }}\n\
         newer = {{ {terms}, on_idle = 'evict' }}\nprotected = {{ {terms} }}"
    );
    let daemon = start_daemon(&rig, &config);
    let mut tenants = ["oldest", "newer", "protected"].map(|name| holding(&rig, name, 12));
    await_idle(&rig, "protected", 1.0);
    // Ending both would leave it short.
    let hopeless = waiting(&rig, "--tenant hopeless --memory 30G", 1);
    await_idle(&rig, "protected", idle_seconds(&rig, "protected").unwrap() + 3.0);
    assert!(tenants.iter_mut().all(|tenant| tenant.ending().is_none()), "{}", daemon.stderr());
    drop(hopeless);

    let mut job = waiting(&rig, "--tenant next --memory 10G", 1);
    assert!(job.line().starts_with(&(10 * GIB).to_string()));
    assert_eq!(signal_of(&mut tenants[0]), Some(libc::SIGTERM));
    assert!(tenants[1..].iter_mut().all(|tenant| tenant.ask("1") == GRANTED));
    hear(&daemon, "idle_timeout evicted oldest, idle for ");
    hear(&daemon, ", to make room for next: SIGTERM to PID");
}

#[test]
fn an_idle_swappable_tenant_lends_its_room_to_a_job_and_comes_back_whole() {
    let rig = Rig::new(&Spec { gpus: 1, memory_bytes: 4 * GIB, ..Spec::default() });
    let config =
        "tenants.chat = { memory = '3G', swap = true, idle_timeout = '2s', on_idle = 'evict' }";
    let daemon = start_daemon(&rig, config);
    let mut chat =
        Load::spawn(&mut rig.tenant(gpufrac(), "TENANT=chat"), &Shape::default()).unwrap();
    assert!(!chat.fill(8 << 20, 2).unwrap().refused);
    chat.write_pattern().unwrap();
    let mut job = waiting(&rig, "--tenant next --memory 3800M", 1);
    assert!(job.line().starts_with(&(3800u64 << 20).to_string()));
    assert_eq!(rig.machine.record().process(chat.pid(), 0).bytes, 0);
    assert_eq!(job.ask("3200"), GRANTED);
    hear(&daemon, "idle_timeout swapped out chat, idle for ");
    drop(daemon);
    let _daemon = start_daemon(&rig, config);

    let woken = std::thread::spawn(move || chat.has_pattern().unwrap());
    let swap = || status(&rig)["gpus"][0]["tenants"][0]["processes"][0]["swap"].take();
    eventually("it to wait for room", || (swap()["is_waiting"] == true).then_some(()));
    job.finish();
    assert!(woken.join().unwrap());
    // A grant that never ends could keep it out for good.
    let lasting = Process::run(&mut cli(&rig, "set other --memory 3G"));
    assert_refused(&lasting, 1, "that swappable tenant chat needs");
}

#[test]
fn max_time_ends_each_process_of_a_lasting_tenant_in_its_turn() {
    let rig = one_gpu();
    let daemon = start_daemon(&rig, "tenants.chat = { memory = '4G', max_time = '2s' }");
    let mut other = Job::run(&rig, "--memory 2G").process;
    for _ in 0..2 {
        let began = std::time::Instant::now();
        let mut process = Job::run(&rig, "--tenant chat").process;
        assert_eq!(signal_of(&mut process), Some(libc::SIGTERM));
        assert!(began.elapsed().as_secs() >= 2);
    }
    assert_eq!(other.ask("1"), GRANTED);
    hear(&daemon, "max_time evicted chat after 2s");
}
