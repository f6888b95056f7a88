//! What commit ca5e8d3 stored opens whole.
//!
//! A daemon of that commit wrote `state/` and `grants` in `tests/fixtures/ca5e8d3`, with that
//! `daemon.toml` on two simulated H100s. `answer.json` is what it said to `GET /v1/grants`.
//! Machines hold such files, so these never change.

use super::*;
use gpufrac_policy::Bytes;
use gpufrac_table::Folder;
use gpufrac_tests::repository;
use std::os::unix::fs::PermissionsExt;

fn fixture(name: &str) -> Vec<u8> {
    fs::read(repository().join("tests/fixtures/ca5e8d3").join(name)).unwrap()
}

fn parsed(bytes: &[u8]) -> Value {
    serde_json::from_slice(bytes).unwrap()
}

fn machine_with(files: &[&str]) -> Rig {
    let rig = Rig::new(&Spec { gpus: 2, ..Spec::default() });
    let set_mode = |path: PathBuf, mode| {
        fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
    };
    fs::create_dir_all(rig.table_dir().join("state")).unwrap();
    set_mode(rig.table_dir(), 0o755);
    set_mode(rig.table_dir().join("state"), 0o755);
    for file in files {
        fs::write(rig.table_dir().join(file), fixture(file)).unwrap();
        set_mode(rig.table_dir().join(file), 0o644);
    }
    rig
}

fn daemon(rig: &Rig) -> Process {
    start_daemon(rig, str::from_utf8(&fixture("daemon.toml")).unwrap())
}

/// Answers may gain fields.
#[track_caller]
fn assert_includes(found: &Value, wanted: &Value) {
    match wanted {
        Value::Object(fields) => {
            for (key, value) in fields {
                assert_includes(found.get(key).unwrap_or_else(|| panic!("no {key}")), value);
            }
        }
        Value::Array(items) => {
            assert_eq!(found.as_array().unwrap().len(), items.len(), "{found}");
            items.iter().enumerate().for_each(|(at, item)| assert_includes(&found[at], item));
        }
        _ => assert_eq!(found, wanted),
    }
}

#[test]
fn grants_and_jobs_stored_by_the_first_release_open_whole() {
    let rig = machine_with(&["state/grants.json", "state/jobs.json"]);
    let mut jobs = parsed(&fixture("state/jobs.json"));
    // A job lives on in any process that has its tag.
    let [train, _big] = [0, 1].map(|nth| {
        let tag = &jobs["grants"][nth]["trees"][0]["mark"];
        let mut process =
            Process::start(Command::new("prlimit").args([&format!("--locks={tag}:"), "cat"]));
        assert_eq!(process.ask("ready"), "ready");
        process
    });
    let _daemon = daemon(&rig);
    let mut answer = parsed(&fixture("answer.json"));
    answer[5].as_object_mut().unwrap().remove("waiting_because");
    assert_includes(&http(&rig, "GET /v1/grants", "").1, &answer);
    assert_eq!(fs::read(rig.table_dir().join("grants")).unwrap(), fixture("grants"));

    // What the daemon writes back has lost nothing either.
    let state = rig.table_dir().join("state");
    fs::rename(&state, rig.dir().join("old-state")).unwrap();
    let written = |name| parsed(&eventually(name, || fs::read(state.join(name)).ok()));
    assert_includes(&written("grants.json"), &parsed(&fixture("state/grants.json")));
    for job in jobs["grants"].as_array_mut().unwrap() {
        job["trees"][0].as_object_mut().unwrap().retain(|key, _| key == "uid" || key == "mark");
    }
    assert_includes(&written("jobs.json"), &jobs);

    drop(train);
    let big = eventually("the waiting job to start", || {
        Some(http(&rig, "GET /v1/grants/big", "").1).filter(|it| it["queue_position"].is_null())
    });
    let slice = |index: u32| json!({"index": index, "memory_bytes": 50 * GIB, "compute": 0.25, "compute_limit": 0.75, "priority": "low"});
    assert_includes(&big["gpus"], &json!([slice(0), slice(1)]));
}

#[test]
fn grants_published_by_the_first_release_hold_with_no_daemon() {
    let rig = machine_with(&["grants"]);
    let grants = Folder::locate(Some(&rig.table_dir())).grants().unwrap().unwrap();
    assert_eq!(grants.reserve, Bytes(GIB));
    let usable = Bytes(rig.machine.spec().memory_bytes - GIB);
    let read = grants.entries.iter().map(|grant| {
        let limits = grant.limits;
        json!([grant.name.as_str(), grant.owner_uid, {
            "uuid": grant.gpu.to_string(),
            "memory_bytes": limits.quota(usable).map(|it| it.value.0),
            "memory_part": limits.memory_part.map(|it| it.value.as_f64()),
            "compute": limits.share().map(|it| it.as_f64()),
            "is_metered": limits.is_metered(),
            "compute_limit": limits.limit().map(|it| it.as_f64()),
            "priority": limits.priority().to_string(),
            "mode": limits.mode().to_string(),
        }])
    });
    let mut wanted = Vec::new();
    for grant in parsed(&fixture("answer.json")).as_array().unwrap() {
        for mut slice in grant["gpus"].as_array().unwrap().clone() {
            slice.as_object_mut().unwrap().remove("index");
            wanted.push(json!([grant["name"], grant["owner_uid"], slice]));
        }
    }
    assert_eq!(Vec::from_iter(read), wanted);
    assert_eq!(Job::run(&rig, "--tenant chat").total_bytes, 6 * GIB);
}

#[test]
fn a_usage_record_kept_by_the_first_release_opens_whole() {
    let files = ["state/usage.jsonl", "state/usage.running.jsonl"];
    let rig = machine_with(&files);
    let stays = files.map(|file| parsed(&fixture(file)));
    let sum = |key: &str| stays.iter().map(|stay| stay[key].as_f64().unwrap()).sum::<f64>();
    let check = || {
        let report = json(&mut cli(&rig, "usage --json"));
        let user = json!({"uid": 0, "jobs": 2, "peak_bytes": stays[1]["peak_bytes"]});
        let (from, to) = (&stays[0]["first_seen_ms"], &stays[1]["last_seen_ms"]);
        assert_includes(
            &report,
            &json!({"from_ms": from, "to_ms": to, "skipped_lines": 0, "users": [user]}),
        );
        for (total, key, unit) in [
            ("gpu_hours", "gpu_seconds", 1),
            ("held_gpu_hours", "share_seconds", 1),
            ("gib_hours", "used_byte_seconds", GIB),
            ("held_gib_hours", "held_byte_seconds", GIB),
        ] {
            let found = report["users"][0][total].as_f64().unwrap() * 3600.0 * unit as f64;
            assert!((found / sum(key) - 1.0).abs() < 1e-9, "{total}: {found}");
        }
    };
    check();
    // A daemon takes up the stay that was running, finds that it has ended, and files it.
    let _daemon = daemon(&rig);
    let record = fs::read_to_string(rig.table_dir().join(files[0])).unwrap();
    let filed = parsed(record.lines().last().unwrap().as_bytes());
    for (key, value) in stays[1].as_object().unwrap() {
        match value.as_f64().filter(|_| value.is_f64()) {
            Some(was) => assert!((filed[key].as_f64().unwrap() / was - 1.0).abs() < 1e-9, "{key}"),
            None => assert_eq!(&filed[key], value, "{key}"),
        }
    }
    check();
}
