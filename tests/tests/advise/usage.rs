//! The daemon's record, and `gpufrac usage`.

use super::*;
use serde_json::json;
use std::fs;
use std::time::{SystemTime, UNIX_EPOCH};

fn usage(rig: &Rig, flags: &str) -> Value {
    json(&Process::run(&mut cli(rig, &format!("usage --json {flags}"))).succeeded())
}

/// Those in one file of the record.
fn stays(rig: &Rig, file: &str) -> Vec<Value> {
    let text = fs::read_to_string(rig.table_dir().join("state").join(file)).unwrap_or_default();
    text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

fn start(rig: &Rig, settings: &str, words: &str) -> Process {
    let mut process = Process::start(rig.tenant(job(rig), settings).args(words.split(' ')));
    process.line();
    process
}

fn stop(daemon: Process) {
    daemon.signal(libc::SIGTERM);
    daemon.finish().succeeded();
}

#[test]
fn a_stay_survives_a_restart_and_ends_with_its_true_peak_and_time() {
    let rig = Rig::default();
    let config = "[tenants.big]\nfraction = 0.5\n";
    let daemon = start_daemon(&rig, config);
    let running = rig.table_dir().join("state/usage.running.jsonl");
    eventually("its first look", || running.exists().then_some(()));
    let mut job = start(&rig, "TENANT=big", "work 300 sleep 200 say 0 await 0 work 200 spike 3000");
    stop(daemon);
    assert_eq!(usage(&rig, "")["users"][0]["jobs"], 1);

    let saved = || running.metadata().unwrap().modified().unwrap();
    let before = saved();
    let daemon = start_daemon(&rig, config);
    eventually("its first look", || (saved() > before).then_some(()));
    let pid = job.pid();
    job.send("");
    job.finish().succeeded();
    let stay = eventually("the stay to end", || stays(&rig, "usage.jsonl").pop());
    let truth = rig.machine.record().process(pid, 0);
    assert!(stay["peak_bytes"].as_u64().unwrap().abs_diff(truth.peak_bytes) <= 4 * MIB, "{stay}");
    let gpu_seconds = stay["gpu_seconds"].as_f64().unwrap();
    assert!((gpu_seconds * 1e9 / truth.busy_ns as f64 - 1.0).abs() < 0.15, "{stay}");

    // The tenant's account and slot outlive it, and must not count for its next stay.
    let next = start(&rig, "TENANT=big", "say 0 await 0");
    stop(daemon);
    drop(next);
    let next = stays(&rig, "usage.running.jsonl").pop().unwrap();
    assert!(next["gpu_seconds"] == 0.0 && next["peak_bytes"].as_u64() < Some(GIB), "{next}");
    let report = usage(&rig, "");
    // SAFETY: `geteuid` takes nothing.
    assert_eq!(report["users"][0]["uid"], unsafe { libc::geteuid() });
    assert_eq!(
        (&report["users"][0]["jobs"], &report["oversized"][0]["name"]),
        (&json!(2), &json!("big"))
    );
}

#[test]
fn it_totals_each_user_and_names_the_oversized() {
    let rig = Rig::default();
    let now_ms = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() * 1000;
    // Ten hours with half the time and 20 GiB, ending `ago` hours ago.
    let stay = |name: &str, uid: u32, gpu: u32, ago: u64, share: f64, gib: u64| {
        let (seconds, last_ms) = (36_000.0, now_ms - ago * 3_600_000);
        json!({
            "version": 1, "id": name, "name": name, "uid": uid, "gpu": gpu.to_string(),
            "first_seen_ms": last_ms - 36_000_000, "last_seen_ms": last_ms, "seconds": seconds,
            "gpu_seconds": share * seconds, "share_seconds": 0.5 * seconds,
            "quota_bytes": 20 * GIB, "peak_bytes": gib * GIB,
            "held_byte_seconds": (20 * GIB) as f64 * seconds,
            "used_byte_seconds": (gib * GIB) as f64 * seconds,
        })
        .to_string()
    };
    let roomy = format!("roomy\u{1b}[2J{}", "x".repeat(100));
    let lines = [
        stay("fitting", 0, 0, 0, 0.45, 18),
        stay("fitting", 0, 1, 0, 0.45, 18),
        stay("idle", 0, 0, 100, 0.05, 18),
        stay(&roomy, 54_321, 0, 0, 0.4, 2),
        "{\"version\":2}".into(),
    ];
    fs::create_dir_all(rig.table_dir().join("state")).unwrap();
    fs::write(rig.table_dir().join("state/usage.jsonl"), lines.join("\n")).unwrap();

    let text = Process::run(&mut cli(&rig, "usage")).succeeded().stdout;
    assert!(!text.contains('\u{1b}'));
    let text = unwrapped(&text);
    for wanted in [
        "root 2 9.50 15.00 540.00 600.00 18 GiB 54321 1 4.00 5.00 20.00 200.00 2 GiB",
        "10.00 2.0 / 20.0 GiB -",
        "10.00 - 5% / 50%",
        "left out: 1.",
    ] {
        assert!(text.contains(wanted) && !text.contains("fitting"), "no {wanted:?} in {text}");
    }
    let recent = usage(&rig, "--since 5h");
    assert!((recent["users"][0]["gpu_hours"].as_f64().unwrap() - 4.5).abs() < 0.1, "{recent}");
    assert_eq!(recent["oversized"].as_array().unwrap().len(), 1);
}

#[test]
fn with_no_record_it_says_who_keeps_one() {
    let finished = Process::run(&mut cli(&Rig::default(), "usage"));
    assert!(
        !finished.status.success() && finished.stderr.contains("gpufrac daemon"),
        "{finished:?}"
    );
}

#[test]
fn commands_that_find_no_daemon_mention_a_forgotten_simulate() {
    let rig = Rig::default();
    for command in ["usage", "set a --fraction 0.5", "remove a", "pick", "cdi"] {
        for flag in ["", " --simulate"] {
            let said = Process::run(&mut cli(&rig, &format!("{command}{flag}"))).stderr;
            assert!(said.contains("`gpufrac daemon`"), "{command}{flag}: {said}");
            assert_eq!(said.contains("--simulate"), flag.is_empty(), "{command}{flag}: {said}");
        }
    }
}

#[test]
fn stays_end_when_their_table_is_gone() {
    let rig = Rig::default();
    let stay = json!({ "version": 1, "id": "1", "name": "old", "gpu": "0".repeat(32) });
    let daemon = start_daemon(&rig, "");
    stop(daemon);
    let empty = Process::run(&mut cli(&rig, "usage")).succeeded().stdout;
    assert_eq!(empty, "No tenant has been recorded yet.\n");
    fs::write(rig.table_dir().join("state/usage.running.jsonl"), stay.to_string()).unwrap();
    stop(start_daemon(&rig, ""));
    assert_eq!(stays(&rig, "usage.jsonl")[0]["name"], "old");
    assert!(stays(&rig, "usage.running.jsonl").is_empty());
}
