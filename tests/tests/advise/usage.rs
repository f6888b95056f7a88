//! The daemon's record, and `gpufrac usage`.

use super::*;
use gpufrac_tests::PrivateRoot;
use serde_json::json;
use std::fs;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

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

fn write_record(rig: &Rig, lines: impl IntoIterator<Item = impl ToString>) {
    let lines: Vec<_> = lines.into_iter().map(|line| line.to_string()).collect();
    fs::create_dir_all(rig.table_dir().join("state")).unwrap();
    fs::write(rig.table_dir().join("state/usage.jsonl"), lines.join("\n")).unwrap();
}

/// 2025-12-01 00:00 UTC.
const DECEMBER_MS: i64 = 1_764_547_200_000;
const HOUR_MS: i64 = 3_600_000;

/// A stay with a grant of `gib`, over these hours from the start of December. It has a whole GPU's
/// time and all its memory for the first `busy` of them, and is then idle with 1 GiB.
fn hourly(name: &str, uid: u32, gib: u64, hours: std::ops::Range<i64>, busy: i64) -> Vec<Value> {
    let first = hours.start;
    let interval = |hour: i64| {
        let (work, used) = if hour < first + busy { (3600, gib * GIB) } else { (0, GIB) };
        json!({
            "version": 1, "id": format!("{name}{uid}"), "name": name, "uid": uid, "gpu": "0",
            "first_seen_ms": DECEMBER_MS + hour * HOUR_MS,
            "last_seen_ms": DECEMBER_MS + (hour + 1) * HOUR_MS - 1,
            "arrived_ms": DECEMBER_MS + first * HOUR_MS, "seconds": 3600, "gpu_seconds": work,
            "quota_bytes": gib * GIB, "peak_bytes": used,
            "held_byte_seconds": gib * GIB * 3600, "used_byte_seconds": used * 3600,
            "idle_seconds": 3600 - work, "idle_byte_seconds": gib * GIB * (3600 - work),
        })
    };
    hours.map(interval).collect()
}

/// What `usage` prints in that time zone.
fn text_in(zone: &str, rig: &Rig, flags: &[&str]) -> String {
    unwrapped(&Process::run(cli(rig, "usage").args(flags).env("TZ", zone)).succeeded().stdout)
}

#[track_caller]
fn assert_has(text: &str, wanted: &str) {
    assert!(text.contains(wanted), "no {wanted:?} in {text}");
}

#[test]
fn a_stay_that_straddles_a_date_counts_what_happened_inside() {
    let rig = Rig::default();
    // Busy on the last day of November, and idle on the first two of December.
    write_record(&rig, hourly("notebook", 0, 8, -24..48, 24));
    let december = text_in("UTC0", &rig, &["--since", "2025-12-01", "--until", "2025-12-01"]);
    assert_has(&december, "From 2025-12-01 00:00 UTC to 2025-12-01 23:59 UTC");
    assert_has(&december, "root 1 0.00 0.00 24.00 192.00 192.00 1 GiB");
    let november = text_in("UTC0", &rig, &["--until", "2025-11-30"]);
    assert_has(&november, "root 1 24.00 0.00 192.00 192.00 0.00 8 GiB");
    assert!(!november.contains("notebook") && !december.contains("reaches back"));

    let east = text_in("IST-5:30", &rig, &["--since", "2025-12-01"]);
    assert_has(&east, "From 2025-12-01 00:00 IST");
    assert_has(&east, "root 1 5.50 ");
    let flags = ["--since", "2025-11-30 22:00", "--until", "2025-12-01T02:00:00+01:00"];
    assert_has(&text_in("UTC0", &rig, &flags), "root 1 2.00 0.00 17.00 24.00 8.00 8 GiB");
    for flag in ["--since", "--until"] {
        let early = text_in("UTC0", &rig, &[flag, "2025-11-01"]);
        assert_has(&early, "The record reaches back only to 2025-11-30 00:00 UTC");
    }
    let reversed = Process::run(&mut cli(&rig, "usage --since 1d --until 7d"));
    assert!(!reversed.status.success() && reversed.stderr.contains("earlier"), "{reversed:?}");
}

#[test]
fn it_ranks_those_who_held_memory_while_idle_and_names_no_short_run() {
    let rig = Rig::default();
    let on_gpu_1 = |mut interval: Value| {
        interval["gpu"] = "1".into();
        interval
    };
    // Hundreds of these add up to more than the shortest time that is worth naming.
    let short = |nth: i64| {
        let at = DECEMBER_MS + nth * 10_000;
        json!({
            "version": 1, "id": "short", "name": "short", "gpu": "0", "first_seen_ms": at,
            "last_seen_ms": at, "seconds": 2, "share_seconds": 2, "quota_bytes": 24 * GIB,
            "idle_seconds": 2, "idle_byte_seconds": 48 * GIB,
        })
    };
    let stays = [
        hourly("long", 54_321, 8, 0..11, 1),
        hourly("long", 54_321, 8, 20..23, 1),
        hourly("wide", 54_322, 24, 0..4, 1),
        hourly("wide", 54_322, 24, 0..4, 1).into_iter().map(on_gpu_1).collect(),
        hourly("busy", 54_323, 24, 0..30, 30),
        (0..500).map(short).collect(),
    ];
    write_record(&rig, stays.concat());
    let text = text_in("UTC0", &rig, &[]);
    assert_has(&text, "GiB-H IDLE wide 54322 12-01 3.00 144.00 long 54321 12-01 12.00 96.00");
    assert_has(&text, "54322 1 2.00 ");
    assert_has(&text, "root 500 ");
    let all = usage(&rig, "").to_string();
    assert!(!all.contains("short") && !all.contains("busy"), "{all}");
}

#[test]
fn groups_have_their_members_whole_use_and_the_total_counts_each_once() {
    let rig = Rig::default();
    let Some(root) = PrivateRoot::new(&rig) else { return };
    let users = [("ann", 2001, 500), ("bo", 2002, 2002), ("tutor", 2003, 2003), ("cy", 2004, 2004)];
    let passwd = users.map(|(name, uid, gid)| format!("{name}:x:{uid}:{gid}::/:/bin/sh\n"));
    fs::write(root.outside("/etc/passwd"), passwd.concat()).unwrap();
    let groups = "root:x:0:\nstudents:x:500:bo,tutor\nstaff:x:501:tutor\n\
        bo:x:2002:\ntutor:x:2003:\ncy:x:2004:\n";
    fs::write(root.outside("/etc/group"), groups).unwrap();
    let stays = [(2001, 1), (2002, 2), (2003, 4), (2004, 8), (2005, 16)];
    write_record(&rig, stays.map(|(uid, hours)| hourly("a", uid, 1, 0..hours, hours)).concat());
    let by_group = |flag| {
        Process::run(&mut root.enter(&cli(&rig, &format!("usage --by group {flag}")))).succeeded()
    };

    let report = json(&by_group("--json"));
    let row = |it: &Value| json!([it["name"], it["users"], it["gpu_hours"]]);
    assert_eq!(
        Value::from_iter(report["groups"].as_array().unwrap().iter().map(row)),
        json!([
            ["(no group)", ["2005", "cy"], 24.0],
            ["students", ["tutor", "bo", "ann"], 7.0],
            ["staff", ["tutor"], 4.0],
        ])
    );
    let text = unwrapped(&by_group("").stdout);
    assert_has(&text, "in all 5 31.00 ");
    assert_has(&text, "counts in each");
    let csv = by_group("--csv");
    assert_has(&csv.stdout, "\n\"students\",3,1,3,7.0000,");
    assert_has(&csv.stderr, "counts in each");
}

#[test]
fn names_in_csv_stay_text() {
    let rig = Rig::default();
    let Some(root) = PrivateRoot::new(&rig) else { return };
    let names = ["=1+1", "@SUM(A1)", "a;=1", "b,\"c\"", "d\r=1"];
    let user = |(name, uid)| format!("{name}:x:{uid}:500::/:/bin/sh\n");
    let passwd: String = names.into_iter().zip(2000..).map(user).collect();
    fs::write(root.outside("/etc/passwd"), passwd).unwrap();
    fs::write(root.outside("/etc/group"), "=group:x:500:\n").unwrap();
    write_record(&rig, (2000..2005).flat_map(|uid| hourly("a", uid, 2, 0..2, 1)));
    let csv = |flags| Process::run(&mut root.enter(&cli(&rig, flags))).succeeded().stdout;

    let cells = [r#""'=1+1""#, r#""'@SUM(A1)""#, r#""a;=1""#, r#""b,""c""""#, r#""d?=1""#];
    let row =
        |(cell, uid)| format!("{cell},{uid},1,1.0000,0.0000,3.0000,4.0000,2.0000,{}\n", 2 * GIB);
    let rows: String = cells.into_iter().zip(2000..).map(row).collect();
    let header = concat!(
        r#""user","uid","jobs","gpu_hours","held_gpu_hours","gib_hours","held_gib_hours","#,
        r#""idle_gib_hours","peak_bytes""#
    );
    assert_eq!(csv("usage --csv"), format!("{header}\n{rows}"));
    assert_has(&csv("usage --csv --by group"), "\n\"'=group\",5,0,5,");
}

#[test]
fn a_stay_survives_a_restart_and_ends_with_its_true_peak_and_time() {
    // The test reads one interval, and intervals end on the hour.
    let left = 3600 - SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() % 3600;
    if left < 30 {
        std::thread::sleep(Duration::from_secs(left));
    }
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
    assert_eq!(report["users"][0]["jobs"], 2);
    assert_eq!(report["users"][0]["idle_gib_hours"], 0.0);
    assert_eq!(report["oversized"], json!([]));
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
    write_record(&rig, lines);

    let text = Process::run(&mut cli(&rig, "usage")).succeeded().stdout;
    assert!(!text.contains('\u{1b}'));
    let text = unwrapped(&text);
    for wanted in [
        "root 2 9.50 15.00 540.00 600.00 - 18 GiB 54321 1 4.00 5.00 20.00 200.00 - 2 GiB",
        "in all 3 13.50 20.00 560.00 800.00 - 18 GiB",
        "Idleness is unknown for 800.00 of the GiB-hours",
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
